"""`cuda_op`: operators whose launches are recorded into plans."""

import contextlib
import pickle
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import ort_ops
from ort_ops.custom import cuda_source
from ort_ops.errors import CompileError, InvalidInput
from ort_ops.plan.description import Description, variable
from ort_ops.plan.general import general_plans
from ort_ops.runtime import nodes
from ort_ops.schedule.card import H100
from tests.support import emulated, models
from tests.support.cuda_ops import SOURCE, affine, less_sums, like_x, scaled, whole_numbers
from tests.support.kernels import on_kernels, run_kernels, run_plans, sources
from tests.support.user_ops import model_of

FLOAT = np.dtype(np.float32)


def defined(body, outputs=like_x, source=SOURCE):
    return ort_ops.cuda_op("test::Trial", source=source, outputs=outputs)(body)


@contextlib.contextmanager
def plain_session(machine, text):
    with emulated.providers_of(machine) as providers:
        library = models.Library("cpu")
        library.providers = providers
        yield library.session(model_of(text))


@on_kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_template_takes_its_types_from_the_tensors(machine, dtype):
    x, bias = whole_numbers(3, 50, dtype=dtype), whole_numbers(50, dtype=dtype)
    (y,) = run_kernels(machine, affine.stage({"gain": 1.37}, [0]), [x, bias])
    models.assert_same([y], [affine(x, bias, gain=1.37)])


@on_kernels
def test_a_plain_session_records_once_and_then_runs_without_python(machine):
    text = """g (float[n, m] x) => (float[n, m] y) {
        doubled = test.Affine (x)
        y, "" = test.LessSums <times = 2> (doubled) }"""
    compute = mock.patch.object(cuda_source._Node, "compute", autospec=True, side_effect=cuda_source._Node.compute)
    with plain_session(machine, text) as session, compute as calls:
        for shape in [(5, 70), (9, 3), (4, 200)]:
            x = whole_numbers(*shape)
            models.assert_same(session.run(None, {"x": x}), [2 * x - 4 * x.sum(1, keepdims=True)])
        assert calls.call_count == 2
        assert session.run(None, {"x": whole_numbers(0, 4)})[0].shape == (0, 4)


@on_kernels
def test_a_refused_input_names_the_node_and_the_session_runs_on(machine):
    text = "g (float[n, m] x, float[k] b) => (float[n, m] y) { [shift] y = test.Affine (x, b) }"
    x = whole_numbers(2, 3)
    with plain_session(machine, text) as session:
        with pytest.raises(Exception, match=r"'shift'.*ValueError: the bias has shape \(2,\), but x \(2, 3\)"):
            session.run(None, {"x": x, "b": x[0, :2]})
        models.assert_same(session.run(None, {"x": x, "b": x[0]}), [2 * x + x[0]])


@pytest.mark.parametrize(
    "gain_of",
    [lambda n: 1 / n, lambda n: n**-1, lambda n: 1 / int(f"{n}"), lambda n: {2: 0.5, 4: 0.25}.get(n), np.float32],
)
def test_a_size_that_is_used_as_a_number_gets_a_plan_for_each_value(gain_of):
    def body(gpu, x, bias, out):
        gpu.launch("affine", x, bias, out, x.size, 1, gain_of(x.shape[1]), blocks=1, threads=64)

    op = defined(body).stage({}, [0])
    for width in (2, 4):
        x = whole_numbers(3, width)
        models.assert_same(run_kernels("emulator", op, [x]), [x * np.float32(gain_of(width)) + 0])
    assert general_plans(op, [Description(FLOAT, (3, variable(0, 4)))], H100) == []


def test_a_size_that_the_model_fixes_is_a_number_in_a_general_plan():
    op = scaled.stage({}, [0])
    plans = general_plans(op, [Description(FLOAT, (variable(0, 8), 4))], H100)
    x = whole_numbers(21, 4)
    models.assert_same(run_plans("emulator", op, plans, [x])[1], [x / 4 + 0])


