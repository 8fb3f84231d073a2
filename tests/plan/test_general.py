"""General plans. `python -m tools.soak general` takes many more random regions."""

import ctypes
import itertools
import pickle

import numpy as np
import onnx_ir as ir
import pytest

from ort_ops import dtypes, ops, shapes
from ort_ops.cuda import compiler, driver, store
from ort_ops.cuda.cupy_arrays import cupy
from ort_ops.cuda.preparation import Prepared
from ort_ops.ops.fused import HOST_SLOTS, Program, Step
from ort_ops.passes.descriptions import described_nodes
from ort_ops.plan import signature
from ort_ops.plan.description import Description, variable
from ort_ops.plan.general import general_plans
from ort_ops.runtime import nodes
from ort_ops.runtime.execute import run_cupy, run_numpy
from ort_ops.runtime.session_plans import SessionPlans
from ort_ops.schedule.card import H100
from ort_ops.storage import files
from tests.soak import general
from tests.soak.plans import Shapes
from tests.support import emulator, fusing, models
from tests.support.kernels import Region, on_kernels, random_bits, words_of
from tests.support.nodes import Call, feeds_of, model_of

INT8 = np.dtype(np.int8)
BATCH, LENGTH, OTHER = variable(0, 8), variable(1, 512), variable(2, 512)


def one_step(op_type, host_inputs, device_inputs=1, **attributes):
    """A region of one step, whose operands are its device inputs and then its host inputs."""
    count = host_inputs + device_inputs
    step = Step(op_type, (*range(host_inputs, count), *range(host_inputs)), attributes)
    return ops.Fused(Program(host_inputs, device_inputs, (), (step,), (count,)).encode())


def call(tensors, *lists):
    return [*(np.array(each, np.int64) for each in lists), *[None] * (HOST_SLOTS - len(lists)), *tensors]


def check_with_nothing_known(machine, op, calls):
    return general.check_calls(op, calls, general_plans(op, general.described(op, calls, False), H100), machine)


def bodies(plan):
    return "".join(kernel.source.partition("__global__")[2] for kernel in plan.kernels)


def test_the_plans_of_random_regions_fit_every_valid_call_and_no_other():
    assert sum(general.check_region(seed) for seed in range(44, 52)) > 150


@on_kernels
def test_the_plans_of_random_regions_give_the_twins_results(machine):
    assert sum(general.check_region(seed, machine) for seed in ([2, 3] if machine == "emulator" else range(20))) > 40


@on_kernels
def test_zero_and_minus_one_anywhere_in_a_reshape(machine):
    cases = [((4, 6), [2, 12]), ((4, 6), [0, -1]), ((4, 6), [-1, 0]), ((4, 6), [-1, 1]), ((0, 6), [0, -1])]
    cases += [((0, 6), [-1, 3]), ((3, 0), [0, 0]), ((1, 1), [1, -1])]
    calls = [call([random_bits(shape, "int16")], target) for shape, target in cases]
    assert check_with_nothing_known(machine, one_step("Reshape", 1), calls) == [0, 1, 1, 1, 1, 1, 1, 1]


@on_kernels
def test_slice_bounds_of_either_sign_and_any_size(machine):
    r = Step("Slice", (3, 0, 1, 4, 2))
    op = ops.Fused(Program(3, 1, (np.array([1]),), (r,), (5,)).encode())
    bounds = [1, 4, 0, -2, 9, -9, 2**31 - 1, 2**63 - 1, -(2**63)]
    cases = itertools.product([7, 1, 0], bounds, bounds[1:] + bounds[:1], [1, -2, 2**63 - 1, -(2**63)])
    calls = [call([random_bits((2, size), "int16")], [start], [end], [step]) for size, start, end, step in cases]
    assert set(check_with_nothing_known(machine, op, calls[::5])) == {0, 1}


@on_kernels
def test_an_empty_part_of_a_concat(machine):
    """With the other sizes alike, as a decoder's first step has them, the fast plan serves."""
    cases = [[(2, 3), (2, 5)], [(2, 0), (2, 5)], [(2, 3), (2, 0)], [(7, 0), (2, 5)], [(0, 3), (2, 5)], [(0, 3), (4, 0)]]
    calls = [call([random_bits(shape, "int64") for shape in case]) for case in cases]
    op = one_step("Concat", 0, 2, axis=1)
    plans = general_plans(op, general.described(op, calls, False), H100)
    assert [place == len(plans) - 1 for place in general.check_calls(op, calls, plans, machine)] == [0, 0, 0, 1, 1, 1]


