"""Finds, checks and copies the external data of a model, without holding it in memory."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import onnx
import onnx_ir as ir

from ort_ops.errors import FileError, InvalidModel
from ort_ops.storage import data_files, protos

# Inference needs the values of shapes, sections and scalars, so tensors up to these sizes are kept in the model.
_SMALL_INTEGER_BYTES = 32 << 10
_SMALL_BYTES = 512
_CHUNK_BYTES = 16 << 20
_PAGE_BYTES = 4096  # ORT maps tensors into memory.


class Extent(NamedTuple):
    location: str
    offset: int
    length: int


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for holder in protos.graphs_and_nodes(model):
        if isinstance(holder, onnx.GraphProto):
            sparse = (part for tensor in holder.sparse_initializer for part in (tensor.values, tensor.indices))
            tensors = [*holder.initializer, *sparse]
        else:
            tensors = [tensor for attribute in holder.attribute for tensor in (attribute.t, *attribute.tensors)]
        yield from (tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL)


def extent_of(tensor: onnx.TensorProto) -> Extent:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0)
        length = length or math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth / 8)
        if min(offset, length) >= 0 and "\0" not in entries["location"]:
            return Extent(entries["location"], offset, length)
    except (KeyError, OverflowError, TypeError, ValueError):
        pass
    raise InvalidModel(f"Tensor {tensor.name!r} has a bad external data record {entries}. Export the model again.")


def files_of(model: onnx.ModelProto, source: Path | None) -> dict[str, Path]:
    """The real file behind each location of the model at `source`."""
    needed_bytes: dict[str, int] = {}
    for location, offset, length in map(extent_of, external_tensors(model)):
        needed_bytes[location] = max(needed_bytes.get(location, 0), offset + length)
    if not needed_bytes:
        return {}
    if source is None:
        raise FileError("The model has external data, and no folder to find it in. Pass the model's path.")
    return {location: data_files.find(location, size, source) for location, size in needed_bytes.items()}


def check_and_load_small(model: onnx.ModelProto, source: Path) -> None:
    files = files_of(model, source)
    for tensor in external_tensors(model) if files else ():
        location, offset, length = extent_of(tensor)
        is_integer = tensor.data_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
        if length <= (_SMALL_INTEGER_BYTES if is_integer else _SMALL_BYTES):
            with files[location].open("rb") as data:
                data.seek(offset)
                tensor.raw_data = data.read(length)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")


def copy_data(
    model: onnx.ModelProto,
    files: Mapping[str, Path],
    output: BinaryIO,
    location: str,
    progress: Callable[[int, int], None] | None,
) -> onnx.ModelProto:
    """Streams all external data into `output`, and returns a copy of the model that finds it at `location`."""
    moved = copy.deepcopy(model)
    tensors = list(external_tensors(moved))
    extents = list(dict.fromkeys(map(extent_of, tensors)))  # Tied weights share their bytes.
    total_bytes, done_bytes = sum(extent.length for extent in extents), 0
    offsets = {}
    for extent in extents:
        output.write(bytes(-output.tell() % _PAGE_BYTES))
        offsets[extent] = output.tell()
        with files[extent.location].open("rb") as data:
            data.seek(extent.offset)
            for start in range(0, extent.length, _CHUNK_BYTES):
                done_bytes += output.write(data.read(min(_CHUNK_BYTES, extent.length - start)))
                if progress:
                    progress(done_bytes, total_bytes)
    for tensor in tensors:
        extent = extent_of(tensor)
        _point_at(tensor, Extent(location, offsets[extent], extent.length))
    return moved


def point_at_real_files(model: onnx.ModelProto, source: Path) -> Path | None:
    """Makes the locations free of links, which ORT refuses. Returns the folder that they are now relative to."""
    files = files_of(model, source)
    if not files:
        return None
    folder = Path(os.path.commonpath([file.parent for file in files.values()]))
    for tensor in external_tensors(model):
        extent = extent_of(tensor)
        _point_at(tensor, extent._replace(location=str(files[extent.location].relative_to(folder))))
    return folder


def _point_at(tensor: onnx.TensorProto, extent: Extent) -> None:
    del tensor.external_data[:]
    for key, value in extent._asdict().items():
        tensor.external_data.add(key=key, value=str(value))
