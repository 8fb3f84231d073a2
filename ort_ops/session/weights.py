"""Leads ONNX Runtime from a rewritten graph to the weights, which stay where the original model has them."""

import dataclasses
import functools
import os
from collections.abc import Collection, Iterable
from pathlib import Path

import onnxruntime

from ort_ops.session import ort_options
from ort_ops.session.request import Request
from ort_ops.storage import data_files, raw_proto

_INLINE = raw_proto.INLINE.encode()


@dataclasses.dataclass(frozen=True)
class Graph:
    content: bytes
    """Its tensors have the locations of the original, or `raw_proto.INLINE`."""
    transient: Collection[int] = ()
    """The offsets of the inline tensors that ONNX Runtime is done with once it has loaded.

    It may keep any other mapped, so it gets a copy: as with stock, the model's file may be overwritten later.
    """


def attach(request: Request, graph: Graph, options: onnxruntime.SessionOptions | None) -> bytes:
    """The model to start on. `options` are told where its data lie. Without them, the locations stay as they are."""
    origin, tensors = request.data_origin, raw_proto.external_tensors(graph.content)
    is_told = ort_options.entry(request.options, ort_options.DATA_FOLDER) is not None
    places: dict[bytes, bytes] = {}
    if options is not None and origin and tensors and not is_told:
        if request.supplies_external_data:
            ort_options.set_entry(options, ort_options.DATA_FOLDER, origin.parent)
        elif files := _real_files(tensors, origin):
            # ONNX Runtime reads from below one folder only.
            folder = Path(os.path.commonpath([file.parent for file in files.values()]))
            places = {location: os.fsencode(file.relative_to(folder)) for location, file in files.items()}
            ort_options.set_entry(options, ort_options.DATA_FOLDER, folder)

    @functools.cache
    def source() -> memoryview:
        given = request.source
        return memoryview(given if isinstance(given, bytes) else raw_proto.mapped(Path(given)))

    def move(tensor: raw_proto.External) -> dict[bytes, bytes] | memoryview:
        location, offset, length = (tensor.record.get(key, b"") for key in (b"location", b"offset", b"length"))
        is_inline = location == _INLINE and offset.isdigit() and length.isdigit()
        if is_inline and not (_INLINE in places and int(offset) in graph.transient):
            return source()[int(offset) :][: int(length)]
        return {**tensor.record, b"location": places.get(location, location)}

    return raw_proto.relocated(graph.content, move) if tensors else graph.content


def _real_files(tensors: Iterable[raw_proto.External], origin: Path) -> dict[bytes, Path]:
    """By location. ONNX Runtime refuses links."""
    locations = {tensor.record.get(b"location", b"") for tensor in tensors}
    files = {location: data_files.find(os.fsdecode(location), 0, origin) for location in locations}
    return {location: file for location, file in files.items() if not file.is_symlink()}
