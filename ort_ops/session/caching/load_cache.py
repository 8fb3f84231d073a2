"""Keeps what a session started on, so that another process starts on it without the rewriter.

An entry is named by the request and by samples of the model's files, so a miss reads little. It holds their whole
digests, which a hit must match. It holds no weights, which stay in the model's files.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ort_ops import release
from ort_ops.cuda import cache, preparation
from ort_ops.errors import InvalidInput, InvalidModel, OrtOpsError
from ort_ops.passes.report import Decision, Engine, FusedRegion, Report
from ort_ops.runtime import native
from ort_ops.session import ort_options, weights
from ort_ops.session.caching import cache_key, fingerprints
from ort_ops.session.caching.fingerprints import Content
from ort_ops.session.request import Loadable, Request, Route
from ort_ops.storage import data_files, raw_proto

_DEFAULT_LIMIT_BYTES = 16 << 30
_FOLDER = "models"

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
        locations = sorted({tensor.record.get(b"location", b"") for tensor in raw_proto.external_tensors(model)})
        if (locations and origin is None) or any(b"\0" in location for location in locations):
            return None
        files = [_data_file(os.fsdecode(location), origin) for location in locations if origin]
        description = cache_key.describe(request, route, model)
    except (OSError, ValueError, OrtOpsError):  # The load itself names what is wrong with the model or the machine.
        return None
    return Slot(request, description, source, files, int(limit)) if description else None


def _data_file(location: str, origin: Path) -> Content:
    data_files.find(location, 0, origin)
    return Content(origin.parent / location)  # Not the real file, since a link that is turned is a change too.


class Slot:
    def __init__(self, request: Request, description: str, source: Content, files: list[Content], limit_bytes: int):
        self._request, self._limit_bytes = request, limit_bytes
        self._source, self._inputs = source, [source, *files]
        key = hashlib.sha256(repr((description, [each.sample for each in self._inputs])).encode()).hexdigest()
        self._name = f"{_FOLDER}/{key}.load"

    def read(self) -> Loadable | None:
        """What the entry says to start on. Ask `still_holds` once ONNX Runtime has read the files."""
        with contextlib.suppress(OSError, OrtOpsError):
            if (content := cache.read(self._name)) and (loadable := self._unpack(content)):
                with contextlib.suppress(OSError):
                    os.utime(cache.folder() / self._name)  # Entries go in the order of their last use.
                _log.debug("Loading from the cache entry %s", self._name)
                return loadable
        return None

    def still_holds(self) -> bool:
        return all(each.looks_unchanged() for each in self._inputs)

    def watch(self) -> None:
        """Call it before the rewriter reads the files. No entry is written if they change from here on."""
        with contextlib.suppress(OSError):  # The file has gone, which is a change.
            for each in self._inputs:
                each.pin()

    def write(self, loadable: Loadable) -> None:
        """A large model's files are read on a thread that outlasts the load."""
        graph = loadable.graph or weights.Graph(b"")
        if (
            loadable.warnings
            or loadable.refusal
            or loadable.report.user_nodes  # Their types and shapes come from the user's code.
            or (loadable.model is not self._request.source and not loadable.graph)
            or release.digest() is None
            or not self._source.looks_unchanged()
        ):
            return
        with _quietly():
            cache.make_folder(cache.folder() / _FOLDER)
            constants = raw_proto.constant_names(self._source.whole()) | raw_proto.constant_names(graph.content)
            names = sorted(map(os.fsdecode, constants))
            if ort_options.shared_initializers(self._request.options, names):
                return
            header = {"report": loadable.report.to_dict(), "tied": loadable.tied, "constants": names}
            header["transient"] = sorted(graph.transient)
            plans = loadable.plans.export() if loadable.plans and loadable.plans.operators() else b""
            job = threading.Thread(target=self._write, args=(header, plans, graph.content), daemon=False)
            if sum(each.size for each in self._inputs) > fingerprints.SMALL_BYTES:
                with contextlib.suppress(RuntimeError):  # No thread starts once the main one has ended.
                    return job.start()
            job.run()

    def _unpack(self, content: bytes) -> Loadable | None:
        end = content.index(b"\n") + 1
        header = json.loads(content[:end])
        plans, graph = content[end : end + header["plans"]], content[end + header["plans"] :]
        if [each.digest() for each in self._inputs] != header["digests"]:
            return None
        request, report = self._request, _report(header["report"])
        if ort_options.shared_initializers(request.options, header["constants"]):
            return None
        if not graph:
            return Loadable(request.source, request.options, report)
        options = ort_options.copy(request.options)
        native.register(options)
        if header["tied"]:
            ort_options.follow_the_graphs_order(options)
        model = weights.attach(request, weights.Graph(graph, set(header["transient"])), options)
        restored = preparation.restore(plans, request.device_id) if plans else None
        return Loadable(model, options, report, restored, header["tied"])

    def _write(self, header: dict[str, Any], plans: bytes, graph: bytes) -> None:
        with _quietly():
            folder = cache.folder() / _FOLDER
            if not os.access(folder, os.W_OK):
                raise PermissionError(0, "Permission denied")
            if len(graph) + len(plans) > self._limit_bytes:
                return
            digests = [each.digest(threads=1) for each in self._inputs]
            if not all(each.is_unchanged() for each in self._inputs):
                return
            mode = cache.file_mode() if all(each.is_public() for each in self._inputs) else 0o600
            head = json.dumps({**header, "digests": digests, "plans": len(plans)}, default=os.fsdecode).encode()
            cache.write(self._name, b"".join([head, b"\n", plans, graph]), mode)
            _trim(folder, self._limit_bytes)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, InvalidModel):
        pass  # The model was removed, another process has trimmed the cache, or `raw_proto` cannot follow the model.
    except OSError as error:
        cache.cannot_write(error)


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
        engines=[Engine(each["name"], tuple(map(tuple, each["stages"]))) for each in fields["engines"]],
        stock_nodes=list(map(tuple, fields["stock_nodes"])),
    )
