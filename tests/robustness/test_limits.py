"""Sizes at the limits work. Those past them get a clear error, after which the session runs on."""

import numpy as np
import pytest

import ort_ops
from ort_ops import ops
from ort_ops.cuda.cupy_arrays import cupy
from ort_ops.errors import InvalidInput
from ort_ops.ops.fused import HOST_SLOTS, Program, Step
from ort_ops.runtime.execute import run_numpy
from tests.soak import workload
from tests.support import models
from tests.support.nodes import Call, feeds_of

X = np.arange(8, dtype=np.float32).reshape(2, 4)
EXPAND = ops.Fused(Program(1, 1, (), (Step("Expand", (1, 0)),), (2,)).encode())
# The first overflows int64, the second is past the limit, and the last is only more than any machine has.
HUGE = [2**62, 2**50, 2**42]
TOO_LARGE = r"node 'call/0': .*too large to allocate"


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request):
    with workload.machine(request.param):
        yield request.param


def session_of(call, machine, route="native"):
    return workload.open_session(workload.model_bytes([call], route), workload.options_for(machine), machine)


def growing(op_type, size):
    """A call whose output grows with `size`."""
    op, inputs = {
        "Tile": (ops.Tile(), [X, np.array([size, 1])]),
        "OneHot": (ops.OneHot(allow_out_of_range=True), [np.arange(8), np.array(size)]),
        "Fused": (EXPAND, [np.array([size, 2, 4]), *[None] * (HOST_SLOTS - 1), X]),
    }[op_type]
    return Call(op, inputs, [np.float32])


def assert_huge_sizes_are_refused(op_type, machine, route):
    call = growing(op_type, 3)
    session = session_of(call, machine, route)
    for size in HUGE:
        models.assert_same(session.run(None, feeds_of([call])), run_numpy(call.op, call.inputs))
        with pytest.raises(Exception, match=TOO_LARGE):
            session.run(None, feeds_of([growing(op_type, size)]))
    models.assert_same(session.run(None, feeds_of([call])), run_numpy(call.op, call.inputs))


@pytest.mark.parametrize("op_type", ["Tile", "OneHot", "Fused"])
def test_a_native_node_refuses_a_huge_output(op_type, machine):
    assert_huge_sizes_are_refused(op_type, machine, "native")


@pytest.mark.parametrize("op_type", ["Tile", "OneHot"])
def test_an_extensions_node_refuses_a_huge_output(op_type, device):
    assert_huge_sizes_are_refused(op_type, device, "extensions")


@pytest.mark.parametrize("size", HUGE)
def test_an_array_function_refuses_a_huge_output(size, device):
    x = cupy().asarray(np.arange(8)) if device == "cuda" else np.arange(8)
    calls = [
        lambda: ort_ops.tile(x, [size]),
        lambda: ort_ops.one_hot(x, size),
        lambda: ort_ops.where_index(x, size=size),
    ]
    for call in calls:
        with pytest.raises(InvalidInput, match="too large to allocate"):
            call()
    assert ort_ops.tile(x, [2]).tolist() == [*range(8)] * 2


@pytest.mark.gpu
def test_a_refused_size_does_not_make_the_arena_take_the_whole_gpu():
    session = session_of(growing("Tile", 3), "cuda")
    session.run(None, feeds_of([growing("Tile", 3)]))
    free, total = cupy().cuda.runtime.memGetInfo()
    with pytest.raises(Exception, match=TOO_LARGE):
        session.run(None, feeds_of([growing("Tile", 2 * total // X.nbytes)]))
    assert session.run(None, feeds_of([growing("Tile", 1 << 20)]))[0].nbytes == X.nbytes << 20
    assert free - cupy().cuda.runtime.memGetInfo()[0] < 1 << 30


def test_split_gives_a_thousand_outputs(machine):
    def call(first):
        sections = np.array([first, *[1, 2, 3] * 333])
        x = np.arange(2 * sections.sum(), dtype=np.int32).reshape(2, -1)
        return Call(ops.Split(1000, 1), [x, sections], [np.int32] * 1000), np.split(x, sections.cumsum()[:-1], 1)

    session = session_of(call(3)[0], machine)
    for each, expected in map(call, (3, 5)):
        models.assert_same(session.run(None, feeds_of([each])), expected)


def test_the_largest_rank_works_and_the_next_is_refused(machine):
    x = np.arange(8, dtype=np.int64).reshape((2, *[1] * 30, 4))
    call = Call(ops.Tile(), [x, np.array([2])], [np.int64])
    session = session_of(call, machine)
    models.assert_same(session.run(None, feeds_of([call])), [np.tile(x, 2)])
    for repeats, message in [(33, "rank 33 is above the limit of 32"), (5000, "above the limit of 4096 entries")]:
        with pytest.raises(Exception, match=message):
            session.run(None, {**feeds_of([call]), "in0_1": np.ones(repeats, np.int64)})
