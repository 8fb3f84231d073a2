"""Runs operators through their kernels, on the emulator or a GPU, and compares them with the NumPy twin."""

from unittest import mock

import numpy as np
import pytest

from ort_ops import dtypes
from ort_ops.cuda import driver, store
from ort_ops.cuda.cupy_arrays import cupy
from ort_ops.cuda.launch import StreamRun
from ort_ops.ops import Fused
from ort_ops.ops.fused import HOST_SLOTS, Program, Step
from ort_ops.plan import signature
from ort_ops.plan.recording import record
from ort_ops.plan.signature import TensorSpec
from ort_ops.runtime.execute import run_cupy, run_numpy
from ort_ops.schedule.card import H100
from tests.support import emulator

on_kernels = pytest.mark.parametrize("machine", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])


def to_cupy(array, skew=0):
    """A copy with the same strides, `skew` elements off alignment."""
    cp = cupy()
    low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    memory = cp.cuda.alloc(high - low + skew * array.itemsize) + skew * array.itemsize
    if array.size:
        memory.copy_from_host(low, high - low)
    return cp.ndarray(array.shape, array.dtype, memory + (array.ctypes.data - low), array.strides)


def to_numpy(array):
    return array.view(dtypes.bits_of(array.dtype)).get().view(array.dtype)


def run_kernels(machine, op, inputs, skew=0):
    if machine == "emulator":
        return emulator.run(op, inputs, skew)
    on_device = [x if x is None or n in op.host_inputs else to_cupy(x, skew) for n, x in enumerate(inputs)]
    return [to_numpy(output) for output in run_cupy(op, on_device)]


def assert_same_bits(actual, expected):
    assert [(each.dtype, each.shape) for each in actual] == [(each.dtype, each.shape) for each in expected]
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got.view(dtypes.bits_of(got.dtype)), wanted.view(dtypes.bits_of(got.dtype)))


def assert_matches_twin(machine, op, *inputs, skew=0):
    assert_same_bits(run_kernels(machine, op, inputs, skew), run_numpy(op, inputs))


def random_bits(shape, dtype, seed=0):
    """Every bit pattern is as likely as any other, so NaNs and subnormals are common."""
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), np.uint8)
    return raw.view(dtype).reshape(shape)


def sources(op, *inputs):
    """The CUDA source of each kernel that `op` runs on such arrays, or on tensors of such specs, by name."""
    return dict(record(op, words_of(op, inputs), H100).kernels)


def schedules(op, *inputs):
    """The schedule of each kernel, which is its name without the hash."""
    return [name.rpartition("_")[0] for name in sources(op, *inputs)]


class Region:
    """Builds a Fused operator: `r.Add(x, y)` adds a step. Arrays become device inputs, and lists int64 constants."""

    def __init__(self):
        self._arrays, self._constants, self._steps = [], [], []

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            self._steps.append((op_type, [self._operand(each) for each in inputs], attributes, outputs))
            results = [("step", len(self._steps) - 1, n) for n in range(outputs)]
            return results[0] if outputs == 1 else results

        return add

    def _operand(self, value):
        if isinstance(value, np.ndarray):
            if not any(value is each for each in self._arrays):
                self._arrays.append(value)
            return ("input", next(n for n, each in enumerate(self._arrays) if each is value), 0)
        if isinstance(value, list | np.generic):
            self._constants.append(np.asarray(value, np.int64 if isinstance(value, list) else None))
            return ("constant", len(self._constants) - 1, 0)
        return value

    def build(self, *outputs):
        """The operator, followed by its inputs."""
        values = [("input", n, 0) for n in range(len(self._arrays))]
        values += [("constant", n, 0) for n in range(len(self._constants))]
        values += [("step", n, k) for n, step in enumerate(self._steps) for k in range(step[3])]
        steps = tuple(
            Step(op_type, tuple(each and values.index(each) for each in inputs), attributes, count)
            for op_type, inputs, attributes, count in self._steps
        )
        program = Program(0, len(self._arrays), tuple(self._constants), steps, tuple(map(values.index, outputs)))
        return Fused(program.encode()), *[None] * HOST_SLOTS, *self._arrays


def run_plans(machine, op, plans, inputs):
    """The place of the first of `plans` that fits, and its outputs. Only a plan that is run gets compiled."""
    words = words_of(op, inputs)
    number = next((number for number, plan in enumerate(plans) if plan.replay(words, _Dry(), plan.kernels)), None)
    assert number is not None, f"no plan fits {words}"
    if machine == "emulator":
        loaded = store.Loaded(plans[number], tuple(emulator.function(None, each) for each in plans[number].kernels))
        gpu = emulator.gpu()
    else:
        loaded = store.load(plans[number], gpu := driver.gpu(0))
    with (
        mock.patch.object(store, "shared", lambda *_: store.Plans(op, gpu, [loaded])),
        mock.patch.object(StreamRun, "_record", side_effect=AssertionError("the plan did not fit")),
        mock.patch.object(emulator.Run, "_record", StreamRun._record),
    ):
        return number, run_kernels(machine, op, inputs)


def words_of(op, inputs):
    specs = [x if x is None or n in op.host_inputs else TensorSpec(x.dtype, x.shape) for n, x in enumerate(inputs)]
    return signature.words_of(specs)


class _Dry:
    def output(self, *_):
        return signature.ALIGNED_ADDRESS

    scratch = mailbox = launch = call = output

    def wait(self):
        return 0, 0