@on_kernels
def test_a_masked_softmax_on_both_sides_of_every_assumption(machine):
    def built(scores, mask):
        r, random = Region(), np.random.default_rng(0)
        return r.build(r.Softmax(r.Add(random.random(scores, np.float32), random.random(mask, np.float32))))

    op = built((1, 1, 1), (1, 1, 1))[0]
    inputs = [Description(dtypes.FLOAT32, shape) for shape in [(BATCH, 3, LENGTH), (variable(3, 8), 1, OTHER)]]
    plans = general_plans(op, [*[None] * HOST_SLOTS, *inputs], H100)
    cases = [((2, 3, n), (2, 1, n), place) for n, place in [(4, 0), (4096, 0), (1, 1), (4095, 1), (4097, 2), (0, 2)]]
    cases += [((1, 3, 16385), (1, 1, 16385), 2), ((0, 3, 8), (0, 1, 8), 0), ((2, 3, 8), (1, 1, 8), 2)]
    cases += [((1, 3, 1), (2, 1, 5), 2), ((2, 3, 5), (2, 1, 1), 2)]
    calls = [built(scores, mask)[1:] for scores, mask, _ in cases]
    assert general.check_calls(op, calls, plans, machine) == [place for *_, place in cases]
    assert [len(plan.kernels) for plan in plans[:2]] == [1, 1]
    assert "load_one" not in bodies(plans[0])


@on_kernels
def test_the_sum_of_an_empty_row(machine):
    def built(shape):
        return (r := Region()).build(r.ReduceMean(np.ones(shape, np.float32), [1]))

    calls = [built(shape)[1:] for shape in [(3, 9), (3, 0), (0, 9), (1, 1), (2, 8193)]]
    assert check_with_nothing_known(machine, built((1, 1))[0], calls) == [1, 2, 1, 1, 2]


SIZES = [(5, 3), (1, 1), (0, 3), (4, 0), (37, 16), (1, 530)]


