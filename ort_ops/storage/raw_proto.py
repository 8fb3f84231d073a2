"""Reads and edits a serialised model without onnx, which is slow to import, and would copy every weight."""

import mmap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ort_ops.errors import InvalidModel

Buffer = bytes | mmap.mmap

INLINE = "ort_ops.inline"
"""The location of a tensor that `without_weights` has left in the serialised model."""

# Field numbers of onnx.proto.
_IR_VERSION, _GRAPH, _OPSET_IMPORT = 1, 7, 8
_GRAPH_NAME, _INITIALIZER, _INPUT, _OUTPUT = 2, 5, 11, 12
_NODE_OUTPUT, _OP_TYPE, _DOMAIN = 2, 4, 7
_DIMS, _DATA_TYPE, _TENSOR_NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 9, 13, 14
_UINT8, _EXTERNAL = 2, 1
# For each kind of message, the fields that can lead to a tensor.
_PARTS = {
    "model": {_GRAPH: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", _INITIALIZER: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_VARINT, _BYTES = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_DEPTH = 100  # Protobuf's own.
_SEARCHED_BYTES = 1 << 16  # In a larger node, a search would read weights.
_INLINE_BYTES = 32 << 10  # Up to this size a tensor stays in the model, where shape inference can read it.


class External(NamedTuple):
    name: bytes
    record: dict[bytes, bytes]
    """Its location, and perhaps its offset and length."""


class _Field(NamedTuple):
    number: int
    head: int
    """Where its tag starts."""
    start: int
    end: int


_Pieces = list[bytes | memoryview]


def mapped(path: Path) -> mmap.mmap:
    """For a brief look at a few places: to read a file that is cut short meanwhile ends the process."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def external_tensors(model: Buffer) -> list[External]:
    found = (_external(model, part) for kind, part in _walk(model, b"location") if kind == "tensor")
    return [tensor for tensor in found if tensor]


def constant_names(model: Buffer) -> set[bytes]:
    """Those of all that ONNX Runtime makes an initializer of, in subgraphs too."""
    names = set()
    for kind, part in _walk(model, b""):
        if kind == "tensor":
            names.update(_values(model, part, _TENSOR_NAME))
        elif kind == "node" and b"Constant" in _values(model, part, _OP_TYPE):
            names.update(_values(model, part, _NODE_OUTPUT))
    return names


def graph_inputs(model: Buffer) -> list[bytes]:
    graphs = [field for field in _fields(model, 0, len(model)) if field.number == _GRAPH]
    return [value for graph in graphs for value in _values(model, graph, _INPUT)]


def without_weights(model: Buffer) -> bytes:
    """The model with each large tensor made external, at the place in `model` where its data lie."""

    def edit(tensor: _Field) -> _Pieces | None:
        data = [each for each in _fields(model, tensor.start, tensor.end) if each.number == _RAW_DATA]
        if len(data) != 1 or data[0].end - data[0].start <= _INLINE_BYTES or _external(model, tensor):
            return None
        offset, length = data[0].start, data[0].end - data[0].start
        record = {b"location": INLINE.encode(), b"offset": b"%d" % offset, b"length": b"%d" % length}
        return [_without_data(model, tensor), _record(record), _field(_DATA_LOCATION, _EXTERNAL)]

    def may_hold(kind: str, part: _Field) -> bool:
        return kind not in ("function", "sparse") and part.end - part.start > _INLINE_BYTES

    return _edited(model, may_hold, edit)


def relocated(model: bytes, move: Callable[[External], dict[bytes, bytes] | memoryview]) -> bytes:
    """The model with what `move` gives for each external tensor: a new record, or the data to hold itself."""

    def edit(tensor: _Field) -> _Pieces | None:
        if (external := _external(model, tensor)) is None:
            return None
        place = move(external)
        if isinstance(place, dict):
            return [_without_data(model, tensor), _record(place), _field(_DATA_LOCATION, _EXTERNAL)]
        return [_without_data(model, tensor), _head(_RAW_DATA, len(place)), place]

    return _edited(model, lambda kind, part: model.find(b"location", part.start, part.end) >= 0, edit)


def _edited(model: Buffer, may_hold: Callable[[str, _Field], bool], edit: Callable[[_Field], _Pieces | None]) -> bytes:
    """Puts what `edit` gives in the place of a tensor. Each piece is copied once."""

    def rebuilt(kind: str, part: _Field, depth: int) -> _Pieces | None:
        if depth > _MAX_DEPTH:
            raise InvalidModel("The model is nested too deep.")
        if kind == "tensor":
            return edit(part)
        pieces: _Pieces = []
        copied = part.start
        for field in _fields(model, part.start, part.end):
            inner = _PARTS[kind].get(field.number)
            if inner and may_hold(inner, field) and (new := rebuilt(inner, field, depth + 1)):
                pieces += [model[copied : field.head], _head(field.number, sum(map(len, new))), *new]
                copied = field.end
        return [*pieces, model[copied : part.end]] if pieces else None

    return b"".join(rebuilt("model", _Field(0, 0, 0, len(model)), 0) or [model[:]])


def _without_data(model: Buffer, tensor: _Field) -> bytes:
    fields = _fields(model, tensor.start, tensor.end)
    return b"".join(
        model[f.head : f.end] for f in fields if f.number not in (_RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION)
    )


def model_of(inputs: Iterable[bytes] = (), rest: bytes = b"") -> bytes:
    """A model with no nodes, whose outputs are its inputs."""
    graph = b"".join([_field(_GRAPH_NAME, b"probe"), *(_field(_INPUT, x) + _field(_OUTPUT, x) for x in inputs), rest])
    return _field(_IR_VERSION, 8) + _field(_GRAPH, graph) + _field(_OPSET_IMPORT, _field(2, 13))


def model_of_constant() -> bytes:
    """Its output is a tensor of one byte."""
    return _model_of_byte(_field(_RAW_DATA, b"\0"))


def model_of_one_byte(location: bytes) -> bytes:
    """Its output is an external tensor: the first byte of that file."""
    return _model_of_byte(_record({b"location": location}) + _field(_DATA_LOCATION, _EXTERNAL))


def _model_of_byte(data: bytes) -> bytes:
    name = b"ort_ops.probe"
    tensor = _field(_DIMS, 1) + _field(_DATA_TYPE, _UINT8) + _field(_TENSOR_NAME, name) + data
    return model_of(rest=_field(_INITIALIZER, tensor) + _field(_OUTPUT, _field(1, name)))


def _walk(model: Buffer, word: bytes) -> Iterator[tuple[str, _Field]]:
    """Every message on the way to a tensor. It may skip the nodes that do not hold `word`."""
    pending = [("model", _Field(0, 0, 0, len(model)), 0)]
    while pending:
        kind, part, depth = pending.pop()
        if depth > _MAX_DEPTH:
            raise InvalidModel("The model is nested too deep.")
        yield kind, part
        for field in _fields(model, part.start, part.end) if kind != "tensor" else ():
            inner = _PARTS[kind].get(field.number)
            is_small_node = inner == "node" and field.end - field.start < _SEARCHED_BYTES
            if inner and not (is_small_node and model.find(word, field.start, field.end) < 0):
                pending.append((inner, field, depth + 1))


def _external(model: Buffer, tensor: _Field) -> External | None:
    name, record, location = b"", {}, 0
    for field in _fields(model, tensor.start, tensor.end):
        if field.number == _TENSOR_NAME:
            name = model[field.start : field.end]
        elif field.number == _DATA_LOCATION:
            location = _read_varint(model, field.start)[0]
        elif field.number == _EXTERNAL_DATA:
            pair = {each.number: model[each.start : each.end] for each in _fields(model, field.start, field.end)}
            record[pair.get(1, b"")] = pair.get(2, b"")
    return External(name, record) if location == _EXTERNAL else None


def _values(model: Buffer, message: _Field, number: int) -> list[bytes]:
    return [
        model[each.start : each.end] for each in _fields(model, message.start, message.end) if each.number == number
    ]


def _fields(model: Buffer, position: int, stop: int) -> Iterator[_Field]:
    while position < stop:
        tag, start = _read_varint(model, position)
        if tag & 7 == _BYTES:
            length, start = _read_varint(model, start)
            end = start + length
        elif tag & 7 == _VARINT:
            end = _read_varint(model, start)[1]
        else:
            end = start + _FIXED_BYTES.get(tag & 7, stop)
        if end > stop or tag < 8:
            raise InvalidModel("The model is cut off, or not ONNX.")
        yield _Field(tag >> 3, position, start, end)
        position = end


def _read_varint(model: Buffer, position: int) -> tuple[int, int]:
    """The value, and where it ends."""
    value = 0
    for count, byte in enumerate(model[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise InvalidModel("The model is cut off, or not ONNX.")


def _record(entries: dict[bytes, bytes]) -> bytes:
    return b"".join(_field(_EXTERNAL_DATA, _field(1, key) + _field(2, value)) for key, value in entries.items())


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    return _head(number, len(value)) + value


def _head(number: int, length: int) -> bytes:
    return _varint(number << 3 | _BYTES) + _varint(length)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*encoded, value))
