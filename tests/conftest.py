"""Fixtures and marks that every test shares."""

import os
import tempfile

import pytest

# Keeps the suite's kernels out of the user's cache.
os.environ.setdefault("ORT_OPS_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"ort-ops-tests-{os.getuid()}"))
# An entry would hide what a test has patched. The tests of the load cache turn it on.
os.environ.setdefault("ORT_OPS_LOAD_CACHE_BYTES", "0")


def pytest_collection_modifyitems(items):
    from ort_ops.cuda.driver import why_unusable

    reason = why_unusable()
    for item in items:
        if reason and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def providers(device):
    return ["CUDAExecutionProvider" if device == "cuda" else "CPUExecutionProvider"]


@pytest.fixture(params=["native", "extensions"])
def route(request):
    return request.param
