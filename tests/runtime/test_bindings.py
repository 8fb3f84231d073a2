"""Buffers that a caller binds: one buffer as both input and output, and buffers that are not aligned."""

import numpy as np
import pytest

import ort_ops
from ort_ops import ops
from ort_ops.cuda.cupy_arrays import cupy
from tests.soak import workload
from tests.support import models, user_ops
from tests.support.kernels import Region
from tests.support.nodes import Call

pytestmark = pytest.mark.parametrize("device", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])


class Memory:
    """One buffer of float32, of which any part can be bound."""

    def __init__(self, device, content):
        self.device = "cuda" if device == "cuda" else "cpu"
        self.array = cupy().asarray(content) if device == "cuda" else content.copy()

    def at(self, start, shape):
        address = self.array.data.ptr if self.device == "cuda" else self.array.ctypes.data
        return self.device, 0, np.float32, shape, address + 4 * start

    def content(self):
        return self.array.get() if self.device == "cuda" else self.array


def run_bound(session, inputs, outputs, times):
    binding = session.io_binding()
    for value, place in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_input(value.name, *place)
    for value, place in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(value.name, *place)
    for _ in range(times):
        session.run_with_iobinding(binding)


def session_of(device, op, inputs, outputs):
    model = workload.model_bytes([Call(op, inputs, [np.float32] * outputs)], "native")
    return workload.open_session(model, workload.options_for(device), device)


@pytest.mark.parametrize(("source", "target"), [(0, 0), (0, 64), (64, 0), (1, 1), (3, 9001), (9002, 1)])
def test_an_output_may_overlap_its_input_at_any_alignment(device, source, target):
    region, expected = Region(), np.arange(20000, dtype=np.float32)
    op, *inputs = region.build(region.Transpose(np.zeros((90, 90), np.float32)))
    memory = Memory(device, expected)
    with workload.machine(device):
        session = session_of(device, op, inputs, 1)
        run_bound(session, [memory.at(source, (90, 90))], [memory.at(target, (90, 90))], times=3)
    for _ in range(3):
        expected[target : target + 8100] = expected[source : source + 8100].reshape(90, 90).T.ravel()
    models.assert_same([memory.content()], [expected])


def test_one_output_does_not_spoil_what_another_reads(device):
    memory = Memory(device, np.arange(8192, dtype=np.float32))
    with workload.machine(device):
        session = session_of(device, ops.Split(2), [np.zeros(8192, np.float32)], 2)
        run_bound(session, [memory.at(0, (8192,))], [memory.at(4096, (4096,)), memory.at(0, (4096,))], times=3)
    models.assert_same([memory.content()], [np.roll(np.arange(8192, dtype=np.float32), 4096)])


def test_a_users_operator_may_be_bound_in_place(device):
    @ort_ops.custom_op("test::Swapped", outputs=lambda x: [(x.shape, x.dtype)])
    def swapped(x, out):
        out[:2] = x[2:]
        out[2:] = x[:2]

    memory = Memory(device, np.arange(4, dtype=np.float32))
    session = user_ops.session_of("g (float[4] x) => (float[4] y) { y = test.Swapped(x) }", memory.device)
    run_bound(session, [memory.at(0, (4,))], [memory.at(0, (4,))], times=1)
    assert memory.content().tolist() == [2, 3, 0, 1]
