"""Seeded random regions, each of which takes inputs of many shapes.

One generator decides a region's steps, and sees nothing but ranks and dtypes. A second one decides every size, which
reaches the region through its inputs. So one seed gives one program, whatever the sizes.
"""

import math

import numpy as np

from ort_ops import dtypes
from ort_ops.ops import Fused, table
from ort_ops.ops.base import HostValue
from ort_ops.ops.fused import HOST_SLOTS, Program, Step
from ort_ops.ops.twin import NumpyAlgebra

# Small sizes are often equal or multiples by chance, which is what a plan must not rely on.
_SIZES = [(1, 2, 2, 4), (2, 3, 4, 6), (4, 8, 8, 16), (3, 5, 7, 9), (0, 1, 2, 3, 8), (8, 16, 24, 40), (2, 5, 12, 33)]
_MAX_ELEMENTS = 60_000


class TooLarge(Exception):
    """These sizes would take too long."""


def random_call(seed, variant):
    """The operator of `seed`, and inputs for it that depend on `variant`."""
    return _Builder(np.random.default_rng(seed), np.random.default_rng([seed, variant])).build()


def pick(random, choices):
    return choices[random.integers(len(choices))]


class _Builder:
    """A value is its array. Each step is run as it is added, to learn its shape."""

    def __init__(self, form, sizes):
        self.form, self.sizes, self.extents = form, sizes, pick(sizes, _SIZES)
        self.hosts, self.devices, self.constants, self.steps, self.results = [], [], [], [], []

    def build(self):
        dtype = pick(self.form, ["float32", "float32", "float16", "int8", "int64"])
        values = [self.data(dtype, [self.extent() for _ in range(self.form.integers(1, 5))])]
        rules = [rule for name, rule in vars(_Builder).items() if name.startswith("add_")]
        for _ in range(self.form.integers(1, 6)):
            if len(self.hosts) <= HOST_SLOTS - 3:
                x = values[-1] if self.form.random() < 0.8 else pick(self.form, values)
                values += pick(self.form, rules)(self, x)
        outputs = [x for x in values[1:-1] if self.form.random() < 0.25] + values[-1:]
        if self.form.random() < 0.1:
            outputs = self.step("WhereIndex", values[-1], transposed=int(self.form.integers(2)))

        numbers = {id(x): n for n, x in enumerate(self.hosts + self.devices + self.constants + self.results)}
        numbered = tuple(
            Step(step.op_type, tuple(numbers[key] for key in step.inputs), step.attributes, step.output_count)
            for step in self.steps
        )
        counts = len(self.hosts), len(self.devices)
        program = Program(*counts, tuple(self.constants), numbered, tuple(numbers[id(x)] for x in outputs))
        return Fused(program.encode()), [*self.hosts, *[None] * (HOST_SLOTS - len(self.hosts)), *self.devices]

    def step(self, op_type, *inputs, outputs=1, **attributes):
        self.steps.append(step := Step(op_type, tuple(map(id, inputs)), attributes, outputs))
        on_host = table.meaning(op_type).host_inputs
        operands = [HostValue.of(x) if slot in on_host else x for slot, x in enumerate(inputs)]
        with np.errstate(all="ignore"):
            results = [np.array(x) for x in table.meaning(op_type).bind(step)(NumpyAlgebra(), operands)]
        if any(x.size > _MAX_ELEMENTS for x in results):
            raise TooLarge
        self.results += results
        return results

    def extent(self):
        return pick(self.sizes, self.extents)

    def axis(self, x):
        return int(self.form.integers(x.ndim))

    def data(self, dtype, shape, low=-50, high=50):
        """Whole numbers, so that every order of adding them gives the same bits."""
        if math.prod(shape) > _MAX_ELEMENTS:
            raise TooLarge
        self.devices.append(np.array(self.sizes.integers(low, high, shape), dtype))
        return self.devices[-1]

    def host(self, numbers):
        self.hosts.append(np.array(numbers, np.int64))
        return self.hosts[-1]

    def constant(self, numbers):
        self.constants.append(np.array(numbers, np.int64))
        return self.constants[-1]

    def amount(self, choices):
        """One of the choices, which for some regions changes with the sizes."""
        fixed, varies = pick(self.form, choices), self.form.random() < 0.5
        return pick(self.sizes, choices) if varies else fixed

    def add_transpose(self, x):
        return self.step("Transpose", x, perm=tuple(self.form.permutation(x.ndim).tolist()))

    def add_reshape(self, x):
        shape, rest = [], x.size
        for _ in range(self.form.integers(4)):
            shape.append(pick(self.sizes, [n for n in range(2, 50) if rest % n == 0][:4] or [1]))
            rest //= shape[-1]
        return self.step("Reshape", x, self.host(self.sizes.permutation([*shape, rest])), allowzero=1)

    def add_reshaped_transpose(self, x):
        return self.add_transpose(*self.add_reshape(x))

    def add_slice(self, x):
        axis, step = self.axis(x), self.amount([1, 1, 1, 2, 3, -1, -2])
        bounds = [self.amount([0, 1, 2, 4]), self.amount([x.shape[axis], x.shape[axis] // 2 + 1, -1, 2**63 - 1])]
        start, end = bounds if step > 0 else bounds[::-1]
        return self.step("Slice", x, self.host([start]), self.host([end]), self.constant([axis]), self.host([step]))

    def add_tile(self, x):
        return self.step("Tile", x, self.host([self.amount([1, 1, 2, 3, 4]) for _ in x.shape]))

    def add_split(self, x):
        axis, count = self.axis(x), int(self.form.integers(2, 4))
        cuts = np.sort(self.sizes.integers(0, x.shape[axis] + 1, count - 1))
        cuts = pick(self.sizes, [cuts, np.arange(1, count) * x.shape[axis] // count])
        return self.step("Split", x, self.host(np.diff([0, *cuts, x.shape[axis]])), outputs=count, axis=axis)

    def add_concat(self, x):
        axis = self.axis(x)
        other = self.data(x.dtype, (*x.shape[:axis], self.extent(), *x.shape[axis + 1 :]))
        return self.step("Concat", *pick(self.form, [(x, other), (other, x), (x, other, x)]), axis=axis)

    def add_pad(self, x):
        mode = pick(self.form, ["constant", "constant", "edge", "reflect", "wrap"])
        pads = [min(self.amount([0, 0, 1, 4]), max(size - 1, 0)) for size in x.shape * 2]
        return self.step("Pad", x, self.host(pads), mode=mode)

    def add_broadcast(self, x):
        shape = [self.amount([size, size, 1]) for size in x.shape[self.axis(x) :]]
        return self.step("Sub", x, self.data(x.dtype, shape))

    def add_expand(self, x):
        if x.ndim > 4:
            return []
        axis = int(self.form.integers(x.ndim + 1))
        (unit,) = self.step("Unsqueeze", x, self.constant([axis]))
        return self.step("Expand", unit, self.host([*x.shape[:axis], self.extent(), *x.shape[axis:]]))

    def add_gather(self, x):
        axis, whole = self.axis(x), self.form.random() < 0.5
        size = x.shape[axis]
        picks = self.extent() if size else 0
        shape = (picks,) if whole else (*x.shape[:axis], picks, *x.shape[axis + 1 :])
        indices = self.data("int64", shape, -size, max(size, 1))
        return self.step("Gather" if whole else "GatherElements", x, indices, axis=axis)

    def add_trilu(self, x):
        return self.step("Trilu", x, self.host(self.amount([-1, 0, 2]))) if x.ndim > 1 else []

    def add_reduction(self, x):
        if x.dtype == np.int16:
            return []
        (folded,) = self.step(pick(self.form, ["ReduceMax", "ReduceMin"]), x, self.constant([-1]))
        return [folded, *self.step("Sub", x, folded)][: self.form.integers(1, 3)]

    def add_reduction_across(self, x):
        if x.ndim < 2:
            return []
        (turned,) = self.step("Transpose", x, perm=(*range(1, x.ndim), 0))
        return self.add_reduction(turned)

    def add_position(self, x):
        if x.dtype == np.int16:
            return []
        name, last = pick(self.form, ["ArgMax", "ArgMin"]), int(self.form.integers(2))
        return self.step(name, x, axis=self.axis(x), select_last_index=last)

    def add_running_sum(self, x):
        (whole,) = self.step("Cast", x, to=dtypes.ONNX_CODE[dtypes.INT32])
        flags = {name: int(self.form.integers(2)) for name in ("exclusive", "reverse")}
        return self.step("CumSum", whole, self.constant([self.axis(x)]), **flags)

    def add_one_hot(self, x):
        if x.ndim > 3:
            return []
        attributes = {"axis": pick(self.form, [-1, self.axis(x)]), "allow_out_of_range": 1, "cast_indices": 1}
        return self.step("OneHot", x, self.host(self.extent()), **attributes)

    def add_cast(self, x):
        return self.step("Cast", x, to=dtypes.ONNX_CODE[np.dtype(pick(self.form, ["float32", "int16", "float64"]))])
