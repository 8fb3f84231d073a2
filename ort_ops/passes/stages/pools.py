"""Makes a reduction of a pool whose window is its image, and takes other large windows an axis at a time."""

import math
from collections.abc import Container

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.ops.standard.pools import MAX_TAPS
from ort_ops.passes.state import State
from ort_ops.symbolic.site import attributes_of

_MOST_DIRECT_TAPS = 27
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def separate(state: State, leave: Container[ir.Node]) -> bool:
    pools = [node for node in editing.all_nodes(state.model.graph) if _is_pool(node) and node not in leave]
    for node in pools:
        node.resize_outputs(1)  # Exporters ask for indices that nothing reads.
        if _covers_image(node, state):
            node.op_type = f"Global{node.op_type}"
            node.attributes.clear()
    found = list(filter(_is_large, pools))
    for node in found:
        write, attributes, (x,) = editing.NodeWriter(), attributes_of(node), node.inputs
        rank, dtype = len(attributes["kernel_shape"]), state.facts[x].dtype
        widens = node.op_type == "AveragePool" and dtype in _HALVES  # So that the mean is rounded once.
        result = write("Cast", x, to=ir.DataType.FLOAT) if widens else x
        for axis in range(rank):  # The last axis comes last, when there is least to read with its stride.
            alone = {
                name: [each if n % rank == axis else int(name != "pads") for n, each in enumerate(attributes[name])]
                for name in ("kernel_shape", "strides", "dilations", "pads")
                if attributes.get(name)
            }
            result = write(node.op_type, result, **attributes | alone)
        result = write("Cast", result, to=dtype) if widens else result
        assert result is not None
        write.name_after(node, state.bodies.names)
        editing.splice([node], write.nodes, node.outputs, [result])
    return bool(found)


def _is_pool(node: ir.Node) -> bool:
    is_plain = len(node.inputs) == 1 and bool(node.outputs) and not any(map(editing.is_read, node.outputs[1:]))
    return not node.domain and node.op_type in ("MaxPool", "AveragePool") and is_plain


def _covers_image(node: ir.Node, state: State) -> bool:
    attributes, fact = attributes_of(node), state.facts[node.inputs[0]]
    is_plain = set(attributes.get("dilations", ())) <= {1} and not any(attributes.get("pads", ()))
    is_plain = is_plain and attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    is_whole = fact.dims is not None and tuple(attributes.get("kernel_shape") or [0]) == fact.dims[2:]
    return is_plain and is_whole and fact.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def _is_large(node: ir.Node) -> bool:
    attributes = attributes_of(node)
    kernel = attributes.get("kernel_shape") or [1]
    # With gaps, a window may hold no element at all.
    is_dense = set(attributes.get("dilations", ())) <= {1}
    return is_dense and math.prod(kernel) > max(_MOST_DIRECT_TAPS, *kernel) and max(kernel) <= MAX_TAPS
