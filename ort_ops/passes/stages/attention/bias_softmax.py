"""Takes ORT's BiasSoftmax apart again into the Add and the Softmax that its optimiser made it of."""

from collections.abc import Container

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.passes.state import State
from ort_ops.symbolic.site import CONTRIB, NO_ANSWER, Site


def separate(state: State, leave: Container[ir.Node]) -> bool:
    nodes = [
        node for node in editing.all_nodes(state.model.graph) if node.op_identifier() == (CONTRIB, "BiasSoftmax", "")
    ]
    nodes = [node for node in nodes if node not in leave and _broadcasts_as_add(state.site(node))]
    for node in nodes:
        write, fact = editing.NodeWriter(), state.facts[node.outputs[0]]
        widens = fact.dtype == ir.DataType.FLOAT16
        total = write("Add", *(write("Cast", x, to=ir.DataType.FLOAT) if widens else x for x in node.inputs))
        result = write("Softmax", total, axis=len(fact.dims or ()) - 1)
        result = write("Cast", result, to=fact.dtype) if widens else result
        write.name_after(node, state.bodies.names)
        editing.splice([node], write.nodes, node.outputs, [result])
        state.facts[result] = fact
    return bool(nodes)


def _broadcasts_as_add(site: Site) -> bool:
    """The kernel goes by counts: the bias has rows for the first axes, or else for those just before the last."""
    try:
        scores, bias = site.dims(0), site.dims(1)
        if not site.is_last_axis(1) or len(site.inputs) != 2 or not 0 < len(bias) <= len(scores) or bias[-1] == 1:
            return False
    except NO_ANSWER:
        return False
    bias = (1,) * (len(scores) - len(bias)) + bias
    pairs = [pair for pair in zip(scores[:-1], bias[:-1], strict=True) if pair != (1, 1)]
    pairs = pairs if site.attribute("is_inner_broadcast") else pairs[::-1]
    own = [(size, given) for size, given in pairs if given != 1]
    # Of one axis it need not be proven: a bias of one row there repeats in the same way.
    return pairs[: len(own)] == own and (len(own) < 2 or all(size == given for size, given in own))
