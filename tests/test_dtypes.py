"""The sets and tables of dtypes, which hold codes, act as sets and tables of dtypes."""

import ml_dtypes
import numpy as np
import onnx

from ort_ops import dtypes


def test_the_codes_are_those_of_onnx():
    assert dict(dtypes.BY_ONNX_CODE) == {
        code: onnx.helper.tensor_dtype_to_np_dtype(code) for code in dtypes.BY_ONNX_CODE
    }
    assert dict(dtypes.ONNX_CODE) == {dtype: code for code, dtype in dtypes.BY_ONNX_CODE.items()}


def test_only_the_domains_own_dtypes_are_members():
    strangers = [None, "float32", np.dtype(">f4"), np.dtype(complex), np.dtype(ml_dtypes.int4)]
    assert not [each for each in strangers if each in dtypes.ALL or each in dtypes.ONNX_CODE]
    assert dtypes.ONNX_CODE[np.dtype(np.longlong)] == 7


def test_sets_combine_with_plain_ones():
    assert set(dtypes.FLOATS - dtypes.FLOAT8S - {dtypes.FLOAT64}) == {dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32}
    assert set({dtypes.BOOL} | dtypes.INTEGERS | dtypes.FLOATS) == set(dtypes.BY_ONNX_CODE.values())
    assert set({dtypes.INT32, dtypes.BFLOAT16} & dtypes.HALVES) == {dtypes.BFLOAT16}
    assert [dtypes.largest(dtypes.resolve(name)) for name in ("float16", "float8_e4m3fn")] == [65504, 448]
