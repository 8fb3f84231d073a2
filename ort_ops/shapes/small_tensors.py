"""The elements of small tensors: symbolic for shape arithmetic, and exact for constants."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops import stock_ort
from ort_ops.ops.table import Kind, Trait, entry, reads_sizes
from ort_ops.symbolic.dims import Dim, Symbols, exact_quotient, non_negative
from ort_ops.symbolic.facts import Fact
from ort_ops.symbolic.site import MAX_TRACKED, Site, Unknown

_EXACT = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_FOLDED = (*_EXACT, ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16)


def output_contents(site: Site, outputs: list[Fact]) -> list[np.ndarray]:
    """The elements of each output, given its type and shape. Raises `Unknown`."""
    shapes = []
    for fact in outputs:
        shape = tuple(dim for dim in fact.dims or () if isinstance(dim, int))
        if fact.dtype not in _FOLDED or shape != fact.dims or math.prod(shape) > MAX_TRACKED:
            raise Unknown
        shapes.append(shape)
    dtype = outputs[0].dtype
    assert dtype is not None
    if not reads_sizes(site.node) and all(fact.contents is None for fact in site.inputs):
        raise Unknown
    found = entry(site.node)
    if found.contents is not None:
        arrays = found.contents(site, shapes)
    elif found.kind is Kind.RESHAPE or Trait.MEMCPY in found.traits:
        arrays = [site.contents(0)]
    elif found.kind is Kind.POINTWISE or site.op == "CastLike":
        exact = dtype in _EXACT and all(fact.dtype in _EXACT for fact in site.inputs)
        arrays = [_integer_arithmetic(site, dtype) if exact else _fold_with_ort(site)]
    else:
        raise Unknown
    return [_settled(site.symbols, array, dtype).reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]


def guessed_contents(site: Site, outputs: list[Fact]) -> list[np.ndarray]:
    """The elements at the typical sizes, for shape arithmetic that no polynomial follows. Raises `Unknown`."""
    typical = copy.copy(site)
    typical.inputs = [Fact(fact.dtype, fact.guess, fact.typical_contents) for fact in site.inputs]
    arrays = output_contents(typical, outputs)
    if any(array.dtype == object for array in arrays):
        raise Unknown
    return arrays


def _settled(symbols: Symbols, array: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    """`array` with its real dtype, unless it holds a symbol."""
    array = np.asarray(array)
    if array.dtype != object:
        return array.astype(dtype.numpy())
    items = [symbols.bounded(item) for item in array.ravel().tolist()]
    if all(isinstance(item, int) for item in items):
        return np.array(items, dtype=dtype.numpy())
    return np.array(items, dtype=object)


def _less(a: Dim, b: Dim) -> bool:
    if non_negative(b - a - 1):
        return True
    if non_negative(a - b):
        return False
    raise Unknown


def _equal(a: Dim, b: Dim) -> bool:
    if a == b or non_negative(a - b - 1) or non_negative(b - a - 1):
        return a == b
    raise Unknown


def _remainder(a: Dim, b: Dim) -> Dim:
    if exact_quotient(a, b) is not None:
        return 0
    if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0:
        return a % b
    raise Unknown


def _integer_arithmetic(site: Site, dtype: ir.DataType) -> np.ndarray:
    symbols = site.symbols
    functions: dict[str, Callable[..., Dim]] = {
        "Abs": lambda a: -a if _less(a, 0) else a,
        "Add": lambda a, b: a + b,
        "And": lambda a, b: a and b,
        "Cast": lambda a: not _equal(a, 0) if dtype == ir.DataType.BOOL else a,
        "Div": symbols.divide,
        "Equal": _equal,
        "Greater": lambda a, b: _less(b, a),
        "GreaterOrEqual": lambda a, b: not _less(a, b),
        "Less": _less,
        "LessOrEqual": lambda a, b: not _less(b, a),
        "Max": lambda *items: functools.reduce(symbols.maximum, items),
        "Min": lambda *items: functools.reduce(symbols.minimum, items),
        "Mod": _remainder,
        "Mul": lambda a, b: a * b,
        "Neg": lambda a: -a,
        "Not": lambda a: not a,
        "Or": lambda a, b: a or b,
        "Sub": lambda a, b: a - b,
        "Where": lambda condition, a, b: a if condition else b,
    }
    if site.op not in functions or site.attribute("broadcast"):
        raise Unknown
    operands = np.broadcast_arrays(*(site.contents(i) for i in range(len(site.inputs))))
    rows = zip(*(operand.ravel().tolist() for operand in operands), strict=True)
    items = [functions[site.op](*row) for row in rows]
    return np.array(items, dtype=object) if dtype == ir.DataType.BOOL else site.wrapped(items, dtype)


def _fold_with_ort(site: Site) -> np.ndarray:
    """Floating-point constants are left to ORT's CPU kernels, whose last bits NumPy does not always match."""
    if site.node.domain or any(fact.dtype not in _FOLDED for fact in site.inputs):
        raise Unknown
    tensors = [onnx.numpy_helper.from_array(site.constant(i), f"x{i}") for i in range(len(site.inputs))]
    node = onnx.helper.make_node(site.op, [tensor.name for tensor in tensors], ["y"])
    node.attribute.extend(ir.serde.serialize_attribute(found) for found in site.node.attributes.values())
    graph = onnx.helper.make_graph([node], "fold", [], [onnx.ValueInfoProto(name="y")], tensors)
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", site.opset)])
    result = _run(model.SerializeToString())
    if result is None:
        raise Unknown
    return result


@functools.lru_cache(maxsize=1024)
def _run(model: bytes) -> np.ndarray | None:
    try:
        return np.asarray(stock_ort.probe(model, optimise=False).run(None, {})[0])
    except stock_ort.ERRORS:  # The node stays, and fails where the user can see it.
        return None
