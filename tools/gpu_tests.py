"""Runs every GPU test. Plain pytest skips them where there is no GPU; this fails. Arguments go to pytest."""

import os
import sys
from pathlib import Path

import pytest

from ort_ops.cuda import libraries
from ort_ops.cuda.cupy_arrays import why_unusable

if __name__ == "__main__":
    if reason := why_unusable():
        sys.exit(f"The GPU tests cannot run: {reason}")
    libraries.load()
    os.chdir(Path(__file__).parents[1])
    sys.exit(pytest.main(["-m", "gpu", *sys.argv[1:]]))
