"""The few parts of ONNX's protobuf encoding that a session needs where it has not imported onnx."""

from collections.abc import Iterable

# Field numbers of onnx.proto.
_IR_VERSION, _GRAPH, _OPSET_IMPORT = 1, 7, 8
_GRAPH_NAME, _INITIALIZER, _INPUT, _OUTPUT = 2, 5, 11, 12
_DIMS, _DATA_TYPE, _TENSOR_NAME, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 13, 14
_UINT8, _EXTERNAL = 2, 1


def model_of(graph_fields: Iterable[bytes]) -> bytes:
    graph = _field(_GRAPH_NAME, b"probe") + b"".join(graph_fields)
    return _field(_IR_VERSION, 8) + _field(_GRAPH, graph) + _field(_OPSET_IMPORT, _field(2, 13))


def model_of_one_byte(location: str) -> bytes:
    """Its output is an external tensor: the first byte of that file."""
    name = b"ort_ops.probe"
    tensor = _field(_DIMS, 1) + _field(_DATA_TYPE, _UINT8) + _field(_TENSOR_NAME, name)
    tensor += _field(_EXTERNAL_DATA, _field(1, b"location") + _field(2, location.encode()))
    return model_of(
        [_field(_INITIALIZER, tensor + _field(_DATA_LOCATION, _EXTERNAL)), _field(_OUTPUT, _field(1, name))]
    )


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*encoded, value))
