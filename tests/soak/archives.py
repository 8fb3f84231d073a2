"""A damaged archive is refused, or else is safe to load and to run. archives.c does the work, under ASan and UBSan."""

import re
import subprocess
import tempfile
from pathlib import Path

from ort_ops.runtime import bridge
from tests.support import compiled

_BRIDGE = Path(bridge.__file__).parent
_FLAGS = ["-std=gnu11", "-w", "-fsanitize=address,undefined", "-fno-sanitize-recover", f"-I{_BRIDGE}"]
_FAKES = ["-Ddlopen=fake_dlopen", "-Ddlsym=fake_dlsym"]
_A_PROCESS = 5000  # What is loaded stays loaded.


def check(size, folder=None):
    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            compiled.compiled(compiled.sample(), folder := Path(scratch, "sample"), specialise=True)
        program, content = Path(scratch, "fuzz"), Path(scratch, "content")
        content.write_bytes(compiled.split_library(folder)[1])
        sources = [
            Path(__file__).with_suffix(".c"),
            *(each for each in _BRIDGE.glob("*.c") if each.stem != "standalone"),
        ]
        subprocess.run(["gcc", *_FLAGS, *_FAKES, *sources, "-lm", "-o", program], check=True)
        counts = [0, 0, 0]
        for first in range(0, size, _A_PROCESS):
            command = [program, content, str(first), str(min(first + _A_PROCESS, size))]
            run = subprocess.run(command, capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
            assert run.returncode == 0, f"among the seeds from {first}:\n{run.stderr[-6000:]}"
            counts = [a + int(b) for a, b in zip(counts, re.findall(r"\d+", run.stdout), strict=True)]
    refused, worked, failed = counts
    # Each of the two nodes gets six calls.
    assert 0 < refused < size and failed and worked + failed > 6 * (size - refused), counts
    return f"{refused} of {size} damaged archives were refused. On the rest {worked} calls ran and {failed} failed"
