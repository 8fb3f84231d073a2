"""Tile and Split, on shapes that reach each of their schedules."""

import numpy as np
import pytest

from ort_ops.codegen import kernel
from ort_ops.cuda import store
from ort_ops.errors import DeviceError
from ort_ops.ops import Split, Tile
from ort_ops.schedule import tuning
from tests.support.kernels import assert_matches_twin, on_kernels, random_bits, sources


@on_kernels
@pytest.mark.parametrize(
    ("dtype", "shape", "repeats", "schedule"),
    [
        ("float16", (3, 2, 1, 40, 16), (1, 1, 4, 1, 1), "vectors"),
        ("float32", (700, 1), (1, 16), "vectors"),
        ("int8", (37, 8), (3, 5), "vectors"),
        ("int64", (333, 3), (2, 3), "vectors"),
        ("float32", (), (1001,), "vectors"),
        ("float32", (3001, 3), (1, 2), "vectors"),
        ("float32", (5, 301, 3), (2, 3, 2), "Gathered<u32"),
        ("int8", (9, 501, 12), (2, 1, 3), "Gathered<u32"),
        ("uint8", (5, 701, 7), (3, 2, 2), "Gathered<u8"),
        ("float16", (10007,), (7,), "Gathered<u16"),
        ("int8", (70, 99, 1), (1, 1, 3), "Shuffled"),
        ("uint8", (2, 701, 7), (3, 2, 5), "Shuffled"),
        ("float16", (2001, 7), (1, 2), "Shuffled"),
        ("float16", (301, 1), (1, 19), "Shuffled"),
        ("int8", (90, 15), (1, 1201), "Shuffled"),
        ("bool", (3,), (1000,), "Shuffled"),
    ],
)
def test_tile(machine, dtype, shape, repeats, schedule):
    x, op = random_bits(shape, dtype), Tile(repeats)
    assert [schedule in source.partition("__global__")[2] for source in sources(op, x).values()] == [True]
    assert_matches_twin(machine, op, x)


@on_kernels
@pytest.mark.parametrize(
    ("dtype", "shape", "repeats"),
    [
        ("int8", (1601, 21), (2, 3)),
        ("int8", (3, 701, 17), (2, 2, 2)),
        ("float16", (1823, 9), (1, 4)),
        ("uint8", (5, 8191), (1, 2)),
        ("uint8", (33001,), (3,)),
    ],
)
@pytest.mark.parametrize("narrow_limit", [kernel._NARROW_LIMIT, 0], ids=["u32", "u64"])
def test_long_runs_at_odd_offsets_are_spliced(machine, dtype, shape, repeats, narrow_limit, monkeypatch):
    monkeypatch.setattr(kernel, "_NARROW_LIMIT", narrow_limit)
    monkeypatch.setattr(tuning, "FAR_REPEAT_BYTES", 1024)
    store.shared.cache_clear()
    x, op = random_bits(shape, dtype), Tile(repeats)
    assert ["copy_spliced" in source.partition("__global__")[2] for source in sources(op, x).values()] == [True]
    assert_matches_twin(machine, op, x)


@on_kernels
@pytest.mark.parametrize("shape", [(9000, 4), (9001, 3)])
def test_interleaved_blocks_cover_the_output(machine, shape, monkeypatch):
    monkeypatch.setattr(tuning, "FAR_REPEAT_BYTES", 1024)
    x, op = random_bits(shape, "float32" if shape[1] == 4 else "int8"), Tile((3, 1 + shape[1] % 2))
    assert "block = ((const Interleaving&)" in next(iter(sources(op, x).values()))
    assert_matches_twin(machine, op, x)


