"""`custom_op`, and the operators that it has defined."""

import functools
import re
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ort_ops import dtypes
from ort_ops.custom import tracing
from ort_ops.custom.invocation import Allocate, invoke
from ort_ops.custom.node import UserNode
from ort_ops.custom.signature import OperatorFailed, Signature, Spec
from ort_ops.errors import InvalidInput
from ort_ops.runtime.bridge import operators
from ort_ops.runtime.bridge.calls import NodeInfo
from ort_ops.runtime.bridge.operators import Definition, Input, NodeKernel

Body = Callable[..., Any]
Outputs = Callable[..., Sequence[tuple[Sequence[int | None], Any]]]
_Op = TypeVar("_Op", bound="CustomOp")

_NAME = re.compile(r"([A-Za-z_][\w.-]*)::([A-Za-z_]\w*)", re.ASCII)
_TAKEN_DOMAINS = re.compile(r"(ai\.onnx|com\.microsoft|com\.ms|ort_ops)(\..*)?")
# ONNX Runtime 1.32 knows these by name alone, in any domain. Its optimiser reads this many inputs of such a node
# without a check, which aborts the process. It cannot load a "Constant" at all.
_MISTAKEN_NAMES = {
    **dict.fromkeys(["Cast", "Identity", "Shape"], 1),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Conv", "ConvTranspose", "Gemm", "Gather", "Expand"], 2),
    "DequantizeLinear": 2,
    "Where": 3,
}

_lock = threading.Lock()
_defined: dict[tuple[str, str], "CustomOp"] = {}


class CustomOp:
    """A user's operator. Calling it on NumPy or CuPy arrays gives its output, or a tuple if it has several."""

    def __init__(self, name: str, body: Body, outputs: Outputs, host_inputs: Sequence[str] = ()) -> None:
        parts = _NAME.fullmatch(name) if isinstance(name, str) else None
        if parts is None:
            raise InvalidInput(f"{name!r:.80} is not an operator's name. Write it as in 'my.domain::Scale'.")
        if _TAKEN_DOMAINS.fullmatch(parts[1]):
            raise InvalidInput(f"{name}: the domain {parts[1]!r} belongs to another library. Choose your own.")
        functools.update_wrapper(self, body, updated=())
        self.name, self.domain, self.op_type, self.body = name, parts[1], parts[2], body
        self._arguments: tuple[Any, ...] = name, body, outputs, host_inputs
        try:
            self.signature = Signature(body, outputs, host_inputs)
        except InvalidInput as error:
            raise InvalidInput(f"{name}: {error}") from None
        _check_not_mistaken(name, self.op_type, self.signature)
        self.output_types = tracing.output_types(self.signature)

    def __repr__(self) -> str:
        return f"<custom_op {self.name}>"

    def __reduce__(self) -> Any:
        """Unpickling defines the operator: by importing its module, or else from its functions (with cloudpickle)."""
        name = getattr(self, "__qualname__", "")
        if self.__module__ != "__main__" and getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return define, (type(self), *self._arguments)

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        try:
            outputs = self.run(inputs, attributes)
        except (InvalidInput, OperatorFailed) as error:
            raise type(error)(f"{self.name}: {error}") from error.__cause__
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, inputs: Sequence[Any], attributes: dict[str, Any], allocate: Allocate | None = None) -> list[Any]:
        """The outputs, on the GPU if any input is a CuPy array. Errors do not name the operator."""
        cupy = sys.modules.get("cupy")
        on_gpu = [each for each in inputs if cupy and isinstance(each, cupy.ndarray)]
        if not on_gpu:
            return self._run(np, inputs, attributes, allocate)
        with on_gpu[0].device:
            return self._run(cupy, inputs, attributes, allocate)

    def _run(self, xp: Any, inputs: Sequence[Any], given: dict[str, Any], allocate: Allocate | None) -> list[Any]:
        attributes = self.signature.attributes(given)
        arrays: list[Any] = []
        described: list[Any] = []
        for position, value in enumerate(self.signature.padded(inputs)):
            on_host = position in self.signature.host_inputs
            array = None if value is None else _as_in_a_session(np if on_host else xp, value)
            arrays.append(array)
            described.append(array if array is None or on_host else Spec(array.shape, array.dtype))
        specs = self.signature.outputs(described, attributes)
        allocate = allocate or (lambda position, dtype, shape: xp.empty(shape, dtype))
        body = self.body_for(xp, len(arrays), attributes)
        return invoke(body, arrays, specs, self.signature.for_body(attributes), allocate)

    def body_for(self, xp: Any, input_count: int, attributes: Mapping[str, Any]) -> Body:
        """For a call on arrays of NumPy or of CuPy."""
        return self.body

    def node(self, info: NodeInfo) -> NodeKernel:
        return UserNode(self.body, self.signature, info)


