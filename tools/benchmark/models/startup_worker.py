"""What a fresh process pays before its first answer, and for new input shapes after it."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from tools.benchmark.harness.sessions import DEVICE, DeviceRun, open_session
from tools.benchmark.models.feeds import Inputs, Shapes, draw_feeds


def create_context() -> None:
    """Every program pays this, and processes that do it at once wait for each other, so it is not timed."""
    ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32), DEVICE, 0)


def stock(inputs: Inputs, path: Path) -> dict[str, float]:
    feeds = draw_feeds(inputs)
    start = time.perf_counter()
    run = DeviceRun(open_session(str(path)), feeds)
    run()
    return {"seconds": time.perf_counter() - start}


def ours(inputs: Inputs, path: Path, later_shapes: Sequence[Shapes]) -> dict[str, float]:
    feeds = draw_feeds(inputs)
    start = time.perf_counter()
    import ort_ops  # Timed apart, as stock has imported onnxruntime already.
    from ort_ops.cuda.compiler import compile_count

    imported = time.perf_counter()
    session = open_session(str(path), session_class=ort_ops.InferenceSession)
    loaded = time.perf_counter()
    DeviceRun(session, feeds)()
    result = {"seconds": time.perf_counter() - imported, "import_s": imported - start, "load_s": loaded - imported}
    compiles = compile_count()
    for shapes in later_shapes:
        DeviceRun(session, draw_feeds(inputs, shapes))()
    return result | {"compiles": compiles, "lengths": len(later_shapes), "later_compiles": compile_count() - compiles}
