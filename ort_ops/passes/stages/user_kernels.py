"""Makes a stage of each node of a `cuda_op`."""

from collections.abc import Container

import onnx_ir as ir

from ort_ops.custom import definition
from ort_ops.custom.cuda_source import CudaOp
from ort_ops.graph import editing
from ort_ops.graph.bodies import make_node
from ort_ops.passes.state import State
from ort_ops.symbolic.site import attributes_of


def make_stages(state: State, leave: Container[ir.Node]) -> bool:
    changed = False
    for node in state.user_nodes:
        op = definition.find(node.domain, node.op_type)
        named = [value for value in node.outputs if value.name]
        if isinstance(op, CudaOp) and node.graph and node not in leave and named and all(v.type for v in named):
            stage = op.stage(attributes_of(node), (named.index(v) if v.name else -1 for v in node.outputs))
            new = make_node(stage, node.inputs, len(named), editing.label(node))
            state.bodies.attach(new, [node], node.inputs, named)
            editing.splice([node], [new], named, new.outputs)
            changed = True
    return changed
