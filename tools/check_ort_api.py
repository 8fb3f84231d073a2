"""Compares the bridge's declarations of ORT's C API with the real header.

Usage: python tools/check_ort_api.py FOLDER, where FOLDER holds onnxruntime_c_api.h (conda-forge's onnxruntime-cpp).
"""

import re
import subprocess
import sys
from pathlib import Path

OURS = Path(__file__).parents[1] / "ort_ops/runtime/bridge/ort_api.h"


def main(folder: str) -> int:
    text = OURS.read_text()
    custom_op = text[text.index("struct OrtCustomOp {") :].partition("};")[0]
    places = [("OrtApi", name, int(place)) for place, name in re.findall(r"ENTRY\((\d+), [^,]+, (\w+)", text)]
    fields = re.findall(r"(\w+)(?:\)\(.*)?;$", custom_op, re.MULTILINE)
    places += [("OrtCustomOp", name, place) for place, name in enumerate(fields)]
    source = "#include <stddef.h>\n#include <onnxruntime_c_api.h>\n" + "".join(
        f'_Static_assert(offsetof({owner}, {name}) == {place} * sizeof(void*), "{name}");\n'
        for owner, name, place in places
    )
    status = subprocess.run(["cc", "-fsyntax-only", "-I", folder, "-xc", "-"], input=source, text=True).returncode
    print("The positions differ." if status else f"All {len(places)} positions agree.")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
