"""The example operators match their references."""

import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

MODELS = Path(__file__).parents[1] / "models"


@pytest.mark.parametrize("name", ["activation", "normalize", "box_filter", "cuda_source"])
def test_the_example_matches_its_reference(name, device, capsys):
    runpy.run_path(str(MODELS / f"custom_{name}.py"))["main"](device)
    assert f"matches its reference on {device}" in capsys.readouterr().out


def test_the_pytorch_example_matches_its_reference(device, capsys):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    test_the_example_matches_its_reference("torch", device, capsys)


@pytest.mark.gpu
def test_the_triton_example_matches_its_reference(monkeypatch, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    monkeypatch.syspath_prepend(MODELS)
    importlib.import_module("custom_triton").main()  # Triton reads a kernel's source and globals from its module.
    assert "matches its reference on cuda" in capsys.readouterr().out


def test_batch_inference_on_a_local_ray_cluster(tmp_path):
    pytest.importorskip("ray.data")
    # Without this file Ray asks cloud metadata servers where it runs, even with its usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    local_only = {"RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment = os.environ | local_only | {"HOME": str(tmp_path), "PYTHONPATH": str(MODELS.parent)}
    command = [sys.executable, MODELS / "ray_batch_inference.py"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert "1000 rows match their reference" in run.stdout, run.stderr[-3000:]
