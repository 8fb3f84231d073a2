"""Keeps what a session started on, so that another process starts on it without the rewriter.

An entry is named by the request and by samples of the model's files, so a miss reads little. It holds their whole
digests, which a hit must match. Weights that are the same bytes as in the model's data files are not kept again.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ort_ops import atomic, release
from ort_ops.cuda import cache, preparation
from ort_ops.errors import DeviceError, InvalidInput, InvalidModel, OrtOpsError
from ort_ops.passes.report import Decision, FusedRegion, Report
from ort_ops.runtime import native
from ort_ops.session import ort_optimiser, ort_options, raw_proto
from ort_ops.session.caching import cache_key, fingerprints
from ort_ops.session.caching.fingerprints import Content
from ort_ops.session.request import Loadable, Request, Route
from ort_ops.storage import data_files

_DEFAULT_LIMIT_BYTES = 16 << 30
_FOLDER = "models"
_KEPT = b"kept"  # In an entry's graph, the location of its own weights. That of a model's file is its number.
_PAGE_BYTES = 4096
_COMPARED_BYTES = 1 << 20  # At a time, since a comparison holds the GIL.

_log = logging.getLogger("ort_ops")


def slot_for(request: Request, route: Route) -> "Slot | None":
    """The place of this load's entry, or None if it can have none."""
    limit = os.environ.get(cache_key.LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_BYTES)
    if not limit.isdecimal():
        raise InvalidInput(f"{cache_key.LIMIT_VARIABLE} is {limit!r}. Give a number of bytes, or 0 for no cache.")
    if not int(limit) or not cache_key.is_possible(request, route):
        return None
    try:
        source = Content(request.source if isinstance(request.source, bytes) else Path(request.source))
        model, origin = source.whole(), request.data_origin
        tensors = raw_proto.external_tensors(model)
        locations = sorted({tensor.record.get(b"location", b"") for tensor in tensors})
        if (locations and origin is None) or any(b"\0" in location for location in locations):
            return None
        files = {location: _data_file(os.fsdecode(location), origin) for location in locations if origin}
        description = cache_key.describe(request, route, model)
    except (OSError, ValueError, OrtOpsError):  # The load itself names what is wrong with the model or the machine.
        return None
    return Slot(request, description, source, files, tensors, int(limit)) if description else None


def _data_file(location: str, origin: Path) -> Content:
    data_files.find(location, 0, origin)
    return Content(origin.parent / location)  # Not the real file, since a link that is turned is a change too.


