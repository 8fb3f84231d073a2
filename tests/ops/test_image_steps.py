"""The kernels of pools, interpolation and scatters. `test_same_as_stock` has their twins."""

import re

import numpy as np
import onnxruntime
import pytest

from ort_ops.errors import InvalidInput
from ort_ops.ops.standard.interpolation import _scaled
from ort_ops.plan.general import general_plans
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule.card import H100
from ort_ops.stock_ort import ERRORS
from tests.ops.test_same_as_stock import as_region, assert_close
from tests.soak import general
from tests.support.kernels import Region, on_kernels, run_kernels, run_plans, schedules, sources
from tests.support.single_nodes import Draw

FIRST, LAST = [0, 3, 1, 2], [0, 2, 3, 1]
STEM = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
IMAGE_STEPS = {
    "max": lambda r, x: r.MaxPool(x, **STEM),
    "gaps": lambda r, x: r.AveragePool(x, kernel_shape=[2, 2], dilations=[2, 3], pads=[1, 1, 1, 1], ceil_mode=1),
    "mean": lambda r, x: r.AveragePool(x, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER"),
    "linear": lambda r, x: r.Interpolate(x, np.float32(1.7), axes=[3], resized=[3], mode="linear"),
    "nearest": lambda r, x: r.Interpolate(x, [5, 9], axes=[2, 3], resized=[2, 3]),
}


def noise(shape, dtype="float32"):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def assert_general_plans_match_twin(machine, calls):
    op, calls = calls[0][0], [inputs for _, *inputs in calls]
    plans = general_plans(op, general.described(op, calls), H100)
    for inputs in calls:
        general.check_calls(op, [inputs], plans, None)
        for got, wanted in zip(run_plans(machine, op, plans, inputs)[1], run_numpy(op, inputs), strict=True):
            assert_close(got, wanted)


def channels_last(name, shape):
    r = Region()
    return r.build(r.Transpose(IMAGE_STEPS[name](r, r.Transpose(noise(shape, "float16"), perm=FIRST)), perm=LAST))


@pytest.mark.parametrize("name", IMAGE_STEPS)
def test_channels_last_is_read_in_whole_vectors(name):
    (source,) = sources(*channels_last(name, (2, 14, 11, 16))).values()
    assert set(re.findall(r"(load_one|load<.*?>)", source.partition("__global__")[2])) == {"load<8, 16>"}


@on_kernels
@pytest.mark.parametrize("name", IMAGE_STEPS)
def test_an_image_of_any_size(machine, name):
    shapes = [(2, 14, 11, 8), (1, 1, 2, 8), (0, 3, 4, 8), (3, 5, 6, 8)]
    assert_general_plans_match_twin(machine, [channels_last(name, shape) for shape in shapes])


def test_a_pool_in_passes_may_find_no_window_in_the_first():
    r = Region()
    op, *inputs = r.build(r.MaxPool(r.MaxPool(noise((1, 2, 5, 8)), kernel_shape=[6, 1]), kernel_shape=[1, 6]))
    assert run_numpy(op, inputs)[0].shape == (1, 2, 0, 3)


@on_kernels
@pytest.mark.parametrize("padding_mode", ["zeros", "reflection"])
def test_a_grid_may_point_anywhere(machine, padding_mode):
    def sampled(shape, points):
        r, grid = Region(), noise((shape[0], *points, 2)) * 2
        grid.flat[:6] = [np.nan, 0, np.inf, -1e30, 3e9, -np.inf]
        return r.build(r.GridSample(r.Neg(noise(shape)), grid, padding_mode=padding_mode))

    assert_general_plans_match_twin(machine, [sampled((2, 3, 5, 4), (7, 3)), sampled((1, 3, 1, 9), (2, 2))])


@on_kernels
@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [("float16", "add"), ("float32", "add"), ("int64", "add"), ("int16", "max"), ("float64", "mul")],
)
def test_updates_of_one_place_are_all_combined(machine, dtype, reduction):
    def scattered(count):
        r, random = Region(), np.random.default_rng(count)
        updates = random.choice([-1, 1] if reduction == "mul" else [-1, 0, 1, 2], (count, 3)).astype(dtype)
        indices = random.integers(-7, 7, (count, 3))
        return r.build(r.ScatterElements(np.ones((5, 4), dtype), indices, updates, reduction=reduction))

    assert_general_plans_match_twin(machine, [scattered(700), scattered(0), scattered(3)])


@on_kernels
def test_a_scatter_takes_in_the_steps_around_it(machine):
    r, x, updates = Region(), noise((6, 4, 5)), noise((2, 5))
    first = r.ScatterND(r.Neg(x), np.array([[0, -1], [9, 2]]), r.Softmax(updates))
    op, *inputs = r.build(r.Relu(r.ScatterND(first, np.array([[2]]), r.Abs(x[:1]))), first)
    assert schedules(op, *inputs).count("scatter") == 2
    for got, wanted in zip(run_kernels(machine, op, inputs), run_numpy(op, inputs), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("scale", [0.7, 1.1, 1 / 3, 0.1, 3, 2.2])
def test_a_scaled_size_rounds_as_float32_does(scale):
    sizes = [*range(400), *np.random.default_rng(0).integers(0, 2**28, 400).tolist()]
    scale = np.float32(scale)
    assert [_scaled(size, float(scale)) for size in sizes] == [int(np.float32(size) * scale) for size in sizes]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda r: r.MaxPool(noise((1, 1, 1, 1)), kernel_shape=[4, 4]), "too small"),
        (lambda r: r.MaxPool(noise((1, 1, 0, 4)), **STEM), "only the batch"),
        (lambda r: r.AveragePool(noise((1, 1, 4)), **STEM), "does not suit"),
        (lambda r: r.Interpolate(noise((2, 0)), [3], axes=[1], resized=[1]), "no pixel"),
        (lambda r: r.Interpolate(noise((2, 2)), [3, 3], axes=[0, 1], resized=[1]), "change more"),
        (lambda r: r.GridSample(noise((1, 1, 2, 2)), noise((2, 2, 2, 2))), "does not suit"),
        (lambda r: r.ScatterND(noise((2, 2)), np.array([[0]]), noise((1, 3))), "do not fit"),
    ],
)
def test_a_misfit_is_named(make, message):
    region = Region()
    op, *inputs = region.build(make(region))
    with pytest.raises(InvalidInput, match=message):
        sources(op, *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "Resize", "GridSample", "ScatterND", "ScatterElements"])
def test_kernels_agree_with_stocks_on_cuda(op_type):
    compared = 0
    for seed in range(16):
        draw = Draw(op_type, seed)
        model, feeds = draw.model()
        if (region := as_region(model, feeds)) is None or not feeds["x0"].size:
            continue
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CUDAExecutionProvider"])
            session.disable_fallback()
            (wanted,) = session.run(None, feeds)
        except ERRORS:
            continue
        (got,) = run_kernels("cuda", region[0], region[1:])
        assert got.shape == wanted.shape, str(draw)
        tolerance = 3e-2 if wanted.dtype == np.float16 else 2e-5  # Stock interpolates in float16.
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=str(draw))
        compared += 1
    assert compared >= 4
