"""The process that records and compiles specialised plans, so that this work takes no session's GIL.

It reads the jobs as one line of JSON, and writes a `Bundle` a line as each is done. It needs no GPU.
"""

import json
import logging
import os
import select
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from ort_ops import ops, release
from ort_ops.cuda import compiler, contests
from ort_ops.cuda.bundle import Bundle
from ort_ops.errors import OrtOpsError
from ort_ops.schedule.card import Card

_NICENESS = 10


def main() -> None:
    os.nice(_NICENESS)
    threading.Thread(target=_end_with_the_reader, daemon=True).start()
    logging.disable()  # A warning could land in the middle of an answer.
    stamp, card, with_rivals, jobs = json.loads(sys.stdin.readline())
    if not release.has_stamp(*stamp):
        sys.exit("ort_ops was changed or moved after the session's process imported it. Start that again.")
    with ThreadPoolExecutor(max(compiler.parallel_compiles() // 2, 1)) as pool:
        started = [pool.submit(_build, number, Card(*card), with_rivals, *job) for number, job in enumerate(jobs)]
        for done in as_completed(started):
            sys.stdout.buffer.write(done.result().encode() + b"\n")
            sys.stdout.buffer.flush()


def _end_with_the_reader() -> None:
    """A process that is killed cannot stop its worker, which would go on writing to the cache."""
    watch = select.poll()
    watch.register(sys.stdout, 0)  # Errors are always reported.
    watch.poll()
    os._exit(1)


def _build(number: int, card: Card, with_rivals: bool, op: Any, words: Sequence[int]) -> Bundle:
    try:
        contest = contests.enter(ops.build(*op), words, card, with_rivals)
        kernels = dict.fromkeys(kernel for plan in contest.plans for kernel in plan.kernels)
        images = {kernel: compiler.cubin(kernel.source, card.architecture) for kernel in kernels}
    except OrtOpsError as error:
        return Bundle([], {}, {"job": number, "error": str(error)})
    return Bundle([contest.plans], images, {"job": number, "key": contest.key, "choices": contest.choices})


if __name__ == "__main__":
    main()
