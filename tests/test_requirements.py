"""What pyproject.toml installs."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("system", "machine", "package"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime-gpu"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("win32", "ARM64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
        ("darwin", "x86_64", "onnxruntime"),
    ],
)
def test_no_extra_adds_a_second_onnx_runtime(system, machine, package):
    platform = {"sys_platform": system, "platform_machine": machine}
    for extra in ([], *PROJECT["optional-dependencies"].values()):
        wanted = map(Requirement, [*PROJECT["dependencies"], *extra])
        names = {each.name for each in wanted if not each.marker or each.marker.evaluate(platform)}
        assert names & {"onnxruntime", "onnxruntime-gpu"} == {package}
