import numpy as np
import pytest

from ort_ops.ops.fused import HOST_SLOTS, Fused
from ort_ops.runtime.execute import run_numpy
from tests.support.fusing import fused, random_feeds, stock_nodes
from tests.support.kernels import on_kernels, run_kernels, schedules, sources
from tests.support.models import parse
from tests.support.random_regions import run_stock
from tests.support.releases import OLD_ORT

FLOOR = 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
CONSTANTS = """<int64[1] last = {-1}, int64[2] image = {3,2}, int64[2] apart = {1,3}, float[4] twice = {1,1,2,2},
    float[4] odd = {1,1,3,5}, float[4] partly = {1,1,1.5,2}, float[2] two = {2,3}, float[1] single = {2}>"""
MOVES = [
    (18, "DepthToSpace<blocksize=2>(n)"),
    (18, 'DepthToSpace<blocksize=2, mode="CRD">(n)'),
    (18, "SpaceToDepth<blocksize=3>(n)"),
    (18, f"Resize<{FLOOR}>(n, , twice)"),
    (18, "Resize(n, , odd)"),
    (18, 'Resize<axes=[3,2], coordinate_transformation_mode="pytorch_half_pixel">(n, , two)'),
    (18, 'Resize<nearest_mode="round_prefer_ceil">(n, , twice)'),
    (10, "Resize(n, odd)"),
    (9, "Upsample(n, twice)"),
]
COMPUTES = [
    (18, "InstanceNormalization<epsilon=0.01>(n, p, q)"),
    (18, "BatchNormalization(n, p, q, q, variance)"),
    (18, "GlobalAveragePool(n)"),
    (18, "LpNormalization(n)"),
    (18, "LpNormalization<p=1, axis=3>(n)"),
    (18, "ReduceL2(n, last)"),
    (18, "ReduceL1<keepdims=0>(n, image)"),
    (18, "ReduceSumSquare(n, image)"),
    (18, "ReduceMax<keepdims=0>(n, image)"),
    (11, "ReduceMean<axes=[1,2,3]>(n)"),
    (18, "ReduceL2(n, apart)"),
    (11, "ReduceMean<axes=[1]>(n)"),
    (11, "ReduceMin<axes=[-2,1], keepdims=0>(n)"),
    (18, "ReduceSum(n)"),
    (18, "LpNormalization<axis=1>(n)"),
    (13, "Softmax<axis=1>(n)"),
    (13, "LogSoftmax<axis=-2>(n)"),
]


def last_op(model):
    (program,) = model.graph.node[-1].attribute
    return Fused(program.s.decode())


def model_of(opset, call, dtype="float"):
    inputs = f"{dtype}[b,8,h,w] x, {dtype}[8] p, {dtype}[8] q, {dtype}[8] variance"
    return parse(f"g ({inputs}) => (y) {CONSTANTS} {{ n = Neg(x)  y = {call} }}", opset)


def feeds_for(model, b, h, w):
    feeds = random_feeds(model, b=b, h=h, w=w)
    feeds["x"][:, 0] = 0  # A row with no norm and no variance.
    return feeds | {"variance": np.abs(feeds["variance"])}


def only_node(model, feeds):
    """The operator that the whole model becomes, and its inputs."""
    result, (_,) = fused(model, example_inputs=feeds)
    assert stock_nodes(result) == []
    return last_op(result), [*[None] * HOST_SLOTS, *(feeds[name] for name in result.graph.node[-1].input[HOST_SLOTS:])]


def assert_close(got, wanted, exact):
    tolerance = 0 if exact else 4e-3 if wanted.dtype == np.float16 else 2e-5
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(("opset", "call"), MOVES + COMPUTES)
def test_a_step_agrees_with_stock_at_any_size(opset, call, dtype):
    model = model_of(opset, call, dtype)
    smallest = 3 if call.startswith("SpaceToDepth") else 1
    # An older stock reduction ignores a negative axis of an empty tensor.
    empty = [] if call.startswith("Reduce") and OLD_ORT else [(0, 3, 6)]
    for sizes in [(2, 6, 9), (1, smallest, smallest), (3, smallest, 12), *empty]:
        feeds = feeds_for(model, *sizes)
        assert_close(*run_numpy(*only_node(model, feeds)), *run_stock(model, feeds), exact=(opset, call) in MOVES)


@on_kernels
@pytest.mark.parametrize(("opset", "call"), [*MOVES[1:5], *COMPUTES[:4]])
def test_a_step_is_one_kernel(machine, opset, call):
    model = model_of(opset, call)
    feeds = feeds_for(model, 2, 6, 12)
    op, inputs = only_node(model, feeds)
    assert len(sources(op, *inputs)) == 1
    assert_close(*run_kernels(machine, op, inputs), *run_stock(model, feeds), exact=(opset, call) in MOVES)


