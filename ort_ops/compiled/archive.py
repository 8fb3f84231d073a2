"""Writes what follows the runtime in a compiled library. runtime/bridge/archive.c reads it, as docs/format.md says."""

import os
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ort_ops.compiled.cards import Code
from ort_ops.plan.complete import Refusal
from ort_ops.plan.program import KernelSource, Plan

VERSION = 1
TRAILER = struct.Struct("<QQQ8s")
"""The size of the archive in bytes, the CRC-32 of all before this, the version, and `MAGIC`."""
MAGIC = b"ort_ops\0"
_SAMPLES, _SAMPLE_BYTES = 256, 64 << 10  # As in archive.h.


class Stage(NamedTuple):
    output_count: int
    takes: str
    as_described: Plan


class Operator(NamedTuple):
    """Of one node. Only an engine has a table, and any other has one stage. Messages call a stage by its label."""

    name: str
    input_kinds: Sequence[int]
    output_types: Sequence[int]
    stages: Sequence[int]
    labels: Sequence[str]
    table: Sequence[int]


class Shelf(NamedTuple):
    specialised: Sequence[Plan]
    general: Sequence[Plan]
    refusals: Sequence[Refusal]

    def kernels(self) -> list[KernelSource]:
        plans = (*self.specialised, *self.general, *(refusal.plan for refusal in self.refusals))
        return [kernel for plan in plans for kernel in plan.kernels]


class Card(NamedTuple):
    code: Code
    images: Mapping[KernelSource, bytes]
    shelves: Sequence[Shelf]
    """One for each stage."""


def contents(cuda_version: int, stages: Sequence[Stage], operators: Sequence[Operator], cards: Sequence[Card]) -> bytes:
    """All that does not depend on the model's files."""
    parts = map(_stage, stages), map(_operator, operators), map(_card, cards)
    return _words(cuda_version) + b"".join(map(_list, parts))


def fingerprint(path: Path) -> bytes:
    """The size and the CRC-32 of a file, of which at most 16 MiB are read. Zeros if it is not there."""
    size_bytes, checksum = path.stat().st_size if path.exists() else 0, 0
    with open(path if size_bytes else os.devnull, "rb") as file:
        for start in range(0, size_bytes, max(-(-size_bytes // _SAMPLES), _SAMPLE_BYTES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return _words(size_bytes, checksum)


def head(domain: str, model: Path, weights: Path) -> bytes:
    return _text(domain) + fingerprint(model) + fingerprint(weights)


def sealed(runtime: bytes, archive: bytes, version: int = VERSION) -> bytes:
    """The whole library. An archive is a head, and then the contents."""
    return runtime + archive + TRAILER.pack(len(archive), zlib.crc32(runtime + archive), version, MAGIC)


def _stage(stage: Stage) -> bytes:
    return _words(stage.output_count) + _text(stage.takes) + _list([stage.as_described.encode(())])


def _operator(operator: Operator) -> bytes:
    lists = b"".join(map(_numbers, (operator.input_kinds, operator.output_types, operator.stages)))
    return _text(operator.name) + lists + _list(map(_text, operator.labels)) + _numbers(operator.table)


def _card(card: Card) -> bytes:
    numbers = {kernel: number for number, kernel in enumerate(card.images)}

    def plans(each: Iterable[Plan]) -> bytes:
        return _list(plan.encode([numbers[kernel] for kernel in plan.kernels]) for plan in each)

    parts = [
        _words(card.code.architecture, card.code.is_ptx, card.code.card.shared_bytes),
        _list(_text(kernel.name) for kernel in card.images),
        _list(map(_text, card.images.values())),
    ]
    for shelf in card.shelves:
        parts += [plans([*shelf.specialised, *shelf.general]), _words(len(shelf.specialised))]
        parts += [plans(each.plan for each in shelf.refusals), _list(_text(each.message) for each in shelf.refusals)]
    return b"".join(parts)


def _words(*words: int) -> bytes:
    return struct.pack(f"<{len(words)}q", *words)


def _numbers(words: Sequence[int]) -> bytes:
    return _words(len(words), *words)


def _list(items: Iterable[bytes]) -> bytes:
    parts = list(items)
    return _words(len(parts)) + b"".join(parts)


def _text(text: str | bytes) -> bytes:
    content = text if isinstance(text, bytes) else text.replace("\0", " ").encode(errors="replace")
    return _words(len(content)) + content + bytes(8 - len(content) % 8)
