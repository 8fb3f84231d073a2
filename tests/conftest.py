"""Fixtures and marks that every test shares."""

import os
import tempfile

import pytest

# Keeps the suite's kernels out of the user's cache.
os.environ.setdefault("ORT_OPS_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"ort-ops-tests-{os.getuid()}"))
# An entry would hide what a test has patched. The tests of the load cache turn it on.
os.environ.setdefault("ORT_OPS_LOAD_CACHE_BYTES", "0")


def pytest_collection_modifyitems(items):
    from ort_ops.cuda.cupy_arrays import why_unusable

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


@pytest.fixture(scope="module", params=["installed", "old"])
def stock(request):
    """`run(model, feeds, optimise=True)` on an ONNX Runtime that has nothing registered."""
    from tests.support import models, old_runtime

    if request.param == "installed":
        yield lambda model, feeds, optimise=True: models.plain_session(model, optimise).run(None, feeds)
        return
    if not (old_runtime.FOLDER / "onnxruntime").is_dir():
        pytest.skip(f"{old_runtime.FOLDER} holds no old ONNX Runtime: run `make old-ort`")
    with old_runtime.started() as run:
        yield run