@on_kernels
@pytest.mark.parametrize(("side", "kernels"), [(4, 1), (65, 4)])
def test_a_group_norm_is_one_region_with_its_activation(machine, side, kernels):
    model = parse("""g (float[1,8,h,w] x, float[2] p, float[2] q, float[8,1,1] scale) => (y)
        <int64[3] groups = {0,2,-1}> {
        r = Reshape(x, groups)  n = InstanceNormalization(r, p, q)  shape = Shape(x)  back = Reshape(n, shape)
        scaled = Mul(back, scale)  y = Relu(scaled)
    }""")
    feeds = random_feeds(model, h=side, w=side)
    result, (_,) = fused(model, example_inputs=feeds)
    assert stock_nodes(result) == ["Shape"]
    inputs = [np.array(feeds["x"].shape), *[None] * (HOST_SLOTS - 1), *feeds.values()]
    assert len(sources(last_op(result), *inputs)) == kernels
    assert_close(*run_kernels(machine, last_op(result), inputs), *run_stock(model, feeds), exact=False)


@pytest.mark.parametrize(("opset", "call"), [MOVES[3], COMPUTES[0], COMPUTES[6]])
def test_a_file_keeps_the_original_node_as_its_body(opset, call):
    model = model_of(opset, call)
    feeds = feeds_for(model, 2, 3, 5)
    result, (region,) = fused(model, portable=True, example_inputs=feeds)
    assert region.op_types == ("Neg", model.graph.node[-1].op_type)
    assert_close(*run_stock(result, feeds), *run_stock(model, feeds), exact=True)


@pytest.mark.parametrize(
    "call",
    [
        'Resize<mode="linear", antialias=1>(n, , partly)',
        'Resize<coordinate_transformation_mode="tf_crop_and_resize">(n, p, twice)',
        'MaxPool<kernel_shape=[2,2], dilations=[2,2], auto_pad="SAME_UPPER">(n)',
        "Resize(n, p, twice)",
        "ReduceSum<noop_with_empty_axes=1>(n)",
        "InstanceNormalization(n, single, single)",
        "BatchNormalization<training_mode=1>(n, p, q, q, variance)",
    ],
)
def test_other_meanings_stay_stock(call):
    model = model_of(18, call)
    assert fused(model, example_inputs=feeds_for(model, 2, 6, 9))[1] == []


@pytest.mark.parametrize(
    "call",
    [
        f"Resize<{FLOOR}>(n, , partly)",
        'Resize<nearest_mode="floor">(n, , twice)',
        'Resize<coordinate_transformation_mode="asymmetric">(n, , odd)',
        'Resize<mode="linear">(n, , twice)',
        "MaxPool<kernel_shape=[2,2]>(n)",
        "GlobalMaxPool(n)",
    ],
)
def test_only_a_session_takes_a_step_that_the_stored_format_lacks(call):
    model = model_of(18, call)
    feeds = feeds_for(model, 2, 6, 9)
    assert fused(model, portable=True, example_inputs=feeds)[1] == []
    assert_close(*run_numpy(*only_node(model, feeds)), *run_stock(model, feeds), exact="linear" not in call)


def test_a_resize_that_keeps_its_aspect_ratio_stays_stock():
    model = parse("""g (float[2,3] x) => (y) <int64[2] sizes = {4,6}> {
        n = Neg(x)  y = Resize<axes=[0,-1], keep_aspect_ratio_policy="not_smaller">(n, , , sizes)
    }""")
    assert fused(model)[1] == []


@on_kernels
@pytest.mark.parametrize(
    ("call", "side", "kernels"),
    [
        ("GlobalAveragePool(n)", 130, {"rows", "vectors"}),
        ("ReduceMean<axes=[1]>(n)", 12, {"columns", "vectors"}),
        ("ReduceL2<axes=[0,1,2]>(n)", 12, {"columns", "rows", "vectors"}),
        ("LpNormalization<axis=1>(n)", 12, {"columns", "vectors"}),
        ("ReduceMax(n)", 50, {"rows", "vectors"}),
    ],
)
def test_rows_that_are_long_or_lie_apart(machine, call, side, kernels):
    model = model_of(11, call)
    feeds = feeds_for(model, 1, side, side)
    op, inputs = only_node(model, feeds)
    assert set(schedules(op, *inputs)) == kernels
    assert_close(*run_kernels(machine, op, inputs), *run_stock(model, feeds), exact=False)
