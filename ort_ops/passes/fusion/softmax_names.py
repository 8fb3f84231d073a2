"""Keeps the names of sizes by which ORT's CUDA optimiser makes a BiasSoftmax of a float16 Add and Softmax.

That kernel sums in float32, so a row that is wholly masked with -65504 stays finite, where the two nodes give NaN.
ORT's inference stops at our nodes, and the shapes declared for them name only the sizes that are proven equal.
"""

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.shapes import Facts


def declare(model: ir.Model, facts: Facts) -> None:
    """Writes down, for the operands of such an Add, the shapes that ORT would have inferred from the model's inputs."""
    inputs = model.graph.inputs
    names = {dim: name for x in inputs for dim, name in zip(facts[x].dims or (), x.shape or (), strict=False)}
    followed = set(inputs)
    for node in editing.all_nodes(model.graph):
        operands = [value for value in node.inputs if value is not None]
        # ORT does not follow a size that passes through a tensor's elements.
        if node.op_type not in ("Shape", "Size") and all(x in followed or facts[x].fixed for x in operands):
            followed.update(node.outputs)
        maker = operands[0].producer() if node.op_type == "Softmax" and operands else None
        for value in filter(None, maker.inputs if maker and maker.op_type == "Add" else ()):
            fact = facts[value]
            if value in followed and value.shape is None and fact.dtype == ir.DataType.FLOAT16 and fact.dims:
                value.type = ir.TensorType(fact.dtype)
                value.shape = ir.Shape([dim if isinstance(dim, int) else names.get(dim) for dim in fact.dims])