@on_kernels
@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        (ops.Cast(6), lambda m, n: [np.arange(m * n, dtype=np.float32).reshape(m, n)]),
        (ops.Tile(allow_zero=True), lambda m, n: [random_bits((m, n), "int8"), np.array([n % 4, m % 3])]),
        (
            ops.Split(3, 1),
            lambda m, n: [random_bits((m, n), "int16"), np.array([n // 3, -1 if n % 2 else n - n // 3, 0])],
        ),
        (ops.OneHot(axis=1), lambda m, n: [np.arange(m * n).reshape(m, n) % 3, np.array(3 + m % 2)]),
        (ops.WhereIndex(), lambda m, n: [np.arange(m * n).reshape(m, n) % 3 == 0]),
    ],
    ids=["Cast", "Tile", "Split", "OneHot", "WhereIndex"],
)
def test_a_lone_operator_runs_any_size_without_python(machine, monkeypatch, op, inputs):
    if machine == "emulator":
        monkeypatch.setattr("ort_ops.runtime.nodes.gpu_for", lambda node: emulator.gpu())
        monkeypatch.setattr(compiler, "function", emulator.function)
    gpu = emulator.gpu() if machine == "emulator" else driver.gpu(0)
    first = Call(op, inputs(5, 3), [each.dtype for each in run_numpy(op, inputs(5, 3))])
    edited = files.to_ir(model_of([first]), None)
    ((name, _, described),) = described_nodes(edited, shapes.infer(edited, None))
    plans = store.Plans(op, gpu, [store.load(plan, gpu) for plan in general_plans(op, described, gpu.card)])
    with SessionPlans(Prepared({name: plans}), specialises=False).offered():
        session = models.Library("cpu" if machine == "emulator" else "cuda").session(model_of([first]))
    monkeypatch.setattr(nodes.Node, "compute", lambda node, call: pytest.fail(f"no plan fitted {call.words}"))
    for sizes in SIZES:
        given = inputs(*sizes)
        models.assert_same(session.run(None, feeds_of([Call(op, given, [])])), run_numpy(op, given))


@on_kernels
def test_indices_beyond_32_bits(machine, monkeypatch):
    op, *_ = (r := Region()).build(r.Neg(r.Slice(np.zeros((1, 1), np.int8), [-2], [2**63 - 1], [1])))
    plans = general_plans(op, [*[None] * HOST_SLOTS, Description(INT8, (BATCH, LENGTH))], H100)
    rows, columns = 3, 2**31 + 5
    ends = [row * columns + column for row in range(rows) for column in (columns - 2, columns - 1)]
    if machine == "cuda":
        x = cupy().empty(rows * columns, np.int8)
        for number, place in enumerate(ends):
            x[place] = number
        ready = store.Plans(op, driver.gpu(0), [store.load(plan, driver.gpu(0)) for plan in plans])
        monkeypatch.setattr(store, "shared", lambda *_: ready)
        result = run_cupy(op, [*[None] * HOST_SLOTS, x.reshape(rows, columns)])[0].get()
        assert not ready.specialised
    else:
        address, run = emulator.gpu().library.emulator_allocate(rows * columns, 0), emulator.Run()
        for number, place in enumerate(ends):
            ctypes.memset(address + place, number, 1)
        words = [9, *[0] * HOST_SLOTS, *signature.device_words(INT8, (rows, columns), address)]
        assert [Shapes().fits(plan, words) for plan in plans] == [False] * (len(plans) - 1) + [True]
        plans[-1].replay(words, run, [emulator.function(None, kernel) for kernel in plans[-1].kernels])
        result = run.outputs[0].numpy().copy()
        emulator.gpu().library.emulator_free_all()
    assert result.tolist() == [[0, -1], [-2, -3], [-4, -5]]


def nodes_of(text):
    model = ir.from_proto(fusing.fused(models.parse(text))[0])
    return [(op, inputs) for _, op, inputs in described_nodes(model, shapes.infer(model, None))]


def test_proven_inner_sizes_keep_wide_loads_and_rows_in_registers():
    ((op, inputs),) = nodes_of("""g (float16[b,s,768] x, float16[b,s,768] skip, float16[768] scale) => (y) {
        sum = Add(x, skip)  y = LayerNormalization(sum, scale)
    }""")
    for plan in general_plans(op, pickle.loads(pickle.dumps(inputs)), H100):
        assert [kernel.name.partition("_")[0] for kernel in plan.kernels] == ["rows"]
        assert bodies(plan).count("load<8, 16>") == bodies(plan).count("load") == 3


def test_like_nodes_get_equal_descriptions():
    first, second = nodes_of("""g (float[a,b] x, float[c,d] y, float[b,c] w) => (z) {
        p = Abs(x)  q = Neg(p)  product = MatMul(q, w)  r = MatMul(product, y)  s = Abs(r)  z = Neg(s)
    }""")
    assert first == second


def test_typical_sizes_need_not_be_valid_together():
    """A mask's length and the past's are both guessed as 512, though the mask is one longer."""
    r, x = Region(), np.zeros((1, 1), np.float32)
    op, *_ = r.build(r.Add(r.Concat(x, x.copy(), axis=1), x.copy()))
    inputs = [Description(dtypes.FLOAT32, (1, size)) for size in (LENGTH, 1, OTHER)]
    plans = general_plans(op, [*[None] * HOST_SLOTS, *inputs], H100)
    calls = [call([np.zeros((1, size), np.float32) for size in (past, 1, past + 1)]) for past in (0, 6, 512)]
    assert general.check_calls(op, calls, plans, None) == [0, 0, 0]


def test_a_reshape_keeps_its_open_sizes_in_the_usual_plan():
    """All three lengths are typically 512. Nothing proves that the last two are equal, and the first is neither."""
    target = Description(dtypes.INT64, (3,), (BATCH, LENGTH, OTHER))
    inputs = [target, *[None] * (HOST_SLOTS - 1), Description(dtypes.FLOAT32, (BATCH * LENGTH, variable(3, 512)))]
    op = one_step("Reshape", 1)
    calls = [call([np.zeros((6, 5), np.float32)], [2, 3, 5])]
    assert general.check_calls(op, calls, general_plans(op, inputs, H100), None) == [0]


@on_kernels
def test_long_rows_of_free_length_are_cut_into_pieces_of_vectors(machine):
    def built(shape):
        return (r := Region()).build(r.ReduceSum(np.ones(shape, np.float32), [1]))

    op = built((1, 1))[0]
    plans = general_plans(op, [*[None] * HOST_SLOTS, Description(dtypes.FLOAT32, (BATCH, variable(1, 10**5)))], H100)
    assert "load<4, 16>" in plans[0].kernels[0].source.partition("__global__")[2]
    calls = [built((2, length))[1:] for length in (0, 4, 8192, 8196, 20000)]
    assert general.check_calls(op, calls, plans[:1], machine) == [0] * 5


@pytest.mark.parametrize("shape", [(4, 9), (3, 8), (4, 8, 1)])
def test_no_plan_fits_a_call_that_is_not_as_described(shape):
    plans = general_plans(ops.Cast(1), [Description(INT8, (2 * BATCH, 8))], H100)
    assert Shapes().fits(plans[0], words_of(ops.Cast(1), [np.zeros((4, 8), np.int8)]))
    assert not any(Shapes().fits(plan, words_of(ops.Cast(1), [np.zeros(shape, np.int8)])) for plan in plans)


def test_a_node_that_refuses_every_call_has_no_plan():
    assert general_plans(ops.Split(2, 1, (3, 4)), [Description(INT8, (BATCH, 8))], H100) == []


def test_ten_times_the_free_sections_make_a_plan_about_ten_times_as_long():
    def instructions(count):
        sections = Description(dtypes.INT64, (count,), tuple(variable(n + 2, 1, True) for n in range(count)))
        plans = general_plans(ops.Split(count, 1), [Description(INT8, (BATCH, LENGTH)), sections], H100)
        return len(plans[-1].instructions)

    assert instructions(200) < 12 * instructions(20)
