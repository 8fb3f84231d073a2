"""The C++ example, built against ONNX Runtime's released headers, runs a compiled model with no Python."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import compiled, models

ROOT = Path(__file__).parents[2]
ORT = Path(os.environ.get("ORT_OPS_ORT_CPP") or Path(sys.prefix, "ort-cpp"))
HEADERS = ORT / "include/onnxruntime/core/session"

pytestmark = pytest.mark.skipif(not HEADERS.is_dir(), reason=f"{ORT} holds no ONNX Runtime: run `make ort-cpp`")


def test_the_example_runs_our_kernels_and_reports_bad_input(sample_folder, tmp_path):
    program, folder = tmp_path / "run_compiled", compiled.for_emulator(sample_folder, tmp_path / "copy")
    link = [f"-L{ORT}/lib", f"-Wl,-rpath,{ORT}/lib", "-lonnxruntime", "-o", program]
    subprocess.run(["g++", "-std=c++17", ROOT / "models/run_compiled.cpp", f"-I{HEADERS}", *link], check=True)
    compiled.assert_runs_the_sample(compiled.session_of(folder).run)  # It builds the kernels for the host.

    def run(feeds):
        for name, array in feeds.items():
            array.tofile(tmp_path / name)
        inputs = [f"{name}={','.join(map(str, array.shape))}:{tmp_path / name}" for name, array in feeds.items()]
        command = [program, folder, "cpu", *inputs]
        return subprocess.run(command, env=compiled.environment(), capture_output=True, text=True, timeout=60)

    done, expected = (
        run(compiled.sample_feeds()),
        models.plain_session(compiled.sample()).run(None, compiled.sample_feeds()),
    )
    assert done.returncode == 0, done.stderr
    for line, output in zip(done.stdout.splitlines(), expected, strict=True):
        shape, values = (np.float64(part.split()) for part in line.partition("[")[2].split("]"))
        assert tuple(shape) == output.shape and values.tolist() == output.ravel()[:8].tolist()
    # Only the library says this. The bodies would fail in ONNX Runtime's words.
    refused = run(compiled.sample_feeds(3, 5))
    assert refused.returncode == 1 and "in its Add step, shapes (3, 8) and (5, 8) do not" in refused.stderr


def test_the_bridge_declares_the_c_api_as_the_header_does():
    subprocess.run([sys.executable, ROOT / "tools/check_ort_api.py", HEADERS], check=True)
