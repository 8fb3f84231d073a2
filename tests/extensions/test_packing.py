"""Packed tensors come back as they went in, and a layout that does not fit its data is refused."""

import contextlib

import numpy as np
import pytest

from ort_ops import dtypes
from ort_ops.errors import InvalidInput
from ort_ops.extensions import packing


def test_scalars_empty_and_strided_tensors_come_back():
    arrays = [np.array(True), np.zeros((2, 0), dtypes.BFLOAT16), np.arange(6.0).reshape(2, 3).T, np.int8([1, 2, 3])]

    for given in (arrays, *([array] for array in arrays)):
        for result, array in zip(packing.unpack(*packing.pack(given)), given, strict=True):
            assert (result.dtype, result.shape, result.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_a_copy_that_is_shared_out_is_whole():
    source = np.random.default_rng(0).integers(1, 256, packing._SHARED_COPY_BYTES + 3, np.uint8)
    to = np.zeros_like(source)
    packing.copy_bytes(to, source)
    assert np.array_equal(to, source)


def test_a_failure_carries_its_message():
    with pytest.raises(packing.RelayedFailure, match="nœud"):
        packing.unpack(*packing.pack_failure("nœud"))


@pytest.mark.parametrize(
    "layout", [[1], [1, 2, 3], [1, -1], [1, 1, -4], [1, 1, 5], [8, 0], [0, 0], [1, 2, 1 << 62, 1 << 62]]
)
def test_a_damaged_layout_is_refused(layout):
    with pytest.raises(InvalidInput):
        packing.unpack(np.zeros(16, np.uint8), np.array(layout))


def test_no_layout_reaches_outside_the_data():
    random, data = np.random.default_rng(0), np.zeros(64, np.uint8)
    accepted = 0
    for _ in range(2000):
        with contextlib.suppress(InvalidInput):
            views = packing.unpack(data, random.integers(-1, 5, random.integers(2, 8)))
            assert sum(view.nbytes for view in views) <= data.size
            accepted += 1
    assert accepted > 50
