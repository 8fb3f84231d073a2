import numpy as np
import pytest

from ort_ops.codegen import kernel
from ort_ops.cuda import store
from ort_ops.ops import WhereIndex
from ort_ops.schedule import tuning
from tests.support.kernels import Region, assert_matches_twin, on_kernels, schedules


def sparse(shape, dtype, density):
    return np.asarray(np.random.default_rng(1).random(shape) < density).astype(dtype)


@on_kernels
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"), [("bool", (190, 201)), ("float32", (3, 128, 128)), ("int64", (17000,)), ("float16", (5, 3))]
)
def test_any_density(machine, dtype, shape, transposed):
    for density in (0, 0.02, 1):
        assert_matches_twin(machine, WhereIndex(transposed), sparse(shape, dtype, density))


@on_kernels
@pytest.mark.parametrize("shape", [(), (0, 3), (64,), (65,)])
def test_small_and_empty(machine, shape):
    assert_matches_twin(machine, WhereIndex(), sparse(shape, "bool", 0.9))
    assert_matches_twin(machine, WhereIndex(size=3), sparse(shape, "bool", 0.9))


@on_kernels
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [0, 5000, 20000])
def test_fixed_size(machine, size, transposed):
    assert_matches_twin(machine, WhereIndex(transposed, size, -7), sparse((200, 170), "bool", 0.3))


@on_kernels
@pytest.mark.parametrize("enough_blocks", [1, 1000])
def test_spans_with_few_hits_beside_spans_with_many(machine, monkeypatch, enough_blocks):
    monkeypatch.setattr(tuning, "ENOUGH_BLOCKS", enough_blocks)
    monkeypatch.setattr(tuning, "HITS_A_BLOCK", 1 << 20)
    store.shared.cache_clear()
    mask = np.zeros((9, 16384), np.uint8)
    for span, hits in enumerate([2048, 2049, 0, 1, 16384, 17, 0, 9000, 2047]):
        mask[span, np.random.default_rng(span).permutation(16384)[:hits]] = 1 << span % 8
    assert_matches_twin(machine, WhereIndex(), mask.reshape(-1)[:-3].reshape(-1, 3))


@pytest.mark.gpu
def test_several_groups_of_spans():
    assert_matches_twin("cuda", WhereIndex(transposed=True), sparse((10007, 16001), "bool", 0.01))


@on_kernels
def test_wide_indices_and_a_misaligned_input(machine, monkeypatch):
    monkeypatch.setattr(kernel, "_NARROW_LIMIT", 0)
    assert_matches_twin(machine, WhereIndex(fill=64), sparse((130, 131), "int16", 0.1), skew=1)


@on_kernels
def test_a_fused_mask_is_never_written_out(machine):
    region, x = Region(), np.random.default_rng(2).random((150, 1), np.float32)
    built = region.build(region.WhereIndex(region.Expand(region.Greater(x, np.float32(0.8)), [150, 120])))
    assert schedules(*built) == ["compact"] * 3
    assert_matches_twin(machine, *built)