class Slot:
    def __init__(
        self,
        request: Request,
        description: str,
        source: Content,
        files: dict[bytes, Content],
        tensors: Sequence[raw_proto.External],
        limit_bytes: int,
    ) -> None:
        self._request, self._tensors, self._limit_bytes = request, tensors, limit_bytes
        self._source, self._files = source, files
        self._inputs = [source, *files.values()]
        key = hashlib.sha256(repr((description, [each.sample for each in self._inputs])).encode()).hexdigest()
        self._name, self._weights = f"{_FOLDER}/{key}.load", cache.folder() / _FOLDER / f"{key}.weights"
        self._verified: list[Content] = []

    def read(self) -> Loadable | None:
        """What the entry says to start on. Ask `still_holds` once ONNX Runtime has read the files."""
        with contextlib.suppress(OSError, DeviceError):
            if (content := cache.read(self._name)) and (loadable := self._unpack(content)):
                with contextlib.suppress(OSError):
                    os.utime(cache.folder() / self._name)  # Entries go in the order of their last use.
                _log.debug("Loading from the cache entry %s", self._name)
                return loadable
        return None

    def still_holds(self) -> bool:
        return all(each.looks_unchanged() for each in self._verified)

    def watch(self) -> None:
        """Call it before the rewriter reads the files. No entry is written if they change from here on."""
        with contextlib.suppress(OSError):  # The file has gone, which is a change.
            for each in self._inputs:
                each.pin()

    def write(self, loadable: Loadable) -> None:
        """Call it while the loadable's files exist. A large model's are read on a thread that outlasts the load."""
        is_rewritten = loadable.model is not self._request.source
        model = loadable.model if is_rewritten and isinstance(loadable.model, bytes) else b""
        if (
            loadable.warnings
            or loadable.refusal
            or loadable.report.user_nodes  # Their types and shapes come from the user's code.
            or (is_rewritten and (loadable.options is self._request.options or not model))
            or raw_proto.may_have_nodes_of(model, b"com.microsoft.nchwc")  # Their layout suits this CPU.
            or release.digest() is None
            or not self._source.looks_unchanged()
        ):
            return
        with _quietly():
            cache.make_folder(self._weights.parent)
            names = sorted(
                map(os.fsdecode, raw_proto.constant_names(self._source.whole()) | raw_proto.constant_names(model))
            )
            if ort_options.shared_initializers(self._request.options, names):
                return
            header = {"report": loadable.report.to_dict(), "tied": loadable.tied, "constants": names}
            plans = loadable.plans.export() if loadable.plans and loadable.plans.plans else b""
            folder = Path(ort_options.entry(loadable.options, ort_options.DATA_FOLDER) or "")
            # The optimiser's file is about to be removed, and a mapping keeps it.
            weights = loadable.made_weights
            made = fingerprints.mapped(weights) if weights and raw_proto.external_tensors(model) else None
            job = threading.Thread(
                target=self._write, args=(header, plans, model, folder.resolve(), made), daemon=False
            )
            if sum(each.size for each in self._inputs) > fingerprints.SMALL_BYTES:
                with contextlib.suppress(RuntimeError):  # No thread starts once the main one has ended.
                    return job.start()
            job.run()

    def _real_files(self) -> dict[bytes, Path]:
        return {
            b"%d" % n: Path(os.path.realpath(os.fsdecode(each.source))) for n, each in enumerate(self._files.values())
        }

    def _unpack(self, content: bytes) -> Loadable | None:
        end = content.index(b"\n") + 1
        header = json.loads(content[:end])
        plans, model = content[end : end + header["plans"]], content[end + header["plans"] :]
        paths = self._real_files()
        self._verified = list(self._inputs)
        if len(header["digests"]) > len(self._inputs):
            if (file := cache.open_trusted(self._weights)) is None:
                return None
            file.close()
            paths[_KEPT] = self._weights.resolve()
            self._verified.append(Content(self._weights))
        if [each.digest() for each in self._verified] != header["digests"]:
            return None
        request, report = self._request, _report(header["report"])
        if ort_options.shared_initializers(request.options, header["constants"]):
            return None
        if not model:
            return Loadable(request.source, request.options, report)
        options = ort_options.copy(request.options)
        native.register(options)
        if header["tied"]:
            ort_optimiser.finish_options(options)
        if paths:
            # ONNX Runtime reads external data from below one folder only.
            folder = os.path.commonpath([path.parent for path in paths.values()])
            ort_options.set_entry(options, ort_options.DATA_FOLDER, folder)
            places = {key: os.fsencode(path.relative_to(folder)) for key, path in paths.items()}
            model = raw_proto.relocated(
                model, lambda each: {**each.record, b"location": places[each.record[b"location"]]}
            )
        restored = preparation.restore(plans, request.device_id) if plans else None
        return Loadable(model, options, report, restored, header["tied"])

    def _write(self, header: dict[str, Any], plans: bytes, model: bytes, folder: Path, made: mmap.mmap | None) -> None:
        with _quietly(), contextlib.ExitStack() as stack:
            if not os.access(self._weights.parent, os.W_OK):
                raise PermissionError(0, "Permission denied")
            readers = {location: stack.enter_context(each.reader()) for location, each in self._files.items()}
            numbers = dict(zip(self._files, self._real_files(), strict=True))
            by_path = {path: number for number, path in self._real_files().items()}
            originals = {tensor.name: tensor.record for tensor in self._tensors}
            kept: list[tuple[int, int]] = []  # By their offsets in the optimiser's file, and lengths.
            kept_bytes = 0

            def move(tensor: raw_proto.External) -> dict[bytes, bytes]:
                nonlocal kept_bytes
                if made is None:
                    path = (folder / os.fsdecode(tensor.record[b"location"])).resolve()
                    return {**tensor.record, b"location": by_path.get(path, b"")}  # Absent only after a change.
                offset, length = int(tensor.record.get(b"offset", 0)), int(tensor.record[b"length"])
                original = originals.get(tensor.name, {})
                location, start = original.get(b"location", b""), original.get(b"offset") or b"0"
                if original and start.isdigit() and _are_equal(made, offset, readers[location], int(start), length):
                    place = numbers[location]
                else:
                    place, start = _KEPT, b"%d" % kept_bytes
                    kept.append((offset, length))
                    kept_bytes += length + -length % _PAGE_BYTES
                return {b"location": place, b"offset": start, b"length": b"%d" % length}

            model = raw_proto.relocated(model, move)
            if len(model) + len(plans) + kept_bytes > self._limit_bytes:
                return
            digests = [each.digest(threads=1) for each in self._inputs]
            if not all(each.is_unchanged() for each in self._inputs):
                return
            mode = cache.file_mode() if all(each.is_public() for each in self._inputs) else 0o600
            if made and kept:
                digests.append(self._write_weights(made, kept, mode))
            head = json.dumps({**header, "digests": digests, "plans": len(plans)}, default=os.fsdecode).encode()
            cache.write(self._name, b"".join([head, b"\n", plans, model]), mode)
            _trim(self._weights.parent, self._limit_bytes)

    def _write_weights(self, made: mmap.mmap, extents: Sequence[tuple[int, int]], mode: int) -> str:
        """Returns the digest, which is taken before another writer can put its own file under the name."""
        with atomic.replacing(self._weights, mode) as file:
            for offset, length in extents:
                file.write(bytes(-file.tell() % _PAGE_BYTES))
                file.write(memoryview(made)[offset : offset + length])
            file.flush()
            written = Content(Path(f"/proc/self/fd/{file.fileno()}"))
            digest = written.digest(threads=1)
        written.was_renamed(self._weights)
        return digest


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, InvalidModel):
        pass  # The model was removed, another process has trimmed the cache, or `raw_proto` cannot follow the model.
    except OSError as error:
        cache.cannot_write(error)


