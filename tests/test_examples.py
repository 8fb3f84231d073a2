"""The example models match their scripts, and give the same answers when rewritten."""

import runpy
from pathlib import Path

import onnx
import pytest

from tests.support.command import ort_ops_command as run

MODELS = Path(__file__).parents[1] / "models"
SIZES = {"detection": "batch=2", "moe_router": "tokens=300"}


@pytest.mark.parametrize("name", SIZES)
def test_the_file_is_what_its_script_builds(name):
    assert onnx.load(MODELS / f"{name}.onnx") == runpy.run_path(str(MODELS / f"build_{name}.py"))["build"]()


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize(("target", "select"), [("native", "profitable"), ("native", "all"), ("extensions", "all")])
def test_the_rewritten_example_agrees(name, target, select, device, tmp_path):
    source, out = MODELS / f"{name}.onnx", tmp_path / "out.onnx"

    report = run("rewrite", source, "-o", out, "--target", target, "--select", select, "--json", "--no-verify").json()
    verdict = run("verify", source, out, "--dim", SIZES[name], "--device", device, "--json")

    assert report["taken"]
    assert verdict.status == 0, verdict
    assert not any(output["vacuous"] for output in verdict.json()["outputs"])
