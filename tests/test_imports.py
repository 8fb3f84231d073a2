"""The package imports its parts when they are first used."""

import subprocess
import sys

import pytest

import ort_ops

HEAVY = {"onnx", "onnx_ir", "sympy", "ml_dtypes", "typer", "rich", "google", "cuda", "cupy", "onnxruntime_extensions"}


def output_of(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_session_class_and_patch_need_little_but_onnx_runtime():
    loaded = output_of("import sys, ort_ops; ort_ops.patch(), ort_ops.errors.FileError; print(*sys.modules)")
    assert not HEAVY & {name.partition(".")[0] for name in loaded}
    assert len([name for name in loaded if name.startswith("ort_ops")]) < 15


def test_what_a_cached_load_imports_is_light_too():
    """To go through a `dtypes.Types` imports ml_dtypes, so a module's constants use its `|` and `-`."""
    loaded = output_of("import sys, ort_ops.session.loading, ort_ops.session.caching.load_cache; print(*sys.modules)")
    assert not HEAVY & {name.partition(".")[0] for name in loaded}


def test_rewrite_stays_the_function_when_its_subpackage_comes_first():
    script = """
from ort_ops.rewrite.files import save
import ort_ops.rewrite.api
from ort_ops import rewrite
print(rewrite.__name__, ort_ops.rewrite is rewrite, save.__name__)"""
    assert output_of(script) == ["rewrite", "True", "save"]


def test_every_public_name_resolves_and_is_listed():
    assert [getattr(ort_ops, name).__name__ for name in ort_ops.__all__] == ort_ops.__all__
    assert set(ort_ops.__all__) == set(ort_ops._HOMES) <= set(dir(ort_ops))
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        _ = ort_ops.absent


@pytest.mark.parametrize("order", ["ort_ops, onnxruntime_extensions", "onnxruntime_extensions, ort_ops"])
def test_importing_the_package_adds_its_ops_to_extensions_library(order):
    script = f"""
import onnxruntime, {order}
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
from ort_ops.extensions import carriers, python_ops
print(python_ops._knows(options, carriers.PACK, "y, layout"))"""
    assert output_of(script) == ["True"]
