"""The two nodes that stand around every extensions op: one packs its inputs, one unpacks its outputs or fails.

An extensions Python op aborts the process when it raises, or is given float16, bfloat16 or float8. Standard nodes
cannot make up for that: a Cast to float32 and back changes the bits of a NaN, and no standard kernel quotes a string
in its error. So these two are ops of ONNX Runtime's C API, which may return a status. They are built with ctypes, so
they need no compiler, and join extensions' library through its `AddExternalCustomOp`, which fixes their domain.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np

from ort_ops import dtypes
from ort_ops.errors import InvalidInput, OrtOpsError
from ort_ops.extensions import packing
from ort_ops.ops import names
from ort_ops.runtime.host_memory import host_view

DOMAIN = "ai.onnx.contrib"
PACK = "OrtOpsPack"  # (tensors...) -> (data, layout)
UNPACK = "OrtOpsUnpack"  # (data, layout, inputs of the function body...) -> (tensors...)

_API_VERSION = 16  # The first whose kernels return a status.
_INVALID_ARGUMENT = 2  # OrtErrorCode
_ANY_TYPE = 0
_REQUIRED, _VARIADIC = 0, 2  # OrtCustomOpInputOutputCharacteristic
_DATA, _LAYOUT = dtypes.ONNX_CODE[np.dtype(np.uint8)], dtypes.ONNX_CODE[dtypes.INT64]

# Position in `struct OrtApi`, which only ever grows at its end, then the result and argument types.
_API_ENTRIES: dict[str, tuple[Any, ...]] = {
    "CreateStatus": (0, c_void_p, c_int, c_char_p),
    "GetErrorMessage": (2, c_char_p, c_void_p),
    "GetTensorMutableData": (51, c_void_p, c_void_p, POINTER(c_void_p)),
    "GetTensorElementType": (60, c_void_p, c_void_p, POINTER(c_int)),
    "GetDimensionsCount": (61, c_void_p, c_void_p, POINTER(c_size_t)),
    "GetDimensions": (62, c_void_p, c_void_p, POINTER(c_int64), c_size_t),
    "GetTensorTypeAndShape": (65, c_void_p, c_void_p, POINTER(c_void_p)),
    "KernelContext_GetInputCount": (88, c_void_p, c_void_p, POINTER(c_size_t)),
    "KernelContext_GetOutputCount": (89, c_void_p, c_void_p, POINTER(c_size_t)),
    "KernelContext_GetInput": (90, c_void_p, c_void_p, c_size_t, POINTER(c_void_p)),
    "KernelContext_GetOutput": (91, c_void_p, c_void_p, c_size_t, POINTER(c_int64), c_size_t, POINTER(c_void_p)),
    "ReleaseStatus": (93, None, c_void_p),
    "ReleaseTensorTypeAndShapeInfo": (99, None, c_void_p),
}
_api: dict[str, Any] = {}  # Filled when ONNX Runtime first makes a kernel, which is when it hands over its table.


class _CustomOp(ctypes.Structure):
    """`struct OrtCustomOp`, as far as version 16 goes."""

    _fields_ = [("version", c_uint32)] + [
        (name, c_void_p)
        for name in (
            "CreateKernel",
            "GetName",
            "GetExecutionProviderType",
            "GetInputType",
            "GetInputTypeCount",
            "GetOutputType",
            "GetOutputTypeCount",
            "KernelCompute",
            "KernelDestroy",
            "GetInputCharacteristic",
            "GetOutputCharacteristic",
            "GetInputMemoryType",
            "GetVariadicInputMinArity",
            "GetVariadicInputHomogeneity",
            "GetVariadicOutputMinArity",
            "GetVariadicOutputHomogeneity",
            "CreateKernelV2",
            "KernelComputeV2",
        )
    ]


def _call(entry: str, *arguments: Any) -> None:
    status = _api[entry](*arguments)
    if status:
        message = _api["GetErrorMessage"](status).decode(errors="replace")
        _api["ReleaseStatus"](status)
        raise OrtOpsError(message)


def _get(entry: str, result_type: Any, *arguments: Any) -> Any:
    """Call an entry whose last argument receives the result."""
    result = result_type()
    _call(entry, *arguments, byref(result))
    return result.value


def _view(value: int) -> np.ndarray:
    """The memory of an `OrtValue`, valid until the kernel returns."""
    info = _get("GetTensorTypeAndShape", c_void_p, value)
    try:
        dtype = dtypes.from_onnx(_get("GetTensorElementType", c_int, info))
        shape = (c_int64 * _get("GetDimensionsCount", c_size_t, info))()
        _call("GetDimensions", info, shape, len(shape))
    finally:
        _api["ReleaseTensorTypeAndShapeInfo"](info)
    return host_view(_get("GetTensorMutableData", c_void_p, value), dtype, tuple(shape))[0]


def _input(context: int, index: int) -> np.ndarray:
    value = _get("KernelContext_GetInput", c_void_p, context, index)
    return _required(_view(value) if value else None)


def _output(context: int, index: int, shape: Sequence[int]) -> np.ndarray | None:
    value = _get("KernelContext_GetOutput", c_void_p, context, index, (c_int64 * len(shape))(*shape), len(shape))
    return _view(value) if value else None


def _required(array: np.ndarray | None) -> np.ndarray:
    if array is None:
        raise InvalidInput("a required tensor is absent. Rewrite the original model again.")
    return array


def _pack(context: int) -> None:
    inputs = [_input(context, index) for index in range(_get("KernelContext_GetInputCount", c_size_t, context))]
    layout = packing.layout_of(inputs)
    data = _required(_output(context, 0, [packing.packed_size_bytes(inputs)]))
    packing.check_room_for_copy(data)
    packing.pack_into(data, inputs)
    _required(_output(context, 1, layout.shape))[...] = layout


def _unpack(context: int) -> None:
    results = packing.unpack(_input(context, 0), _input(context, 1))
    output_count = _get("KernelContext_GetOutputCount", c_size_t, context)
    if len(results) != output_count:
        raise InvalidInput(f"the node has {output_count} outputs, but the operator gave {len(results)}.")
    for index, result in enumerate(results):
        output = _output(context, index, result.shape)
        if output is None:
            continue
        # ONNX Runtime's CPU provider may widen this node alone, and casts the output back.
        if (result.dtype, output.dtype) == (dtypes.FLOAT16, dtypes.FLOAT32):
            result = result.astype(output.dtype)
        if output.dtype != result.dtype:
            raise InvalidInput(f"output {index} is declared as {output.dtype}, but the operator gave {result.dtype}.")
        packing.copy_bytes(packing.bytes_of(output), packing.bytes_of(result))


def _create_kernel(op: int, api: int, info: int, kernel: Any) -> None:
    if not _api:
        table = ctypes.cast(api, POINTER(c_void_p))
        _api.update({name: CFUNCTYPE(*types)(table[position]) for name, (position, *types) in _API_ENTRIES.items()})
    kernel[0] = None  # The kernels have no state.


def _immortal(value: Any) -> Any:
    """Sessions may outlive this module when the interpreter exits, and they read the op as they are destroyed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _pointer(function: Callable[..., Any], *types: Any) -> int | None:
    return ctypes.cast(_immortal(CFUNCTYPE(*types)(function)), c_void_p).value


