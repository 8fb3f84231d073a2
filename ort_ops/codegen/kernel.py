"""Assembles the source and the arguments of one kernel from its parts."""

import functools
import hashlib
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Protocol

from ort_ops import dtypes
from ort_ops.dtypes import DType
from ort_ops.errors import CompileError
from ort_ops.indexmap.sizes import (
    Routine,
    Shape,
    Size,
    Traced,
    assume,
    log2_ceiling,
    maximum,
    reciprocal,
    total,
)
from ort_ops.schedule.card import THREADS

MAX_ARGUMENTS = 4000  # CUDA allows 32,764 bytes.
# Dead threads of the last block compute indices a little past the end, which must not wrap around either.
_NARROW_LIMIT = (1 << 31) - (1 << 20)


def _c_type(dtype: DType) -> str:
    if dtype in dtypes.FLOAT8S:
        return dtype.name.removeprefix("float8_")
    return "bf16" if dtype.name == "bfloat16" else f"{dtype.kind}{8 * dtype.itemsize}"


C_TYPES = dtypes.Table(_c_type)
# What a plain copy moves, by size in bytes, widest first.
UNIT_TYPES = {16: "uint4", 8: "u64", 4: "u32", 2: "u16", 1: "u8"}


@dataclass(frozen=True)
class Launch:
    """The kernel takes one structure of int64 words. A launch of no blocks does nothing."""

    name: str
    source: str
    blocks: Size
    threads: int
    shared_bytes: Size
    words: tuple[Size, ...]


class Device(Protocol):
    """What a schedule asks of the machine. Addresses are sizes too."""

    def output(self, position: int, dtype: DType, shape: Shape) -> Size: ...

    def scratch(self, size_bytes: Size) -> Size:
        """Memory that lasts until the operator's last kernel has run."""

    def mailbox(self) -> Size:
        """Two zeroed int64 words that a kernel can write, and `wait` returns."""

    def launch(self, launch: Launch) -> None: ...

    def call(self, routine: Routine, words: Sequence[Size]) -> None: ...

    def wait(self, until_mail: bool = False) -> tuple[Size, Size]:
        """Waits for all launches. With `until_mail`, it may end as soon as the mailbox's first word is not 0."""


@dataclass(frozen=True)
class Divisor:
    """Stands for the three words of the C structure of that name."""

    value: Size


class Kernel:
    """Each part has its own range of blocks, and sees its number within that range as `block`.

    No size is written into the source, so that a new shape rarely needs a new kernel.
    `resident` is how many blocks a multiprocessor must have registers for. A kernel that `prefetches` calls
    `await_inputs` itself. From sm_90, each `cluster` blocks can run together, and reach each other's shared memory.
    """

    def __init__(
        self, threads: int = THREADS, resident: int | None = None, prefetches: bool = False, cluster: int = 1
    ) -> None:
        self._threads, self._prefetches, self._cluster = threads, prefetches, cluster
        self._constants = ""
        self._bounds = "THREADS" if resident is None else f"THREADS, {resident}"
        self._entries: list[Size | Divisor] = []
        self._length = 0
        self._places: dict[tuple[bool, int], int] = {}
        self._reach: Size = 0
        self._shared_bytes: Size = 0
        self._parts: list[tuple[Size, str]] = []
        self._schedules: list[str] = []
        self._helpers = ["memory"]

    def word(self, size: Size) -> str:
        return f"words[{self._place(size)}]"

    def size(self, size: Size) -> str:
        return f"(index_t){self.word(size)}"

    def pointer(self, address: Size, c_type: str) -> str:
        return f"pointer<{c_type}>({self.word(address)})"

    def divisor(self, value: Size) -> str:
        return f"((const Divisor&)words[{self._place(Divisor(value))}])"

    def structure(self, c_type: str, fields: Sequence[Size | Divisor]) -> str:
        """A reference to a C structure of int64 words and divisors, or to the first of an array of them."""
        return f"((const {c_type}&)words[{self._append(fields or [0])}])"

    def include(self, *headers: str) -> None:
        """Asks for headers that a schedule's own header needs."""
        self._helpers += [header for header in headers if header not in self._helpers]

    def define(self, lines: Sequence[str]) -> None:
        """Constants that its headers need."""
        self._constants += "".join(f"{line}\n" for line in lines)

    def covers(self, bound: Size) -> None:
        """Asks that `index_t` hold `bound`."""
        self._reach = maximum(self._reach, bound)

    def add(self, schedule: str, blocks: Size, lines: Sequence[str], shared_bytes: Size = 0) -> None:
        self._parts.append((blocks, "\n".join(lines)))
        self._shared_bytes = maximum(self._shared_bytes, shared_bytes)
        if schedule not in self._schedules:
            self._schedules.append(schedule)

    def launch(self, device: Device) -> None:
        if self._parts:
            device.launch(self.assemble())

    def assemble(self) -> Launch:
        body = "const i64* words = arguments.words;\nu32 block = blockIdx.x;\n"
        body += "" if self._prefetches else "let_next_start();\nawait_inputs();\n"
        for blocks, text in self._parts[:-1]:
            count = f"(u32){self.word(blocks)}"
            body += f"if (block < {count}) {{\n{_indented(text)}\n  return;\n}}\nblock -= {count};\n"
        body += self._parts[-1][1]
        if self._length > MAX_ARGUMENTS:
            raise CompileError(f"the kernel would have more than {MAX_ARGUMENTS} arguments.")
        bits = 32 if assume(self._reach < _NARROW_LIMIT) else 64
        name = "_".join([*self._schedules, hashlib.sha256((self._constants + body).encode()).hexdigest()[:8]])
        cluster = f"__cluster_dims__({self._cluster}) " if self._cluster > 1 else ""
        source = "\n".join(
            [
                _header("scalar"),
                f"typedef u{bits} index_t;\nconstexpr u32 THREADS = {self._threads};\n{self._constants}",
                *map(_header, [*self._helpers, *self._schedules]),
                f"struct Arguments {{ i64 words[{self._length}]; }};\n",
                f'extern "C" __global__ void {cluster}__launch_bounds__({self._bounds}) {name}('
                f"const __grid_constant__ Arguments arguments) {{\n{_indented(body)}\n}}\n",
            ]
        )
        words: list[Size] = []
        for entry in self._entries:
            if isinstance(entry, Divisor):
                divisor = maximum(entry.value, 1)  # It is 0 only for a tensor of which nothing is read.
                words += [entry.value, reciprocal(divisor, bits), log2_ceiling(divisor)]
            else:
                words.append(entry)
        blocks = total(blocks for blocks, _ in self._parts)
        return Launch(name, source, blocks, self._threads, self._shared_bytes, tuple(words))

    def _place(self, entry: Size | Divisor) -> int:
        size = entry.value if isinstance(entry, Divisor) else entry
        if not isinstance(size, Traced):
            return self._append([entry])
        key = (isinstance(entry, Divisor), size.register)
        if key not in self._places:
            self._places[key] = self._append([entry])
        return self._places[key]

    def _append(self, entries: Sequence[Size | Divisor]) -> int:
        place = self._length
        self._entries += entries
        self._length += sum(3 if isinstance(entry, Divisor) else 1 for entry in entries)
        return place


def block(head: str, lines: Sequence[str], tail: str = "") -> list[str]:
    return [f"{head} {{", *("  " + line for line in lines), "}" + tail]


def _indented(text: str) -> str:
    return textwrap.indent(text, "  ")


@functools.cache
def _header(name: str) -> str:
    return (resources.files(__package__) / "kernels" / f"{name}.cuh").read_text(encoding="utf-8")
