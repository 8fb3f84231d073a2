"""Turns a convolution whose windows tile its image into one matrix product, with movement around it that can fuse.

On a vision transformer's patch embedding, cuDNN is several times slower than the product. On others they are level.
"""

import math
from collections.abc import Container

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.passes.simplification.matmuls import RIGHT_WHEN_EMPTY
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import CONTRIB, attribute

_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_OLDEST_OPSET = 13
# With more axes, the windows would have more than the eight that ORT's CUDA Transpose takes.
_RANKS = (3, 4, 5)
OP_TYPES = ("Conv", "ConvTranspose") if RIGHT_WHEN_EMPTY else ("Conv",)


def multiply_patches(model: ir.Model, facts: Facts, leave: Container[ir.Node], names: editing.Names) -> bool:
    """For models that may hold ORT's contrib operators. Returns whether it changed anything."""
    if model.opset_imports.get("", 0) < _OLDEST_OPSET:
        return False
    nodes = (node for node in editing.all_nodes(model.graph) if node not in leave)
    found = [(node, sizes) for node in nodes if (sizes := _weight_sizes(node, facts))]
    for node, sizes in found:
        writer = _Writer()
        x, weight, bias = (*node.inputs, None)[:3]
        result = (_convolution if node.op_type == "Conv" else _transposed_convolution)(writer, x, weight, bias, sizes)
        writer.name_after(node, names)
        for made in writer.nodes:
            made.domain = CONTRIB if made.op_type == "FusedMatMul" else ""
        editing.splice([node], writer.nodes, node.outputs, [result])
        model.opset_imports.setdefault(CONTRIB, 1)
    return bool(found)


def _weight_sizes(node: ir.Node, facts: Facts) -> list[int] | None:
    """The shape of the node's weight, if it is a convolution whose windows lie side by side."""
    if node.domain or node.op_type not in OP_TYPES or len(node.inputs) < 2:
        return None
    x, weight, *bias = (facts[value] for value in node.inputs if value is not None)
    sizes = [size for size in weight.dims or () if isinstance(size, int) and size > 0]
    if x.dtype not in _DTYPES or x.dims is None or not len(x.dims) == len(weight.dims or ()) == len(sizes) in _RANKS:
        return None
    kernel, channels = sizes[2:], sizes[node.op_type == "ConvTranspose"]
    plain = (
        math.prod(kernel) > 1
        and list(attribute(node, "strides", ())) == list(attribute(node, "kernel_shape", kernel)) == kernel
        and attribute(node, "group", 1) == 1
        and attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
        and set(attribute(node, "dilations", ())) <= {1}
        and not any([*attribute(node, "pads", ()), *attribute(node, "output_padding", ())])
        and not attribute(node, "output_shape", ())
        and all(each.dims == (channels,) for each in bias)
    )
    return sizes if plain else None


class _Writer(editing.NodeWriter):
    def reshaped(self, x: ir.Value | None, *sizes: ir.Value | int) -> ir.Value:
        """`x` with its batch axis, and then these."""
        parts = [[size] if isinstance(size, int) else size for size in (0, *sizes)]
        return self("Reshape", x, self("Concat", *parts, axis=0))

    def image_sizes(self, x: ir.Value | None, count: int) -> list[ir.Value]:
        shape = self("Shape", x)
        return [self("Gather", shape, [2 + axis]) for axis in range(count)]


def _convolution(
    write: _Writer, x: ir.Value | None, weight: ir.Value | None, bias: ir.Value | None, sizes: list[int]
) -> ir.Value:
    filters, _, *kernel = sizes
    rank, row = len(sizes), math.prod(sizes[1:])
    # An image that is smaller than one window must fail, as it does in a stock Conv. It fails in the Reshape, which
    # copies the number of channels, so that a surplus of those cannot make up for it.
    image = zip(write.image_sizes(x, len(kernel)), kernel, strict=True)
    grid = [write("Max", write("Div", size, [step]), [1]) for size, step in image]
    ends = write("Mul", write("Concat", *grid, axis=0), kernel)
    cropped = write("Slice", x, [0] * len(kernel), ends, range(2, rank))
    windows = write.reshaped(cropped, 0, *(size for pair in zip(grid, kernel, strict=True) for size in pair))
    order = [0, *range(2, 2 * rank - 2, 2), *range(1, 2 * rank - 2, 2)]
    patches = write.reshaped(write("Transpose", windows, perm=order), *grid, row)
    product = write("FusedMatMul", patches, write("Reshape", weight, [filters, row]), transB=1)
    product = product if bias is None else write("Add", product, bias)
    return write("Transpose", product, perm=[0, rank - 1, *range(1, rank - 1)])


def _transposed_convolution(
    write: _Writer, x: ir.Value | None, weight: ir.Value | None, bias: ir.Value | None, sizes: list[int]
) -> ir.Value:
    channels, filters, *kernel = sizes
    rank, grid = len(sizes), write.image_sizes(x, len(kernel))
    pixels = grid[0]
    for size in grid[1:]:
        pixels = write("Mul", pixels, size)
    filters_last = write("Transpose", weight, perm=[0, *range(2, rank), 1])
    matrix = write("Reshape", filters_last, [channels, math.prod(sizes[1:])])
    product = write("FusedMatMul", write.reshaped(x, channels, pixels), matrix, transA=1)
    windows = write.reshaped(product, *grid, *kernel, filters)
    windows = windows if bias is None else write("Add", windows, bias)
    order = [0, 2 * rank - 3, *(axis + offset for axis in range(1, rank - 1) for offset in (0, len(kernel)))]
    image = [write("Mul", size, [step]) for size, step in zip(grid, kernel, strict=True)]
    return write.reshaped(write("Transpose", windows, perm=order), filters, *image)