def _define(name: str, inputs: Sequence[int], outputs: Sequence[int], compute: Callable[[int], None]) -> _CustomOp:
    """A CPU op. `_ANY_TYPE`, last among the inputs or outputs, stands for any number of tensors of any types."""

    def run(kernel: int, context: int) -> int | None:
        try:
            compute(context)
        except BaseException as error:  # ctypes would print it and report success.
            message = (str(error) or repr(error)).replace("\0", "\\0")
            return _api["CreateStatus"](_INVALID_ARGUMENT, message.encode(errors="backslashreplace"))
        return None

    def constant(value: int | None, result_type: Any = c_int) -> int | None:
        return _pointer(lambda op: value, result_type, c_void_p)

    def indexed(values: Sequence[int]) -> int | None:
        return _pointer(lambda op, index: values[index], c_int, c_void_p, c_size_t)

    def characteristics(types: Sequence[int]) -> int | None:
        return indexed([_VARIADIC if code == _ANY_TYPE else _REQUIRED for code in types])

    return _CustomOp(
        version=_API_VERSION,
        GetName=constant(ctypes.addressof(_immortal(ctypes.create_string_buffer(name.encode()))), c_void_p),
        GetExecutionProviderType=constant(None, c_void_p),
        GetInputType=indexed(inputs),
        GetInputTypeCount=constant(len(inputs), c_size_t),
        GetOutputType=indexed(outputs),
        GetOutputTypeCount=constant(len(outputs), c_size_t),
        # free(NULL) does nothing, and unlike a Python function it can be called after the interpreter has gone.
        KernelDestroy=ctypes.cast(ctypes.CDLL(None).free, c_void_p),
        GetInputCharacteristic=characteristics(inputs),
        GetOutputCharacteristic=characteristics(outputs),
        GetInputMemoryType=indexed([0] * len(inputs)),
        GetVariadicInputMinArity=constant(1),
        GetVariadicInputHomogeneity=constant(0),
        GetVariadicOutputMinArity=constant(1),
        GetVariadicOutputHomogeneity=constant(0),
        CreateKernelV2=_pointer(_create_kernel, c_void_p, c_void_p, c_void_p, c_void_p, POINTER(c_void_p)),
        KernelComputeV2=_pointer(run, c_void_p, c_void_p, c_void_p),
    )


def add_to_library(library_path: str) -> None:
    """Make extensions' library register both nodes from now on. Call it once in a process."""
    library = ctypes.CDLL(library_path)
    for name, inputs, outputs, compute in (
        (PACK, [_ANY_TYPE], [_DATA, _LAYOUT], _pack),
        (UNPACK, [_DATA, _LAYOUT, _ANY_TYPE], [_ANY_TYPE], _unpack),
    ):
        for alias in (name, *names.aliases(name)):
            library.AddExternalCustomOp(byref(_immortal(_define(alias, inputs, outputs, compute))))