def custom_op(name: str, *, outputs: Outputs, host_inputs: Sequence[str] = ()) -> Callable[[Body], CustomOp]:
    """Defines the ONNX operator `name`, written "domain::Op", by a function `body(*inputs, *outputs, **attributes)`.

    The body fills its outputs. It gets CuPy arrays on the CUDA provider and NumPy arrays on the CPU, which are valid
    until it returns. Defining a name again changes new sessions, and leaves the existing ones as they are.

    Args:
        outputs: From the inputs' `shape` and `dtype`, and the attributes, to a (shape, dtype) for each output. Its
            positional parameters declare the inputs; `=None` makes one optional. A size of None depends on the data,
            and the body then gets a function from the shape to the array.
        host_inputs: Names of small inputs that both functions get as NumPy arrays, on any provider.
    """
    return lambda body: define(CustomOp, name, body, outputs, host_inputs)


def find(domain: str, op_type: str) -> CustomOp | None:
    return _defined.get((domain, op_type))


def domains() -> set[str]:
    return {domain for domain, _ in list(_defined)}


def define(kind: Callable[..., _Op], *arguments: Any) -> _Op:
    op = kind(*arguments)
    with _lock:
        previous = find(op.domain, op.op_type)
        _defined[op.domain, op.op_type] = op
        # The bridge keeps a definition for good, so it gets a new one only if ORT would see a difference.
        if previous is None or _interface(previous) != _interface(op):
            inputs, types = _interface(op)
            create = functools.partial(_create, op.domain, op.op_type)
            operators.define(Definition(op.domain, op.op_type, inputs, create, types))
    return op


def _check_not_mistaken(name: str, op_type: str, signature: Signature) -> None:
    message = f"{name}: ONNX Runtime takes any node named {op_type} for the standard one"
    has_too_few = not signature.variadic and len(signature.input_names) < _MISTAKEN_NAMES.get(op_type, 0)
    if op_type == "Constant" or has_too_few:
        raise InvalidInput(f"{message}, and would fail on this. Choose another name.")
    if op_type in _MISTAKEN_NAMES:
        warnings.warn(f"{message}, and may drop or fold it. Choose another name.", RuntimeWarning, stacklevel=5)


def _create(domain: str, op_type: str, node: NodeInfo) -> NodeKernel:
    return _defined[domain, op_type].node(node)


def _interface(op: CustomOp) -> tuple[tuple[Input, ...], tuple[tuple[int, ...], ...]]:
    signature = op.signature
    inputs = [
        Input.OPTIONAL * (position >= signature.required) | Input.ON_HOST * (position in signature.host_inputs)
        for position in range(len(signature.input_names))
    ]
    kinds = (*map(Input, inputs or [Input.REQUIRED]), *[Input.VARIADIC] * signature.variadic)
    types = tuple(tuple(dtypes.ONNX_CODE[each] for each in (first, *rest)) for first, rest in op.output_types.items())
    return kinds, types


def _as_in_a_session(xp: Any, value: Any) -> Any:
    """Contiguous, and read-only where the array type allows."""
    array = xp.asarray(value.get() if xp is np and hasattr(value, "__cuda_array_interface__") else value, order="C")
    dtypes.resolve(array.dtype)
    if xp is np:
        array = array.view()
        array.flags.writeable = False
    return array
