"""Records each stage's plans for each card, and compiles their kernels meanwhile."""

import functools
import string
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ort_ops import ops
from ort_ops.compiled import archive, guesses
from ort_ops.compiled.cards import Code
from ort_ops.cuda import compiler
from ort_ops.errors import CompileError, InvalidInput, OrtOpsError
from ort_ops.plan.complete import complete
from ort_ops.plan.description import Description, Descriptions
from ort_ops.plan.program import KernelSource
from ort_ops.symbolic.dims import Dim, terms_of

Key = tuple[ops.Op, Descriptions]
Progress = Callable[[str, int, int], None]
"""Hears what is being done, how much of it is, and how much there is."""


class Built(NamedTuple):
    stages: dict[Key, tuple[archive.Stage, list[archive.Shelf]]]
    """With a shelf for each code."""
    failures: dict[Key, OrtOpsError]
    images: Mapping[tuple[Code, KernelSource], bytes]

    def cards(self, codes: Sequence[Code], keys: Sequence[Key]) -> list[archive.Card]:
        cards = []
        for number, code in enumerate(codes):
            shelves = [self.stages[key][1][number] for key in keys]
            images = {kernel: self.images[code, kernel] for shelf in shelves for kernel in shelf.kernels()}
            cards.append(archive.Card(code, images, shelves))
        return cards


def build(keys: Sequence[Key], codes: Sequence[Code], specialise: bool, progress: Progress) -> Built:
    """PTX gets general plans only, since the driver must compile all of it while the model loads."""
    stages: dict[Key, tuple[archive.Stage, list[archive.Shelf]]] = {}
    failures: dict[Key, OrtOpsError] = {}
    started: dict[tuple[Code, KernelSource], Future[bytes]] = {}
    pool = ThreadPoolExecutor(compiler.parallel_compiles())
    try:
        for number, (op, inputs) in enumerate(keys):
            progress("Planning", number, len(keys))
            completed = functools.cache(functools.partial(complete, op, inputs))
            try:
                shelves = [
                    archive.Shelf(
                        guesses.likely_plans(op, inputs, code.card, code.tuned_on)
                        if specialise and not code.is_ptx
                        else [],
                        completed(code.card).plans,
                        completed(code.card).refusals,
                    )
                    for code in codes
                ]
            except (CompileError, InvalidInput) as error:
                failures[op, inputs] = error
                continue
            stage = archive.Stage(op.output_count, _in_words(inputs), completed(codes[0].card).as_described)
            stages[op, inputs] = stage, shelves
            for code, shelf in zip(codes, shelves, strict=True):
                for kernel in shelf.kernels():
                    if (code, kernel) not in started:
                        started[code, kernel] = pool.submit(
                            compiler.cubin, kernel.source, code.architecture, code.is_ptx
                        )
        images: dict[tuple[Code, KernelSource], bytes] = {}
        errors: dict[tuple[Code, KernelSource], CompileError] = {}
        for number, (kernel_of, future) in enumerate(started.items()):
            progress("Compiling", number, len(started))
            try:
                images[kernel_of] = future.result()
            except CompileError as error:
                errors[kernel_of] = error
    finally:
        pool.shutdown(cancel_futures=True)
    for key, (_, shelves) in stages.items():
        for number, (code, shelf) in enumerate(zip(codes, shelves, strict=True)):
            kept = [plan for plan in shelf.specialised if all((code, each) in images for each in plan.kernels)]
            shelves[number] = shelf._replace(specialised=kept)
            failures.update((key, errors[code, each]) for each in shelves[number].kernels() if (code, each) in errors)
    return Built(stages, failures, images)


def _in_words(inputs: Descriptions) -> str:
    """As refusals.c gives a call's inputs, with a letter for each free size."""

    def size(dim: Dim) -> str:
        terms = [
            "*".join([*[str(factor)] * (factor != 1 or not symbols), *(letter(each.number) for each in symbols)])
            for symbols, factor in reversed(terms_of(dim))
        ]
        return "+".join(terms).replace("+-", "-")

    def letter(number: int) -> str:
        return string.ascii_lowercase[number % 26] + "'" * (number // 26)

    def tensor(each: Description) -> str:
        words = f" = ({', '.join(map(size, each.words))})" if each.words and each.dtype.kind == "i" else ""
        return f"{each.dtype}[{', '.join(map(size, each.shape))}]{words}"

    return ", ".join(tensor(each) for each in inputs if each)
