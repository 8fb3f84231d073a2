"""Removes an If that always takes the same branch."""

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import attribute


def inline_branch(node: ir.Node, facts: Facts, names: editing.Names) -> bool:
    """Puts the branch of an If whose condition is proven in its place, and says whether it did.

    The other branch may be invalid for the shapes that our edits reveal, and ORT would refuse to load it.
    """
    condition = facts[node.inputs[0]].constant
    if condition is None or condition.size != 1:
        return False
    graph, branch = node.graph, attribute(node, "then_branch" if condition.item() else "else_branch")
    results = list(branch.outputs)
    is_copyable = all(facts.dtype(value) or not value.is_graph_output() for value in node.outputs)
    if graph is None or len(results) != len(node.outputs) or not is_copyable:
        return False
    nodes, constants = list(branch), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    # A name in the branch may be used again by a later node of the outer graph, or in another subgraph.
    for value in (*constants, *(value for inner in nodes for value in inner.outputs if value.name)):
        value.name = names.value(str(value.name))
    for inner in nodes:
        inner.name = names.node(inner.name or inner.op_type)
    holders = {value: ir.Value(name=value.name) for value in constants}
    for value, held in holders.items():
        assert value.const_value is not None
        nodes.insert(0, editing.constant_node(value.const_value, held, names.node(str(value.name))))
        facts[held] = facts[value]
        editing.replace_uses(value, held)
    outputs, copies = [], []
    for output, result in zip(node.outputs, (holders.get(each, each) for each in results), strict=True):
        if not output.is_graph_output():
            editing.replace_uses(output, result)
            continue
        nodes.append(ir.Node("", "Identity", [result], name=names.node(str(output.name))))
        facts[nodes[-1].outputs[0]] = facts[output]
        outputs.append(output)
        copies.append(nodes[-1].outputs[0])
    editing.splice([node], nodes, outputs, copies)
    return True
