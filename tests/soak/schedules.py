"""A compact set of calls that reaches every schedule."""

import numpy as np

from ort_ops import ops
from ort_ops.ops.fused import HOST_SLOTS
from tests.support.convolutions import convolution_of
from tests.support.kernels import Region, random_bits
from tests.support.products import product_of

NAMES = (
    "bands",
    "columns",
    "compact",
    "depthwise",
    "implicit",
    "vectors",
    "periodic",
    "row",
    "products",
    "rows",
    "one_hot",
    "scan",
    "scatter",
    "tiles",
)


def calls():
    """Each is an operator followed by its inputs. Sizes are odd, so that every kernel has a tail."""
    random = np.random.default_rng(0)
    mask, numbers = random.random((190, 201)) < 0.3, random.integers(-9, 9, (3, 20001)).astype(np.float32)

    def region(output):
        return (r := Region()).build(output(r))

    def whole(*shape):
        return random.integers(-2, 3, shape).astype(np.float16)

    return [
        convolution_of(whole(3, 7, 5, 24), whole(40, 3, 3, 24), lambda r, sums: r.Add(sums, whole(40)), pads=1),
        convolution_of(whole(3, 7, 5, 6), whole(1, 3, 3, 6), pads=1, group=6, depthwise=True),
        (ops.Cast(10), numbers),
        (ops.Tile((3, 5)), random_bits((37, 8), "int8")),
        (ops.Tile((3, 2, 5)), random_bits((5, 701, 7), "uint8")),
        (ops.Tile((3, 2, 2)), random_bits((5, 701, 7), "uint8")),
        (ops.Tile((2, 3)), random_bits((1601, 21), "uint8")),
        (ops.Split(2, 1, (6, 8)), random_bits((3, 14, 301), "int32")),
        (ops.Split(3, 1, (1, 499, 501)), random_bits((70, 1001), "int8")),
        (ops.Split(3, 2, (4, 1, 80)), random_bits((3, 211, 85), "int32")),
        (ops.Split(2, 1, (1, 2)), random_bits((20001, 3), "uint8")),
        (ops.Split(40, 1, (1, 2) * 20), random_bits((701, 60), "uint8")),
        (ops.OneHot(21), random.integers(0, 21, (3, 701))),
        (ops.OneHot(5, axis=0, allow_out_of_range=True), random.integers(-1, 6, 1501)),
        (ops.WhereIndex(), mask),
        (ops.WhereIndex(), mask & (random.random(mask.shape) < 0.1)),
        region(lambda r: r.ScatterND(whole(5, 9), random.integers(0, 5, (31, 1)), whole(31, 9), reduction="add")),
        region(lambda r: r.ScatterND(whole(5, 9), random.integers(0, 5, (31, 1)), whole(31, 9), reduction="max")),
        region(lambda r: r.MaxPool(whole(2, 3, 9, 7), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])),
        (ops.WhereIndex(True, 20000), mask),
        region(lambda r: r.Transpose(random_bits((2, 37, 41), "int8"), perm=(0, 2, 1))),
        region(lambda r: r.Pad(r.Gather(random_bits((11, 9), "int16"), np.array([3, -11, 10])), [1, 2, 0, -3])),
        region(lambda r: r.Sub(rows := numbers[:, :4099].copy(), r.ReduceMax(rows, [-1]))),
        region(lambda r: r.ReduceSum(numbers, [-1])),
        product_of(
            lambda r: (numbers[:, :301].copy(), numbers[0, : 301 * 37].reshape(301, 37)), weights=(HOST_SLOTS + 1,)
        ),
        region(lambda r: r.CumSum(numbers.astype(np.int32), [-1])),
        region(lambda r: r.ReduceSum(r.Transpose(numbers.reshape(-1, 59)), [-1])),
    ]
