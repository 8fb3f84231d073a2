"""Computes in float32 the float16 steps that would overflow, and that ONNX Runtime fuses into kernels which do not."""

from collections.abc import Container, Sequence
from dataclasses import replace

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.graph.patterns import ANY, SCALAR, op
from ort_ops.passes.fusion.ort_patterns import BIAS_SOFTMAX
from ort_ops.shapes import Facts

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT

# That of a norm which `composites` has left: over several axes, say.
_SPREAD = op("Pow", ANY, SCALAR) >> op("ReduceMean") >> op("Add", SCALAR) >> op("Sqrt")


def widen(model: ir.Model, facts: Facts, leave: Container[ir.Node], names: editing.Names) -> None:
    """The facts stay valid."""
    for node in list(editing.all_nodes(model.graph)):
        if node.op_type in ("Softmax", "Sqrt") and facts[node.outputs[0]].dtype == _HALF:
            match = (BIAS_SOFTMAX | _SPREAD).find(node, facts)
            if match and not any(each in leave or each.graph is not node.graph for each in match.nodes):
                _widen_chain(match.nodes, facts, names)


def _widen_chain(chain: Sequence[ir.Node], facts: Facts, names: editing.Names) -> None:
    graph = chain[0].graph
    assert graph is not None

    def cast(value: ir.Value, to: ir.DataType) -> ir.Node:
        name = f"{value.name}/{to.name.lower()}"
        made = ir.node("Cast", [value], {"to": int(to)}, name=names.node(name))
        made.outputs[0].name = names.value(name)
        contents = facts[value].contents
        facts[made.outputs[0]] = replace(
            facts[value], dtype=to, contents=None if contents is None else contents.astype(to.numpy())
        )
        return made

    for node in chain:
        for position, value in enumerate(node.inputs):
            if value is not None and value.producer() not in chain and facts.dtype(value) == _HALF:
                graph.insert_before(node, widened := cast(value, _SINGLE))
                editing.set_input(node, position, widened.outputs[0])
    last = chain[-1].outputs[0]
    narrowed = cast(last, _HALF)
    graph.insert_after(chain[-1], narrowed)
    editing.take_over(last, narrowed.outputs[0])
    editing.set_input(narrowed, 0, last)
    last.name = names.value(f"{last.name}/float")
    for value in (node.outputs[0] for node in chain):
        value.type, facts[value] = ir.TensorType(_SINGLE), replace(facts[value], dtype=_SINGLE, contents=None)
