"""The Convolution stage: its twin beside ONNX Runtime, and its kernels and calls of cuDNN beside the twin."""

import ctypes
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest

from ort_ops.cuda.compiler import cubin
from ort_ops.cuda.cupy_arrays import cupy
from ort_ops.errors import InvalidInput
from ort_ops.plan.description import Description, variable
from ort_ops.plan.general import general_plans
from ort_ops.plan.recording import record
from ort_ops.runtime.bridge.library import library
from ort_ops.runtime.execute import run_cupy, run_numpy
from ort_ops.schedule import convolutions as schedule
from ort_ops.schedule.card import H100
from tests.support import emulator, kernels, models
from tests.support.convolutions import convolution_of
from tests.support.kernels import on_kernels

HALF, SINGLE, BRAIN = np.float16, np.float32, ml_dtypes.bfloat16


def whole(shape, dtype, seed=0):
    """Small whole numbers, whose sums are exact in any order, and in TF32."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def case(image, weight, dtype=HALF, steps="bias", **attributes):
    """`steps` names those of the epilogue."""
    factors = whole(image, dtype), whole(weight, dtype, 1)
    shape = convolution_of(*factors, **attributes)[0].geometry(factors).shape

    def epilogue(r, sums):
        for step in steps.split():
            addend = {"bias": shape[-1:], "residual": shape}.get(step)
            sums = r.Add(whole(addend, dtype, 2), sums) if addend else getattr(r, step)(sums)
        return sums

    return convolution_of(*factors, epilogue, **attributes)


def assert_like_twin(machine, op, *inputs):
    (got,), (wanted,) = kernels.run_kernels(machine, op, inputs), run_numpy(op, inputs)
    np.testing.assert_array_equal(got.astype(SINGLE), wanted.astype(SINGLE), strict=True)


@pytest.mark.parametrize(
    ("image", "weight", "attributes"),
    [
        ((2, 4, 7, 6), (6, 2, 3, 2), {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}),
        ((1, 3, 8), (2, 3, 4), {"strides": [3], "auto_pad": "SAME_LOWER"}),
        ((1, 3, 8), (2, 3, 1), {"strides": [3], "auto_pad": "SAME_UPPER"}),
        ((2, 3, 4, 5, 4), (3, 1, 2, 3, 2), {"group": 3, "depthwise": True}),
        ((2, 4, 3, 4), (4, 3, 3, 2), {"group": 2, "strides": [2, 3], "pads": [1, 0, 1, -2], "transposed": True}),
        ((1, 2, 5), (2, 3, 3), {"dilations": [2], "transposed": True}),
    ],
)
def test_the_twin_is_onnx_runtimes_convolution(image, weight, attributes):
    x, w, given = whole(image, SINGLE), whole(weight, SINGLE), dict(attributes)
    op_type, axis = "Conv" + "Transpose" * given.pop("transposed", False), int(not given.pop("depthwise", False))
    if min(pads := given.get("pads", [0])) < 0:
        given |= {"pads": np.maximum(pads, 0), "output_padding": np.maximum(np.negative(pads[2:]), 0)}
    model = models.parse(f"g (float{list(image)} x, float{list(weight)} w) => (y) {{ y = {op_type}(x, w) }}")
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*each) for each in given.items())
    op, *inputs = convolution_of(np.moveaxis(x, 1, -1), np.moveaxis(w, axis, -1), **attributes)

    (y,) = models.plain_session(model).run(None, {"x": x, "w": w})

    np.testing.assert_array_equal(run_numpy(op, inputs)[0], np.moveaxis(y, 1, -1), strict=True)


@pytest.mark.parametrize(
    ("image", "weight", "message"),
    [
        ((1, 5, 4), (8, 3, 8), "has 4 channels"),
        ((1, 2, 8), (8, 3, 8), "too little"),
        ((1, 5, 8), (8, 3, 3, 8), "rank 3"),
    ],
)
def test_an_image_that_does_not_suit_is_refused(image, weight, message):
    op, *inputs = convolution_of(whole(image, HALF), whole(weight, HALF))

    with pytest.raises(InvalidInput, match=message):
        record(op, kernels.words_of(op, inputs), H100)


GENERATED = {
    "ragged": case((2, 7, 6, 24), (40, 3, 2, 24), HALF, "bias residual Relu", strides=(2, 1), pads=(1, 0, 2, 1)),
    "volume": case((1, 4, 5, 4, 8), (8, 2, 3, 2, 8), BRAIN, "Neg", strides=2, auto_pad="SAME_LOWER"),
    "one filter": case((2, 37, 12), (1, 3, 12), SINGLE, dilations=5, pads=(6, 1), tf32=True),
    "pointwise": case((3, 5, 7, 136), (24, 1, 1, 136), HALF, "residual"),
    "exact": case((2, 37, 12), (36, 3, 12), SINGLE),
    "empty": case((0, 37, 12), (36, 3, 12), SINGLE),
    "depthwise": case((3, 14, 9, 56), (1, 3, 5, 56), HALF, "bias Relu", pads=2, group=56, depthwise=True),
    "depthwise, strided": case((2, 5, 9, 6), (1, 3, 3, 6), SINGLE, strides=2, pads=1, group=6, depthwise=True),
    "depthwise, dilated": case((2, 40, 12), (1, 3, 12), SINGLE, dilations=9, pads=9, group=12, depthwise=True),
}
IN_CUDNN = {
    "groups": (case((2, 7, 6, 16), (8, 3, 2, 8), HALF, "bias residual Relu", group=2, pads=(1, 0, 2, 1)), 4),
    "a volume": (case((1, 4, 5, 4, 3), (5, 2, 3, 2, 3), BRAIN, "bias Neg", strides=2, auto_pad="SAME_UPPER"), 2),
    "no bias": (case((2, 9, 3), (5, 2, 3), SINGLE, "Relu", dilations=3), 1),
    "transposed": (case((2, 3, 4, 8), (8, 3, 2, 4), HALF, group=2, strides=2, pads=(1, 0, 0, -1), transposed=True), 1),
}


@on_kernels
@pytest.mark.parametrize("name", GENERATED)
def test_generated_kernels(machine, name):
    assert kernels.schedules(*GENERATED[name]) in (["implicit"], ["depthwise"])
    assert_like_twin(machine, *GENERATED[name])


TILES = [
    (schedule._GROUP_TILES[64]._replace(rows=256, stages=4, resident=2, taps=3), HALF),
    (schedule._GROUP_TILES[64]._replace(stages=4, resident=2, taps=3), SINGLE),
    (schedule._ALONE._replace(stages=7, splits=2, taps=3), HALF),
    (schedule._MEDIUM_IN_GROUPS._replace(splits=4), BRAIN),
    (schedule._WARP_TILES[128], HALF),
]


@on_kernels
@pytest.mark.parametrize(("tile", "dtype"), TILES, ids=str)
def test_each_tile(machine, tile, dtype):
    """More steps than stages, and a partial tile each way."""
    op, *inputs = case(
        (1, 12, tile.rows // 10, 40), (tile.columns + 8, 3, 3, 40), dtype, pads=1, tf32=True, backwards=True
    )

    with mock.patch.object(schedule, "choose", lambda *_: [(tile, 1)]):
        kernels.assert_same_bits(
            kernels.run_plans(machine, op, [record(op, kernels.words_of(op, inputs), H100)], inputs)[1],
            run_numpy(op, inputs),
        )


@on_kernels
def test_float32_keeps_its_bits_without_tf32(machine):
    op, *inputs = convolution_of(np.full((1, 5, 4), 1 + 2**-20, SINGLE), np.ones((4, 1, 4), SINGLE))
    grouped, *others = convolution_of(np.full((1, 5, 8), 1 + 2**-20, SINGLE), np.ones((8, 1, 4), SINGLE), group=2)

    assert_like_twin(machine, op, *inputs)
    assert_like_twin(machine, grouped, *others)


@on_kernels
@pytest.mark.parametrize("made", [GENERATED["ragged"], GENERATED["depthwise"], IN_CUDNN["groups"][0]])
def test_a_nan_reaches_only_its_windows_and_passes_relu(machine, made):
    op, image, *others = made
    image = image.copy()
    image[0, 0, 0] = np.nan

    assert_like_twin(machine, op, image, *others)


@pytest.mark.parametrize("architecture", [75, 86, 120])
def test_other_cards_compile_their_kernels(architecture):
    op, *inputs = GENERATED["ragged"]

    plan = record(op, kernels.words_of(op, inputs), H100._replace(architecture=architecture))

    assert len(plan.kernels) == (architecture > 75)
    assert all(cubin(kernel.source, architecture) for kernel in plan.kernels)


@on_kernels
def test_general_plans_take_any_size_and_a_residual_that_spreads(machine):
    op, image, weight, bias, _ = case((2, 9, 8), (8, 3, 8), HALF, "bias residual", pads=1)
    n, length, other = (variable(number, 64) for number in range(3))
    shapes = [(n, length, 8), weight.shape, bias.shape, (n, other, 8)]
    plans = general_plans(op, [Description(image.dtype, shape) for shape in shapes], H100)

    for batch, size, spread, place in [(3, 50, 50, 0), (0, 4, 4, 0), (2, 1, 5, 1), (2, 5, 1, 1)]:
        inputs = [whole((batch, size, 8), HALF), weight, bias, whole((batch, spread, 8), HALF, 2)]
        number, outputs = kernels.run_plans(machine, op, plans, inputs)
        assert number == place
        np.testing.assert_array_equal(outputs, run_numpy(op, inputs), strict=True)


class Cudnn(ctypes.Structure):
    """What the stand-in has seen. Of its engines, 3 uses tensor cores, and 4 and 5 are the plain ones."""

    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in ("calls", "heuristics", "plans", "descriptors", "last_engine", "last_steps", "slow_engines")
    )


@pytest.fixture
def cudnn():
    seen = Cudnn.in_dll(emulator.gpu().library, "emulator_convolutions")
    yield seen
    seen.slow_engines = 0


@on_kernels
@pytest.mark.parametrize("name", IN_CUDNN)
def test_calls_of_cudnn(machine, name, request):
    made, steps = IN_CUDNN[name]

    assert_like_twin(machine, *made)

    assert machine == "cuda" or request.getfixturevalue("cudnn").last_steps == steps


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_cudnn_has_an_engine_for_whatever_it_is_left(seed):
    rng, (dtype, tf32) = np.random.default_rng(seed), [(HALF, 0), (BRAIN, 0), (SINGLE, 0), (SINGLE, 1)][seed % 4]
    axes, transposed = 1 + seed % 3, bool(rng.integers(2))
    group, (outer, inner) = rng.choice([1, 3] if transposed else [2, 8]), rng.choice([4, 5, 8, 48], 2)
    strides, dilations, taps = rng.integers(1, [[3], [3], [5]], (3, axes))
    pads = rng.integers(0, np.tile(taps, 2)) - np.repeat([0, transposed], axes) * np.tile(strides - 1, 2)
    image = (3, *rng.integers(9, [3000, 60, 16][axes - 1], axes), group * (outer if transposed else inner))
    attributes = {"strides": strides, "dilations": dilations, "pads": pads, "group": group, "transposed": transposed}
    factors = [
        np.sign(whole(shape, dtype)) * (whole(shape, dtype, 1) == 0) for shape in (image, (group * outer, *taps, inner))
    ]

    assert_like_twin("cuda", *convolution_of(*(each.astype(dtype) for each in factors), tf32=tf32, **attributes))


@pytest.mark.gpu
@pytest.mark.parametrize("weight", [(16, 3, 16), (1, 3, 16)])
def test_a_signal_past_32_bits(weight):
    attributes = {"group": 16, "depthwise": True} if weight[0] == 1 else {}
    op, piece, filters = convolution_of(whole((1, 1 << 10, 16), HALF), whole(weight, HALF), pads=1, **attributes)
    cp = cupy()
    image = cp.zeros((1, (1 << 27) + (1 << 10), 16), HALF)
    image[0, -piece.shape[1] :].set(piece[0])  # Only copies, since CuPy takes long to compile its kernels.

    (result,) = run_cupy(op, [image, cp.asarray(filters)])

    np.testing.assert_array_equal(result[0, -piece.shape[1] :].get(), run_numpy(op, [piece, filters])[0][0])
    assert not result[0, : 1 << 12].get().any()


def grouped(length, **attributes):
    return case((1, length, 8), (8, 5, 4), SINGLE, "", group=2, **attributes)


@pytest.mark.parametrize(("tf32", "engine"), [(True, 3), (False, 4)])
def test_no_engine_is_taken_that_compiles_loses_precision_or_lacks_room(cudnn, tf32, engine):
    assert_like_twin("emulator", *grouped(9, tf32=tf32))

    assert cudnn.last_engine == engine


def test_near_sizes_share_the_heuristics_answer_and_a_known_size_its_plan(cudnn):
    assert_like_twin("emulator", *grouped(100))
    heuristics, plans = cudnn.heuristics, cudnn.plans

    for length in (97, 120, 97):
        assert_like_twin("emulator", *grouped(length))
    descriptors = cudnn.descriptors
    assert_like_twin("emulator", *grouped(120))

    assert (cudnn.heuristics, cudnn.plans, cudnn.descriptors) == (heuristics, plans + 2, descriptors)


@pytest.mark.parametrize(("timed", "engine"), [(True, 5), (False, 4)])
def test_timing_finds_a_faster_engine_if_it_may(cudnn, timed, engine):
    made = grouped(33, timed=timed)
    cudnn.slow_engines = 1 << 4

    library().bridge_warm_libraries(True)
    assert_like_twin("emulator", *made)
    library().bridge_warm_libraries(False)
    assert_like_twin("emulator", *made)

    assert cudnn.last_engine == engine
