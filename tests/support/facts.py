"""Holds inferred facts against the tensors of a real run."""

import functools
import math

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from ort_ops.shapes import infer
from ort_ops.symbolic import dims
from tests.support.models import CPU, quiet_options

_FUNCTIONS = {
    "Div": dims.truncated_quotient,
    "Min": min,
    "Max": max,
    "UnlessZero": lambda size, fallback: size or fallback,
    "Broadcast": lambda *sizes: functools.reduce(lambda a, b: b if a == 1 else a, sizes),
}


def inferred(model, example_inputs=None):
    model = ir.from_proto(model)
    values = [*model.graph.inputs, *(value for node in model.graph.all_nodes() for value in node.outputs)]
    return infer(model, example_inputs), {value.name: value for value in values}


def run_exposed(model, feeds, providers=CPU):
    """Every value of the main graph by name, from unoptimised stock ORT."""
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:]
    names = [name for node in model.graph.node for name in node.output if name]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(exposed.SerializeToString(), options, providers, enable_fallback=False)
    return {**feeds, **dict(zip(names, session.run(None, feeds), strict=True))}


def assert_facts_hold(model, feeds, arrays=None):
    """`arrays` is what `run_exposed` gives. Returns what `inferred` does."""
    facts, values = inferred(model)
    claims = []
    for name, array in (arrays or run_exposed(model, feeds)).items():
        fact = facts[values[name]]
        if not isinstance(array, np.ndarray):
            assert array is None or fact.dtype is None, name
            continue
        # ORT hands back a float8 tensor as its bits.
        assert fact.dtype is None or ("B" if "FLOAT8" in fact.dtype.name else fact.dtype.numpy()) == array.dtype, name
        if fact.dims is not None:
            assert len(fact.dims) == array.ndim, (name, array.shape)
            claims += [(name, *pair) for pair in zip(fact.dims, array.shape, strict=True)]
        if fact.constant is not None:
            np.testing.assert_array_equal(fact.constant, array, name, strict=True)
        elif fact.contents is not None:
            claims += [(name, *pair) for pair in zip(fact.contents.ravel(), array.ravel().tolist(), strict=True)]
    seen = {dim: size for _, dim, size in reversed(claims)}
    for name, dim, size in claims:
        assert seen[dim] == size, (name, "differs from a size that is said to be equal")
        assert _value(dim, seen) in (None, size), (name, size, _value(dim, seen))
        assert size >= 0 or not dims.non_negative(dim), (name, size)
    return facts, values


def _value(dim, seen):
    """What `dim` works out to, if the run shows all that it rests on."""

    def of_symbol(symbol):
        operands = [_value(operand, seen) for operand in symbol.operands]
        if symbol.function in _FUNCTIONS and None not in operands:
            return _FUNCTIONS[symbol.function](*operands)
        return seen.get(dims.dim_of(symbol))

    terms = [[factor, *map(of_symbol, monomial)] for monomial, factor in dims.terms_of(dim)]
    return None if any(None in term for term in terms) else sum(map(math.prod, terms))