def _are_equal(made: mmap.mmap, offset: int, read: Callable[[int, int], Any], start: int, length: int) -> bool:
    pieces = ((at, min(_COMPARED_BYTES, length - at)) for at in range(0, length, _COMPARED_BYTES))
    return all(made[offset + at : offset + at + size] == read(start + at, size) for at, size in pieces)


def _trim(folder: Path, limit_bytes: int) -> None:
    """Removes the entries that were used longest ago, and whatever killed writers left."""
    groups: dict[str, list[tuple[os.stat_result, str]]] = {}
    for file in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            groups.setdefault(file.name.partition(".")[0], []).append((file.stat(follow_symlinks=False), file.path))
    total_bytes = 0
    for group in sorted(groups.values(), key=lambda files: -max((each.st_mtime_ns for each, _ in files), default=0)):
        total_bytes += sum(status.st_size for status, _ in group)
        for _, path in group if total_bytes > limit_bytes else ():
            with contextlib.suppress(OSError):
                os.unlink(path)


def _report(fields: dict[str, Any]) -> Report:
    regions: list[Any] = [
        {key: tuple(v) if isinstance(v, list) else v for key, v in each.items()} for each in fields["regions"]
    ]
    return dataclasses.replace(
        Report(**fields),
        taken=[Decision(**each) for each in fields["taken"]],
        declined=[Decision(**each) for each in fields["declined"]],
        regions=[FusedRegion(**each) for each in regions],
    )
