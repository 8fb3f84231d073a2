"""Workloads of one operator each: the stored list, a seeded random sweep and a ladder of sizes."""

import dataclasses
import itertools
import json
import math
import random
from collections.abc import Callable
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"

ITEM_BYTES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "float16": 2,
    "bfloat16": 2,
    "int32": 4,
    "float32": 4,
    "int64": 8,
    "float64": 8,
}
OPERATORS = ("cast", "tile", "split", "one_hot", "where_index")
SWEEP_BYTES = (100_000_000, 300_000_000)

_PRIMES = (127, 251, 509, 1009, 4099, 8191, 10007, 50021, 65537, 1000003)
_DENSITIES = (0.0, 0.001, 0.01, 0.1, 0.3, 0.5, 0.9, 1.0)

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    op: str
    dtype: str
    shape: Shape
    to: str = ""
    repeats: Shape = ()
    axis: int = -1
    sections: Shape = ()
    depth: int = 0
    density: float = 0.0
    transposed: bool = False  # NonZero's [rank, count] layout

    @property
    def output_dtype(self) -> str:
        return "int64" if self.op == "where_index" else self.to or self.dtype

    def output_shapes(self) -> list[Shape]:
        """For WhereIndex, at the expected count."""
        shape = self.shape
        match self.op:
            case "tile":
                return [tuple(size * count for size, count in zip(shape, self.repeats, strict=True))]
            case "split":
                axis = self.axis % len(shape)
                return [(*shape[:axis], size, *shape[axis + 1 :]) for size in self.sections]
            case "one_hot":
                axis = self.axis % (len(shape) + 1)
                return [(*shape[:axis], self.depth, *shape[axis:])]
            case "where_index":
                count = round(math.prod(shape) * self.density)
                return [(len(shape), count) if self.transposed else (count, len(shape))]
        return [shape]

    def traffic_bytes(self) -> int:
        written = sum(map(math.prod, self.output_shapes())) * ITEM_BYTES[self.output_dtype]
        return math.prod(self.shape) * ITEM_BYTES[self.dtype] + written

    def summary(self) -> str:
        """The parameters on one short line."""
        match self.op:
            case "tile":
                detail = f"by {_compact(self.repeats)}"
            case "split" if len(self.sections) <= 4:
                detail = f"axis {self.axis} into {_compact(self.sections)}"
            case "split":
                sizes = "..".join(map(str, sorted({min(self.sections), max(self.sections)})))
                detail = f"axis {self.axis} into {len(self.sections)} of {sizes}"
            case "one_hot":
                detail = f"depth {self.depth} axis {self.axis} to {self.to}"
            case "where_index":
                detail = f"density {self.density:g}{' transposed' if self.transposed else ''}"
            case _:
                detail = f"to {self.to}"
        return f"{self.dtype}{_compact(self.shape)} {detail}"


