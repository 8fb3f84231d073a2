"""Runs the kernels under compute-sanitizer, and the bridge under the address and undefined-behaviour sanitizers."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.soak import attention, schedules

ROOT = Path(__file__).parents[2]
_REPORTS = {"memcheck": "Invalid __global__ read", "racecheck": "Race reported"}
# cuBLAS's large matrix products fault under racecheck, even in a test with no kernel of ours.
_GPU_TESTS = {
    "memcheck": ["tests"],
    "racecheck": ["tests/codegen", "tests/ops", "tests/test_arrays.py", "--no-library-products"],
}
_BRIDGE_TESTS = [
    "tests/runtime",
    "tests/engine",
    "tests/custom",
    "tests/robustness/test_limits.py",
    "tests/robustness/test_malformed_nodes.py",
    "tests/robustness/test_threads.py",
]


def check_kernels(tool):
    """Runs the GPU tests with our kernels instrumented, and beside them a planted fault, which the tool must find."""
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    assert program, "compute-sanitizer was not found. Put the CUDA toolkit's bin folder on PATH."
    names = (*schedules.NAMES, *attention.NAMES, "user")
    ours = [word for name in names for word in ("--kernel-name", f"kns={name}_")]
    # CUDA's Python bindings probe the driver for functions, and some tests ask for too much memory on purpose.
    command = [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no", *ours]
    # For a backtrace it would keep Python's frames, and with them the views that a user's operator must let go.
    command += ["--show-backtrace", "no"]
    command += ["--target-processes", "all", sys.executable, "-m", "pytest", "-q", "-p", "tools.soak.sanitized"]
    shares = min(os.cpu_count() or 1, 16)
    with ThreadPoolExecutor(shares + 1) as pool:
        planted = pool.submit(_run, [*command, f"tools/soak/sanitized.py::test_{tool}"], ROOT)
        command += ["-m", "gpu", *_GPU_TESTS[tool]]
        tests = ([*command, "--share", str(number), str(shares)] for number in range(shares))
        outputs = list(pool.map(_output, tests, [ROOT] * shares))
    _, found = planted.result()
    assert _REPORTS[tool] in found, f"{tool} missed the planted fault:\n{found[-4000:]}"
    passed = sum(int(re.findall(r"(\d+) passed", output)[-1]) for output in outputs)
    summaries = "; ".join(sorted({output.splitlines()[-1].strip("= ") for output in outputs}))
    return f"{tool} finds a planted fault, and none in {passed} GPU tests: {summaries}"


def check_bridge():
    """Works on a copy of the tree, whose bridge is the instrumented one."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("ort_ops", "tests", "tools"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("_bridge.*", "__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        runtime = Path(folder, "ort_ops", "runtime")
        flags = ["-std=gnu11", "-O1", "-g", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover"]
        _output(["gcc", *flags, *runtime.glob("bridge/*.c"), "-o", runtime / "_bridge.so"], folder)
        # The C++ library comes first: its `new` throws when a test asks for too much, where the sanitizer's aborts.
        libraries = [_output(["gcc", f"-print-file-name={name}"], folder) for name in ("libstdc++.so", "libasan.so")]
        environment = {
            "LD_PRELOAD": " ".join(libraries),
            # Python frees little at exit, so leaks are left to the memory checks.
            "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:verify_asan_link_order=0",
            "PYTHONPATH": folder,
        }
        command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-m", "not gpu", *_BRIDGE_TESTS]
        return f"the bridge is clean under ASan and UBSan: {_output(command, folder, environment).splitlines()[-1]}"


def _run(command, folder, environment=()):
    done = subprocess.run(
        command, cwd=folder, env={**os.environ, **dict(environment)}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    return done.returncode, done.stdout.decode(errors="replace").strip()


def _output(command, folder, environment=()):
    status, output = _run(command, folder, environment)
    assert status == 0, f"{Path(command[0]).name} exited with {status}:\n{output[-20000:]}"
    return output
