"""Runs soak checks, and prints a line for each. From the repository's root: python -m tools.soak CHECK..."""

import argparse
import sys
import time
import traceback

from ort_ops.cuda.cupy_arrays import why_unusable
from tests.soak import architectures, archives, engines, folders, general, large, malformed, memory, plans, threads
from tools.soak import sanitizers

# Each check's default size, what that counts, and how it is called.
CHECKS = {
    "threads": (2000, "runs on each route", threads.check),
    "runs": (100_000, "runs", memory.check_runs),
    "sessions": (1000, "sessions", memory.check_sessions),
    "engines": (30, "random models", engines.check),
    "engine-runs": (50_000, "runs", engines.check_memory),
    "large": (4_400_000_000, "elements", large.check),
    "plans": (300, "random regions, on the emulator", lambda size, device: plans.check(size)),
    "general": (300, "random regions, by their general plans", lambda size, device: general.check(size)),
    "malformed": (50_000, "random nodes, on the CPU", lambda size, device: malformed.check(size)),
    "folders": (30, "random models, compiled", folders.check_models),
    "refusals": (300, "random regions, with no Python", lambda size, device: folders.check_regions(size)),
    "archives": (100_000, "damaged compiled libraries, under ASan", lambda size, device: archives.check(size)),
    "architectures": (None, "NVRTC only", lambda size, device: architectures.check()),
    "memcheck": (None, "the GPU tests", lambda size, device: sanitizers.check_kernels("memcheck")),
    "racecheck": (None, "the kernel tests", lambda size, device: sanitizers.check_kernels("racecheck")),
    "asan": (None, "ASan and UBSan, on the CPU", lambda size, device: sanitizers.check_bridge()),
}
GROUPS = {"compute-sanitizer": ["memcheck", "racecheck"]}
ON_A_DEVICE = {
    "folders",
    *GROUPS,
    "threads",
    "runs",
    "sessions",
    "engines",
    "engine-runs",
    "large",
    "memcheck",
    "racecheck",
}


def main():
    listed = "\n".join(f"  {name:18} {f'{size:,} ' if size else ''}{unit}" for name, (size, unit, _) in CHECKS.items())
    listed += "".join(f"\n  {name:18} {' and '.join(members)}" for name, members in GROUPS.items())
    parser = argparse.ArgumentParser(
        "python -m tools.soak",
        description=__doc__,
        epilog=f"checks, with their default sizes:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("checks", nargs="+", choices=[*CHECKS, *GROUPS], metavar="CHECK")
    parser.add_argument("--size", type=int, help="in place of each check's default")
    parser.add_argument("--device", choices=["cuda", "cpu", "emulator"], default="cuda", help="default: cuda")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and set(arguments.checks) & ON_A_DEVICE and (reason := why_unusable()):
        parser.error(f"{reason} For the CPU, give --device cpu.")

    failed = False
    for name in (name for given in arguments.checks for name in GROUPS.get(given, [given])):
        size, _, check = CHECKS[name]
        start = time.perf_counter()
        try:
            outcome = f"ok: {check(arguments.size or size, arguments.device)}"
        except Exception:
            failed, outcome = True, f"FAILED\n{traceback.format_exc(-4)}"
        print(f"{name} ({time.perf_counter() - start:.1f} s) {outcome}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