@on_kernels
@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "sections", "template"),
    [
        ("float16", (2, 70, 768), 2, (512, 128, 128), "copy_bands<uint4"),
        ("float32", (3, 14, 301), 1, (6, 0, 8), "copy_bands<u32"),
        ("int8", (70, 1001), 1, (1, 499, 501), "splice_bands"),
        ("int8", (41, 5151), 1, tuple(range(1, 102)), "splice_bands"),
        ("float16", (30011,), 0, (7, 30003, 1), "splice_bands"),
        ("float32", (3000, 4), 1, (1, 1, 1, 1), "stage_bands<u32"),
        ("float32", (3, 211, 85), 2, (4, 1, 80), "stage_bands<u32"),
        ("uint8", (20001, 3), 1, (1, 2), "stage_bands<u8"),
        ("int64", (301, 7), 1, (3, 4), "stage_bands<u64"),
        ("float32", (1301, 8), 1, (4, 4), "stage_bands<uint4"),
        ("int8", (41, 1275), 1, tuple(range(1, 51)), "stage_bands<u8"),
        ("int8", (75, 1056), 1, (*range(1, 21), 1) * 5 + (1,), "deal_bands<u8, 16, true"),
        ("int8", (21, 4875), 1, tuple(range(1, 26)) * 15, "deal_bands<u8, 8, false"),
        ("float32", (700, 60), 1, (1, 0, 2) * 20, "deal_bands<u32, 4"),
        ("int16", (9, 1000), 1, (1,) * 1000, "deal_bands<u16"),
    ],
)
def test_split(machine, dtype, shape, axis, sections, template):
    x, op = random_bits(shape, dtype), Split(len(sections), axis, sections)
    assert any(template in source.partition("__global__")[2] for source in sources(op, x).values())
    assert_matches_twin(machine, op, x)


@on_kernels
@pytest.mark.parametrize("op", [Tile((2, 3)), Split(2, 1, (8, 24))], ids=["Tile", "Split"])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_misaligned_buffers(machine, op, dtype):
    assert_matches_twin(machine, op, random_bits((50, 32), dtype), skew=1)


@on_kernels
@pytest.mark.parametrize("op", [Tile((2, 1)), Split(2, 0)], ids=["Tile", "Split"])
def test_strided_inputs(machine, op):
    x = random_bits((40, 64), "int16")
    for view in (x.T, x[::-1, ::2], x[2:, 5:], np.broadcast_to(x[:1], (6, 64))):
        assert_matches_twin(machine, op, view)


@on_kernels
def test_random_shapes(machine):
    random = np.random.default_rng(5)
    for _ in range(12 if machine == "emulator" else 60):
        shape = tuple(random.choice([1, 2, 3, 8, 13, 48], random.integers(1, 4)).tolist())
        x = random_bits(shape, random.choice(["uint8", "float32"]))
        axis = int(random.integers(len(shape)))
        sections = random.multinomial(shape[axis], np.full(3, 1 / 3)).tolist()
        assert_matches_twin(machine, Split(3, axis, sections), x)
        assert_matches_twin(machine, Tile(random.integers(1, 4, len(shape)).tolist()), x)


@on_kernels
@pytest.mark.parametrize("op", [Tile((2, 5)), Tile((5, 4)), Split(2, 1, (3, 5)), Split(2, 0, (7, 494))], ids=str)
def test_wide_indices(machine, op, monkeypatch):
    monkeypatch.setattr(kernel, "_NARROW_LIMIT", 0)
    x = random_bits((501, 8), "int8")[:, : 7 if op == Tile((2, 5)) else 8].copy()
    assert "typedef u64 index_t" in next(iter(sources(op, x).values()))
    assert_matches_twin(machine, op, x)


@pytest.mark.parametrize(
    ("right", "wrong", "repeats", "error"),
    [
        ("vector(item) < vectors", "vector(item) <= vectors", (1, 7), DeviceError),
        ("first + item * THREADS", "first + item * (THREADS - 1)", (1, 9), AssertionError),
    ],
    ids=["out of bounds", "wrong element"],
)
def test_the_emulator_catches_a_planted_indexing_fault(right, wrong, repeats, error, monkeypatch):
    header = kernel._header
    assert right in header("vectors")
    monkeypatch.setattr(kernel, "_header", lambda name: header(name).replace(right, wrong))
    with pytest.raises(error):
        assert_matches_twin("emulator", Tile(repeats), random_bits((300, 4), "float32"))
