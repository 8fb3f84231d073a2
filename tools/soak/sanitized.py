"""A pytest plugin for runs under compute-sanitizer, and faults that each of its tools must find in our kernels."""

import numpy as np
import pytest

import ort_ops
from ort_ops.codegen import kernel
from ort_ops.cuda.cupy_arrays import cupy
from ort_ops.indexmap.sizes import Routine
from ort_ops.runtime.bridge.calls import BridgeRun


def pytest_addoption(parser):
    parser.addoption("--share", nargs=2, type=int, default=(0, 1), metavar=("K", "N"), help="run every Nth test")
    parser.addoption("--no-library-products", action="store_true", help="skip a test once it calls cuBLASLt")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = config.getoption("--share")
    items[:] = items[first::step]


def pytest_runtest_setup():
    # The pool would hide an access just past an array.
    cupy().cuda.set_allocator(None)


@pytest.fixture(autouse=True)
def library_products(request, monkeypatch):
    real = BridgeRun.call

    def call(run, routine, words):
        if routine is Routine.PRODUCT:
            pytest.skip("it calls cuBLASLt")
        real(run, routine, words)

    if request.config.getoption("--no-library-products"):
        monkeypatch.setattr(BridgeRun, "call", call)


def test_memcheck():
    cp = cupy()
    one_too_long = cp.ndarray(1001, np.float32, cp.cuda.alloc(4 * 1000))
    ort_ops.cast(one_too_long, "int32").get()


def test_racecheck(monkeypatch):
    header = kernel._header
    monkeypatch.setattr(kernel, "_header", lambda name: header(name).replace("__syncthreads();", ""))
    ort_ops.split(cupy().zeros((5000, 7), np.float32), [3, 4], 1)[0].get()