def stored() -> list[Workload]:
    workloads = []
    for entry in json.loads((DATA / "workloads.json").read_text()):
        if count := entry.pop("num", None):
            entry["sections"] = [entry["shape"][entry["axis"]] // count] * count
        entry |= {key: tuple(value) for key, value in entry.items() if isinstance(value, list)}
        workloads.append(Workload(**entry))
    return workloads


def sweep(count: int, seed: int) -> list[Workload]:
    """Random workloads whose traffic is within SWEEP_BYTES. A larger count keeps the earlier ones."""
    draw = random.Random(seed)
    workloads = []
    for number, op in zip(range(count), itertools.cycle(OPERATORS)):
        workload = _DRAW[op](draw)
        while not SWEEP_BYTES[0] <= workload.traffic_bytes() <= SWEEP_BYTES[1]:
            workload = _DRAW[op](draw)
        workloads.append(dataclasses.replace(workload, name=f"{op}-{number:03}"))
    return workloads


def ladder() -> list[Workload]:
    """Each operator from 1 KB to 1 GB of traffic in steps of four, on types that stock ORT runs on CUDA."""
    families = [
        Workload("", "cast", "float32", (16,), to="float16"),
        Workload("", "tile", "float32", (8,), repeats=(1, 3)),
        Workload("", "split", "float32", (32,), axis=1, sections=(16, 8, 8)),
        Workload("", "one_hot", "int64", (1,), depth=30, to="float32"),
        Workload("", "where_index", "float32", (20,), density=0.1, transposed=True),
    ]
    workloads = []
    for family, power in itertools.product(families, range(10, 31, 2)):
        row_bytes = dataclasses.replace(family, shape=(1, *family.shape)).traffic_bytes()
        name = f"{family.op}-{2 ** (power % 10)}{'KMG'[power // 10 - 1]}B"
        workloads.append(dataclasses.replace(family, name=name, shape=(2**power // row_bytes, *family.shape)))
    return workloads


def _compact(sizes: Shape) -> str:
    return f"[{','.join(map(str, sizes))}]"


def _extent(draw: random.Random) -> int:
    # Narrow extents get their own share: a uniform draw would seldom give the 1 to 8 that are hardest.
    return draw.choice([draw.randint(1, 8), draw.randint(1, 100), draw.randint(1, 100), draw.choice(_PRIMES)])


def _shape(draw: random.Random, rank: int, bytes_per_element: float) -> Shape:
    """Drawn extents, and one axis that is as long as the traffic needs. That is not the last, if there are others."""
    extents = [_extent(draw) for _ in range(rank - 1)]
    length = int(draw.uniform(*SWEEP_BYTES) / bytes_per_element / math.prod(extents))
    extents.insert(draw.randrange(max(rank - 1, 1)), length)
    return tuple(extents)


def _dtype(draw: random.Random, unlike: str = "") -> str:
    return draw.choice([name for name in ITEM_BYTES if name != unlike])


def _cast(draw: random.Random) -> Workload:
    dtype = _dtype(draw)
    to = _dtype(draw, unlike=dtype)
    return Workload("", "cast", dtype, _shape(draw, draw.randint(1, 4), ITEM_BYTES[dtype] + ITEM_BYTES[to]), to=to)


def _tile(draw: random.Random) -> Workload:
    dtype, repeats = _dtype(draw), [1] * draw.randint(2, 4)
    for axis in draw.sample(range(len(repeats)), draw.randint(1, 2)):
        repeats[axis] = draw.choice([2, 3, 4, draw.randint(2, 16), draw.randint(2, 100)])
    shape = _shape(draw, len(repeats), ITEM_BYTES[dtype] * (1 + math.prod(repeats)))
    return Workload("", "tile", dtype, shape, repeats=tuple(repeats))


def _split(draw: random.Random) -> Workload:
    dtype, widest = _dtype(draw), _extent(draw)
    count = round(2 * 100 ** draw.random())
    equal = draw.random() < 0.5
    sections = tuple(widest if equal else draw.randint(1, widest) for _ in range(count))
    others = _shape(draw, draw.randint(1, 3), 2 * ITEM_BYTES[dtype] * sum(sections))
    axis = draw.randint(0, len(others))
    return Workload("", "split", dtype, (*others[:axis], sum(sections), *others[axis:]), axis=axis, sections=sections)


def _one_hot(draw: random.Random) -> Workload:
    dtype, depth = draw.choice(["int32", "int64"]), _extent(draw)
    to = _dtype(draw, unlike="bfloat16")  # ONNX's OneHot has no bfloat16.
    shape = _shape(draw, draw.randint(1, 3), ITEM_BYTES[dtype] + depth * ITEM_BYTES[to])
    return Workload("", "one_hot", dtype, shape, to=to, depth=depth, axis=draw.randint(0, len(shape)))


def _where_index(draw: random.Random) -> Workload:
    dtype, rank, density = _dtype(draw), draw.randint(1, 4), draw.choice(_DENSITIES)
    shape = _shape(draw, rank, ITEM_BYTES[dtype] + density * rank * ITEM_BYTES["int64"])
    return Workload("", "where_index", dtype, shape, density=density, transposed=draw.random() < 0.5)


_DRAW: dict[str, Callable[[random.Random], Workload]] = dict(
    zip(OPERATORS, (_cast, _tile, _split, _one_hot, _where_index), strict=True)
)
