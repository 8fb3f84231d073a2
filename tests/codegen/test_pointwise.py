"""Regions of movement, through vectors in order and the tiled transpose."""

import numpy as np
import pytest

from ort_ops.schedule import tuning
from tests.support.kernels import (
    Region,
    assert_matches_twin,
    assert_same_bits,
    on_kernels,
    random_bits,
    run_kernels,
    schedules,
    sources,
)


def body(built):
    (source,) = sources(*built).values()
    return source[source.index("__global__") :]


@on_kernels
@pytest.mark.parametrize(
    ("dtype", "shape", "perm", "schedule"),
    [
        ("float32", (2, 50, 3, 16), (0, 2, 1, 3), "vectors"),
        ("float32", (2, 52, 3, 16), (0, 2, 3, 1), "tiles"),
        ("float16", (72, 136), (1, 0), "tiles"),
        ("int8", (2, 37, 41), (0, 2, 1), "tiles"),
        ("float32", (2, 20, 20, 3), (0, 3, 1, 2), "tiles"),
        ("int64", (3, 4, 5, 6), (3, 2, 1, 0), "tiles"),
    ],
)
def test_transpose(machine, dtype, shape, perm, schedule):
    region = Region()
    built = region.build(region.Transpose(random_bits(shape, dtype), perm=perm))
    assert schedules(*built) == [schedule]
    assert_matches_twin(machine, *built)


@on_kernels
def test_rotary_embedding_uses_wide_loads_only(machine):
    random = np.random.default_rng(0)
    qkv, table = random.random((2, 9, 192)).astype(np.float16), random.random((9, 32)).astype(np.float16)
    r = Region()
    outputs = []
    for part in r.Split(qkv, outputs=3, axis=2)[:2]:
        heads = r.Transpose(r.Reshape(part, [0, 0, -1, 32]), perm=(0, 2, 1, 3))
        low, high = r.Split(heads, outputs=2, axis=3)
        outputs.append(r.Add(heads, r.Mul(r.Concat(r.Neg(high), low, axis=-1), table)))
    built = r.build(*outputs)
    assert "load_one" not in body(built)
    assert body(built).count("load<8, 16>") == body(built).count("load<") == 7
    assert_matches_twin(machine, *built)


@on_kernels
def test_narrower_vectors_where_the_widest_do_not_fit(machine, monkeypatch):
    monkeypatch.setattr(tuning, "WORTH_NARROWER_VECTORS", 0)
    r = Region()
    built = r.build(r.Transpose(random_bits((5, 7, 12), "float16"), perm=(1, 0, 2)))
    assert "load<4, 8>" in body(built)
    assert_matches_twin(machine, *built)


def test_a_transpose_and_its_inverse_leave_no_arithmetic():
    r = Region()
    there = r.Reshape(r.Transpose(random_bits((3, 5, 8), "float32"), perm=(2, 0, 1)), [8, 15])
    assert "Divisor" not in body(r.build(r.Transpose(there, perm=(1, 0))))


@on_kernels
def test_outputs_of_different_sizes_share_a_launch(machine):
    r, x = Region(), random_bits((33, 10), "int16")
    built = r.build(r.Pad(x, [1, 2, 0, -3], np.int16(9)), r.Slice(x, [-1], [0], [0], [-3]), r.Trilu(x, [2]))
    assert len(schedules(*built)) == 1
    assert_matches_twin(machine, *built)


@on_kernels
def test_gathers(machine):
    random = np.random.default_rng(0)
    r, table = Region(), random_bits((11, 6, 8), "float32")
    rows = r.Gather(table, random.integers(-11, 11, (3, 2)))
    picked = r.GatherElements(table, random.integers(-8, 8, (11, 5, 12), np.int32), axis=2)
    points = r.GatherND(table, random.integers(-6, 6, (7, 2)))
    assert_matches_twin(machine, *r.build(rows, r.Transpose(picked, perm=(0, 2, 1)), points))


@on_kernels
def test_an_index_out_of_range_gives_zero_and_reads_nothing(machine):
    r, table = Region(), np.arange(1, 13, dtype=np.float32).reshape(3, 4)
    op, *inputs = r.build(r.Gather(r.Neg(table), np.array([3, -4, 2**40, -1])))
    assert_same_bits(run_kernels(machine, op, inputs), [np.vstack([np.zeros((3, 4), np.float32), -table[2:]])])


@on_kernels
def test_a_chain_deeper_than_the_python_stack(machine):
    r, x = Region(), random_bits((6, 4), "int32")
    for _ in range(250):
        x = r.Transpose(r.BitwiseNot(x))
    assert_matches_twin(machine, *r.build(x))
