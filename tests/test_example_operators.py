"""The example operators match their references."""

import runpy
from pathlib import Path

import pytest

MODELS = Path(__file__).parents[1] / "models"


@pytest.mark.parametrize("name", ["activation", "normalize", "box_filter"])
def test_the_example_matches_its_reference(name, device, capsys):
    runpy.run_path(str(MODELS / f"custom_{name}.py"))["main"](device)
    assert f"matches its reference on {device}" in capsys.readouterr().out
