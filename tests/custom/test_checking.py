"""`check_op` passes a sound operator, and names each kind of fault."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

import ort_ops
from tests.support.user_ops import X, shift


def defined(body, outputs=lambda x: [(x.shape, x.dtype)]):
    return ort_ops.custom_op("test::Checked", outputs=outputs)(body)


@pytest.mark.parametrize("x", [X, X[:0], X.T, np.array(254, np.uint8), np.array([np.nan, -np.inf], np.float16)])
def test_a_sound_operator_passes(device, x):
    assert ort_ops.check_op(shift, [x], {"by": 1}, expected=[x + 1], devices=[device]) == [device]


def test_late_outputs_and_bfloat16_pass():
    op = defined(lambda x, out: np.copyto(out((5,)), x[x > 0]), lambda x: [((None,), x.dtype)])
    assert ort_ops.check_op(op, [X.astype(ml_dtypes.bfloat16)], devices=["cpu"]) == ["cpu"]


def _partial(x, out):
    out[0] = x[0]


def _accumulates(x, out):
    out += x


def _overruns(x, out):
    out[...] = x
    if isinstance(out, np.ndarray):
        ctypes.memset(out.ctypes.data + out.nbytes, 0, 4)
    else:
        (out.data + out.nbytes).memset(0, 4)


def _changes_input(x, out):
    out[...] = x
    if isinstance(x, np.ndarray):
        x.flags.writeable = True
    x += 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (_partial, r"left 3 of the 6 elements of output 0 unwritten, first at \(1, 0\)"),
        (_accumulates, "reads memory that it did not write|unwritten"),
        (_overruns, r"wrote outside output 0, whose shape is \(2, 3\)"),
        (_changes_input, "changed input 0"),
        (lambda x, out: out.__setitem__(..., x.T), "the body raised ValueError"),
        (
            lambda x, out: out.__setitem__(..., x + (x > 4)),
            r"differs from expected: 1 of 6 elements, first 6.0 against",
        ),
    ],
)
def test_a_fault_is_named(device, body, message):
    with pytest.raises(AssertionError, match=f"test::Checked on {device}: .*({message})"):
        ort_ops.check_op(defined(body), [X], expected=[X], devices=[device])


def test_a_wrong_declaration_shows_against_the_expected_output():
    with pytest.raises(AssertionError, match=r"float32 of shape \(2, 3\), not float32 of shape \(6,\)"):
        ort_ops.check_op(shift, [X], expected=[X.ravel()], devices=["cpu"])


@pytest.mark.gpu
def test_the_devices_are_compared():
    with pytest.raises(AssertionError, match="on cuda: output 0 differs from its value on cpu"):
        ort_ops.check_op(defined(lambda x, out: out.fill(isinstance(x, np.ndarray))), [X])
