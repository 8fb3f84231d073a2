"""Compares the bridge's declarations of cuDNN's API with the real header.

Usage: python tools/check_cudnn_api.py FOLDER..., which hold CUDA's headers and those of nvidia-cudnn-cu13.
"""

import re
import subprocess
import sys
from pathlib import Path

OURS = Path(__file__).parents[1] / "ort_ops/runtime/bridge/cudnn.h"


def main(folders: list[str]) -> int:
    constants = re.findall(r"(\w+) = (\d+)", OURS.read_text())
    checks = "".join(f'_Static_assert(CUDNN_{name} == {value}, "{name}");\n' for name, value in constants)
    command = ["cc", "-fsyntax-only", "-w", *(f"-I{folder}" for folder in folders), "-xc", "-"]
    status = subprocess.run(command, input=f"#include <cudnn_graph.h>\n{checks}", text=True).returncode
    print("The constants differ." if status else f"All {len(constants)} constants agree.")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
