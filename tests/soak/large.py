"""Each operator is right on tensors whose indices overflow 32 bits. The default size needs 32 GB of GPU memory."""

import numpy as np

from ort_ops import dtypes, ops
from ort_ops.cuda.cupy_arrays import cupy
from ort_ops.ops.fused import HOST_SLOTS, Program, Step
from ort_ops.runtime.execute import run_cupy, run_numpy

# The data repeats after a prime number of elements, so an index that wraps around finds another value.
_PERIOD = 1_000_003
_ROW = 1200
# Checks go a piece at a time, so that they do not rest on CuPy's own handling of large arrays.
_PIECE = 1 << 24


def check(size, device):
    xp, run = (cupy(), run_cupy) if device == "cuda" else (np, run_numpy)
    count = -(-size // _ROW) * _ROW
    period = np.random.default_rng(0).integers(0, 4, _PERIOD, np.uint8)
    x, repeated = xp.empty(count, np.uint8), xp.asarray(period)
    for start in range(0, count, _PERIOD):
        x[start : start + _PERIOD] = repeated[: count - start]
    differing = xp.zeros(_PIECE, bool)

    def note(flags):
        differing[: flags.size] |= flags.ravel()

    def expect(y, source, rule=lambda piece: piece):
        """`y` is `rule` of `source`, row by row."""
        assert len(y) == len(source)
        rows = _PIECE // y[0].size
        for start in range(0, len(y), rows):
            note(y[start : start + rows] != rule(source[start : start + rows]))

    def region(source, *steps, constants=()):
        program = Program(0, 1, constants, steps, (len(constants) + len(steps),))
        return run(ops.Fused(program.encode()), [*[None] * HOST_SLOTS, source])[0]

    def cast():
        expect(run(ops.Cast(_code(np.int8)), [x])[0].view(np.uint8), x)

    def tile():
        for width in (48, 3):
            rows = x.reshape(-1, width)
            expect(run(ops.Tile((1, 2)), [rows])[0].reshape(-1, 2, width), rows[:, None])
        for copy in run(ops.Tile((2,)), [x])[0].reshape(2, -1):
            expect(copy, x)

    def split():
        for width, cut in [(48, 5), (_ROW, 512), (_ROW, 513)]:
            rows = x.reshape(-1, width)
            head, tail = run(ops.Split(2, 1, (cut, -1)), [rows])
            expect(head, rows[:, :cut])
            expect(tail, rows[:, cut:])

    def one_hot():
        (y,) = run(ops.OneHot(2, _code(bool), allow_out_of_range=True, cast_indices=True), [x])
        classes = xp.asarray(np.arange(2, dtype=np.uint8))
        expect(y, x[:, None], lambda piece: piece == classes)
        del y
        (y,) = run(ops.OneHot(2, _code(bool), axis=0, allow_out_of_range=True, cast_indices=True), [x])
        for number, plane in enumerate(y):
            expect(plane, x, lambda piece, number=number: piece == number)

    def where_index():
        mask = xp.empty(count, bool)
        for start in range(0, count, _PIECE):
            mask[start : start + _PIECE] = x[start : start + _PIECE] == 0
        (y,) = run(ops.WhereIndex(), [mask.reshape(-1, 48)])
        hits = count // _PERIOD * np.sum(period == 0) + np.sum(period[: count % _PERIOD] == 0)
        assert y.shape == (hits, 2), f"WhereIndex has shape {y.shape}, and there are {hits} hits"
        # Hit k lies as many periods on as there are whole periods' hits before it.
        first = xp.asarray(np.argwhere(period == 0)[:, 0])
        for lap, start in enumerate(range(0, len(y), len(first))):
            piece = y[start : start + len(first)]
            positions = first[: len(piece)] + lap * _PERIOD
            note(piece[:, 0] != positions // 48)
            note(piece[:, 1] != positions % 48)

    def fused():
        rows = x.reshape(-1, 48)
        for column, y in enumerate(region(rows, Step("Add", (0, 0)), Step("Transpose", (1,)))):
            expect(y, rows[:, column], lambda piece: piece + piece)
        steps = Step("Cast", (0,), {"to": _code(np.float16)}), Step("ReduceSum", (2, 1))
        sums = region(x.reshape(-1, 2), *steps, Step("Cast", (3,), {"to": _code(np.uint8)}), constants=(np.array([1]),))
        expect(sums, x.reshape(-1, 2), lambda piece: piece[:, :1] + piece[:, 1:])

    for each in (cast, tile, split, one_hot, where_index, fused):
        each()
        assert not (differing if xp is np else differing.get()).any(), f"{each.__name__} is wrong on {count} elements"
        if xp is not np:
            xp.get_default_memory_pool().free_all_blocks()
    return f"Cast, Tile, Split, OneHot, WhereIndex and Fused are right on {count} elements on {device}"


def _code(dtype):
    return dtypes.ONNX_CODE[np.dtype(dtype)]
