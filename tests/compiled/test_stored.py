"""A frozen folder of each version. Never regenerate one.

If the runtime no longer runs the last, the format has changed: raise its version, and freeze a new folder by running
this module. The older ones then keep their test without the library, since a real folder has its own runtime.
"""

import json
import lzma
import shutil
import tempfile
from pathlib import Path

import pytest

from ort_ops.compiled import archive
from ort_ops.runtime.bridge.library import library_path
from tests.support import compiled, models
from tests.support.kernels import on_kernels

LAST = models.DATA / f"stored/compiled.v{archive.VERSION}"


@pytest.mark.parametrize("version", range(1, archive.VERSION + 1))
def test_a_stored_model_runs_without_its_library(version, stock):
    compiled.assert_runs_the_sample(lambda _, feeds: stock(LAST.with_suffix(f".v{version}") / "model.onnx", feeds))


@on_kernels
def test_this_runtime_runs_the_stored_archive(machine, tmp_path):
    (folder := tmp_path / "out").mkdir()
    shutil.copy(LAST / "model.onnx", folder)
    content = lzma.decompress((LAST / "archive.xz").read_bytes())
    (folder / "libort_ops.so").write_bytes(archive.sealed(Path(library_path()).read_bytes(), content))
    compiled.sources.update(json.loads(lzma.decompress((LAST / "sources.json.xz").read_bytes())))
    session = compiled.session_on(machine, folder)
    for rows, skipped in [(3, 1), (1, 2), (40, 40)]:
        compiled.assert_runs_the_sample(session.run, rows=rows, skipped=skipped)
    with pytest.raises(Exception, match=r"in its Add step, shapes \(3, 8\) and \(5, 8\) do not broadcast"):
        session.run(None, compiled.sample_feeds(3, 5))


if __name__ == "__main__":
    LAST.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        compiled.compiled(compiled.sample(), made := Path(scratch, "out"), architectures=["sm_80", "sm_90"])
        shutil.copy(made / "model.onnx", LAST)
        (LAST / "archive.xz").write_bytes(lzma.compress(compiled.split_library(made)[1]))
    # The emulator runs the source of each image.
    (LAST / "sources.json.xz").write_bytes(lzma.compress(json.dumps(list(compiled.sources.items())).encode()))
