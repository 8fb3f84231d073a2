"""The examples in the README and docs/ run as they are written, and their links lead somewhere.

A page's `python` blocks share their names. Its `sh` blocks have their `ort-ops` commands run. A section that imports
an optional package is a test of its own. On the CPU, that provider takes the place of CUDA's.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.command import ort_ops_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_OPTIONAL = re.compile(r"^(?:import|from) (cupy|paddle|ray|torch|triton)\b", re.MULTILINE)
_ONLY_WITH_A_GPU = ("bench", "doctor", "compile")  # Without one, the last compiles for three cards.


def examples():
    for page in PAGES:
        if page.name == "libraries.md":  # tests/session/test_libraries.py has the models for it.
            continue
        common = []
        for section in re.split(r"^## ", page.read_text(), flags=re.MULTILINE):
            blocks = _BLOCK.findall(section)
            if packages := _OPTIONAL.findall("".join(code for _, code in blocks)):
                yield pytest.param([*common, *blocks], packages, id=f"{page.name}: {section.splitlines()[0]}")
            else:
                common += blocks
        if common:
            yield pytest.param(common, [], id=page.name)


@pytest.fixture
def readers_names(tmp_path, monkeypatch):
    """A folder with the example models. `model.onnx` and `feeds` stand for the reader's own."""
    shutil.copytree(ROOT / "models", tmp_path / "models")
    shutil.copy(ROOT / "models/moe_router.onnx", tmp_path / "model.onnx")
    shutil.copytree(ROOT / "tests/data/paddle-recipe", tmp_path, dirs_exist_ok=True)  # What export.md has Paddle write.
    monkeypatch.chdir(tmp_path)
    yield {"__name__": "__main__", "feeds": {"hidden": np.ones((4, 256), np.float16)}}
    for schema in onnx.defs.get_all_schemas():
        if schema.domain.startswith("ort_ops"):
            onnx.defs.deregister_schema(schema.name, schema.since_version, schema.domain)


@pytest.mark.parametrize(("blocks", "packages"), list(examples()))
def test_the_examples_run(blocks, packages, device, providers, readers_names):
    if "cupy" in packages and device == "cpu":
        pytest.skip("the example uses CuPy")
    for package in packages:
        pytest.importorskip(package)
    for number, (language, code) in enumerate(blocks):
        if language == "python":
            script = Path(f"example_{number}.py").absolute()  # Some libraries read a function's source.
            script.write_text(code.replace("CUDAExecutionProvider", providers[0]))
            exec(compile(script.read_text(), script, "exec"), readers_names)
            continue
        for words in (shlex.split(line, comments=True) for line in code.splitlines() if line.startswith("ort-ops ")):
            if device == "cuda" or words[1] not in _ONLY_WITH_A_GPU:
                run = ort_ops_command(*words[1:])
                assert run.status == 0, run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", _BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path