def test_the_value_of_an_attribute_is_an_argument_and_never_source():
    x = whole_numbers(4)
    assert sources(affine.stage({"gain": 3.0}, [0]), x) == sources(affine.stage({"gain": 0.5}, [0]), x)

    def body(gpu, x, bias, out, *, kernel: str):
        gpu.launch(kernel, x, bias, out, x.size, 1, 1.0, blocks=1, threads=64)

    op = defined(body)
    assert sources(op.stage({"kernel": "affine"}, [0]), x)
    for text in ["affine(); other", "printf", "affine<float>", "affine\n"]:
        with pytest.raises(InvalidInput, match="the source has no kernel"):
            sources(op.stage({"kernel": text}, [0]), x)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((), {"threads": 2000}, "threads is 2000"),
        ((), {"blocks": -1}, "Neither may be negative"),
        ((), {"blocks": (2, 2)}, "cannot be interpreted as an integer"),
        ((np.zeros(3),), {}, "Give a tensor, a number or None"),
        ((1 << 63,), {}, "too large for int64"),
    ],
)
def test_a_bad_launch_is_refused(arguments, keywords, message):
    op = defined(lambda gpu, x, bias, out: gpu.launch("affine", *arguments, **{"blocks": 1, "threads": 1, **keywords}))
    with pytest.raises(InvalidInput, match=message):
        sources(op.stage({}, [0]), whole_numbers(4))


def test_a_size_that_depends_on_the_data_is_refused():
    op = defined(lambda gpu, x, out: None, outputs=lambda x: [((None,), x.dtype)])
    with pytest.raises(InvalidInput, match="with every size known"):
        sources(op.stage({}, [0]), whole_numbers(4))


def test_the_compiler_checks_types_and_counts_the_lines_of_the_source():
    source = "\n__global__ void fill(float* out) {\n  *out = missing;\n}"
    op = defined(lambda gpu, x, bias, out: gpu.launch("fill", x, blocks=1, threads=1), source=source)
    with pytest.raises(CompileError, match=r'(?s)source\(3\).*"missing".*"const (f32|float) \*" is incompatible'):
        run_kernels("emulator", op.stage({}, [0]), [whole_numbers(4)])


def test_the_cpu_runs_the_cpu_function_or_says_that_there_is_none():
    x = whole_numbers(2, 3)
    model = model_of("g (float[n, m] x) => (float[n, m] y) { y = test.Affine <gain = 3.0> (x) }")
    models.assert_same(models.Library("cpu").run(model, {"x": x}), [3 * x + 0])
    with pytest.raises(Exception, match=r"test::LessSums.*CUDA source only.*cpu="):
        less_sums(x)


def test_it_can_be_pickled():
    assert pickle.loads(pickle.dumps(affine)) is affine


@pytest.mark.gpu
def test_check_op_runs_the_kernels_on_cupy_arrays():
    x = whole_numbers(7, 130)
    assert ort_ops.check_op(affine, [x, x[0]], {"gain": 0.5}) == ["cpu", "cuda"]
    ort_ops.check_op(less_sums, [x], expected=[x - x.sum(1, keepdims=True), x.sum(1)], devices=["cuda"])
    short = defined(lambda gpu, x, bias, out: gpu.launch("affine", x, bias, out, 5, 1, 1.0, blocks=1, threads=64))
    with pytest.raises(AssertionError, match="unwritten"):
        ort_ops.check_op(short, [x], devices=["cuda"])


@on_kernels
def test_in_our_session_it_is_a_stage_that_never_asks_python(machine):
    text = """g (float[n, 6] x, float[6] bias) => (float[n, 6] y) {
        a = Abs(x)
        b = test.Affine <gain = 3.0> (a, bias)
        c = Neg(b)
        y = test.Affine(c) }"""
    with emulated.providers_of(machine) as providers:
        session = ort_ops.InferenceSession(model_of(text).SerializeToString(), providers=providers, specialise=False)
        assert [[kind for _, kind in each.stages] for each in session.report.engines] == [["Fused", "UserKernels"] * 2]
        with mock.patch.object(nodes.Node, "compute", side_effect=AssertionError):
            for x in (whole_numbers(rows, 6) for rows in (1, 50, 3, 3, 3)):
                np.testing.assert_array_equal(session.run(None, {"x": x, "bias": x[0]})[0], -2 * (3 * abs(x) + x[0]))


@on_kernels
def test_warming_a_session_leaves_it_on_its_own_kernels(machine, caplog):
    model, x = model_of("g (float[n] x) => (float[n] y) { y = test.Affine(x) }"), whole_numbers(70)
    with emulated.providers_of(machine) as providers:
        session = ort_ops.InferenceSession(model.SerializeToString(), providers=providers)
        session.warm({"x": x})
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], 2 * x)
    assert not caplog.records
