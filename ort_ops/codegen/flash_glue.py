"""Writes the functions that an attention kernel is given: its loads, its scores and its store."""

from collections.abc import Sequence
from dataclasses import replace

from ort_ops import dtypes
from ort_ops.codegen.body import Body, flag, is_one_access, start_of_run
from ort_ops.codegen.kernel import C_TYPES, Kernel, block
from ort_ops.codegen.pairs import in_pairs
from ort_ops.indexmap.index import Index, affine, bounded, constant_index, unrolled_axis
from ort_ops.indexmap.lazy import Lazy, Reader
from ort_ops.indexmap.nodes import BY_ITEM, BY_LANE, Node, make, reachable
from ort_ops.indexmap.scalar import Buffer, Call, Given, Load, Scalar, Word, below, both, call
from ort_ops.indexmap.sizes import is_free, pinned, prefer
from ort_ops.ops.attention import Problem
from ort_ops.schedule import gates
from ort_ops.schedule.card import aligned
from ort_ops.schedule.flash import Heads, chunk_columns, coordinate

_KEY, _SUM = "(key + step)", "scores[2 * i + l]"


def _function(name: str, parameters: str, lines: Sequence[str]) -> list[str]:
    return block(f"const auto {name} = [&]({parameters})", lines, ";")


class Operand:
    """The 16 bytes of queries, keys or values at `chunk` of a row. They are zeros unless `live`."""

    def __init__(self, heads: Heads, tensor: Lazy, is_queries: bool = False) -> None:
        self._heads, self._is_queries = heads, is_queries
        *_, length, size = tensor.shape
        size = self._size = pinned(size)
        first, lane = chunk_columns(size, heads.lanes)
        self._live, column = flag(f"live && chunk < {-(-size // heads.lanes)}"), first + lane
        if size % heads.lanes:
            self._live, column = both(self._live, below(column, size)), bounded(column, size)
        member = coordinate("at.member", heads.group) if is_queries else constant_index(0)
        self._row = coordinate("at.query" if is_queries else _KEY, length)
        self._in_order = replace(heads, group=1).flat("at", constant_index(0), self._row, length, column, size)
        self._value = Reader().read(tensor, heads.flat("at", member, self._row, length, column, size), self._live)

    @property
    def is_plain(self) -> bool:
        """Whether it is copied from memory as it is."""
        return self._first(self._value) is not None

    def is_all_of(self, buffer: Buffer) -> bool:
        """Whether the keys or values are that buffer's elements, each once and in their order."""
        heads, value = self._heads, self._value
        if not (isinstance(value, Load) and value.buffer is buffer and self.is_plain):
            return False
        return value.index is self._in_order and prefer(buffer.count == heads.units * heads.keys * self._size)

    def fetch(self, kernel: Kernel, name: str) -> list[str]:
        return _function(f"fetch_{name}", f"u8* to, {self._parameters}", self._fetch(kernel, self._value))

    def define(self, kernel: Kernel, name: str, cache: Buffer | None) -> list[str]:
        """As an `Operand` of flash.cuh."""
        lines, functions = [], [f"{each}_{name}" for each in ("fetch", "touch", "keep")]
        if cache is not None:
            body, first = (
                Body(kernel, 1, 1),
                start_of_run(make(Load, cache.dtype, cache, self._in_order, None), BY_LANE),
            )
            assert first is not None
            to, (live,) = self._address(kernel, body, cache, first), body.compute([self._live])
            lines = [*body.lines, f"if ({live}) *(uint4*)({to}) = *(const uint4*)from;"]
        return [
            *self.fetch(kernel, name),
            *_function(functions[1], self._parameters, self._touch(kernel)),
            *_function(functions[2], f"const u8* from, {self._parameters}", lines),
            f"const flash::Operand<{', '.join(f'decltype({each})' for each in functions)}>",
            f"    {name} = {{{', '.join(functions)}}};",
        ]

    @property
    def _parameters(self) -> str:
        return f"const Row& at, {'index_t key, u32 step, ' * (not self._is_queries)}u32 chunk, bool live"

    def read(self, kernel: Kernel, name: str) -> list[str]:
        body = Body(kernel, 1, self._heads.lanes)
        (text,) = body.compute([self._zeroed(self._value)])
        parameters = f"{C_TYPES[self._heads.dtype]}* values, const Row& at, index_t key, u32 chunk, bool live"
        return _function(name, parameters, ["constexpr u32 step = 0;", *body.lines, f"EACH_LANE values[l] = {text};"])

    def _fetch(self, kernel: Kernel, value: Scalar) -> list[str]:
        body = Body(kernel, 1, self._heads.lanes)
        if (first := self._first(value)) is not None:
            assert isinstance(value, Load) and value.when is not None
            (when,), source = body.compute([value.when]), self._address(kernel, body, value.buffer, first)
            return [*body.lines, f"copy_async<16>(to, {source}, (bool){when});"]
        if isinstance(value, Call) and value.function == "select" and self._copies(value):
            condition, then, otherwise = value.arguments
            (text,) = body.compute([condition])
            branches = block(f"if ({text})", self._fetch(kernel, then)) + block("else", self._fetch(kernel, otherwise))
            return [*body.lines, *branches]
        value = self._zeroed(value)
        if (paired := in_pairs(value, self._heads.lanes)) is not None:
            kernel.include("pairs")
            body, value = Body(kernel, 1, self._heads.lanes // 2), paired
        (text,), c_type = body.compute([value]), C_TYPES[value.dtype]
        stores = [f"{c_type} lanes[LANES];", f"EACH_LANE lanes[l] = {text};"]
        stores.append(f"store<LANES, 16>(({c_type}*)to, lanes);")
        # Only rows that are live compute anything: of a new cache, that is the new token's.
        return ["if (!live) return void(*(uint4*)to = {});"] * (not self._is_queries) + body.lines + stores

    def _touch(self, kernel: Kernel) -> list[str]:
        lines = []
        for load, first in self._copies(self._value):
            if load.when is not None and not any(isinstance(node, Load) for node in reachable(load.operands())):
                body = Body(kernel, 1, self._heads.lanes)
                (when,), source = body.compute([load.when]), self._address(kernel, body, load.buffer, first)
                lines += ["{", *body.lines, f"if ({when}) prefetch({source});", "}"]
        return lines

    def _copies(self, value: Scalar) -> list[tuple[Load, Index]]:
        """The loads that the value may be, and where each starts."""
        if isinstance(value, Call) and value.function == "select" and not value.arguments[0].varies:
            return [copy for branch in value.arguments[1:] for copy in self._copies(branch)]
        first = self._first(value)
        return [(value, first)] if isinstance(value, Load) and first is not None else []

    def _first(self, value: Scalar) -> Index | None:
        """Where the 16 bytes start, if one copy gets them."""
        if not isinstance(value, Load) or value.when is None or self._live not in reachable([value.when]):
            return None
        first = start_of_run(value, BY_LANE)
        return first if first is not None and is_one_access(value.buffer, first, self._heads.lanes) else None

    def _zeroed(self, value: Scalar) -> Scalar:
        return call(value.dtype, "select", self._live, value, make(Word, value.dtype, 0))

    def _address(self, kernel: Kernel, body: Body, buffer: Buffer, first: Index) -> str:
        kernel.covers(buffer.count)
        base = kernel.pointer(buffer.address, C_TYPES[buffer.dtype])
        row = next((atom for atom, _ in self._row.terms), None)
        rest = affine([term for term in first.terms if term[0] is not row], first.offset)
        stride = dict(first.terms).get(row) if row is not None else None
        if self._is_queries or stride is None or row in reachable([rest]):
            return f"{base} + {body.index(first)}"
        # With a constant stride, a thread's copies share one address, and have their steps in the instructions.
        steps = kernel.word(stride) if is_free(stride) else f"{pinned(stride)}ll"
        return f"{base} + (index_t)({body.index(rest)} + key * (index_t){steps}) + step * {steps}"


class Score:
    """The scores of two rows `i` and two keys `l`."""

    def __init__(self, heads: Heads, problem: Problem, by_twos: bool) -> None:
        """`by_twos`, an even number of keys lets two share a load."""
        self._heads = heads
        # A key past the end stands for the last.
        if by_twos and aligned(2, heads.keys):
            key = coordinate("pair", heads.keys // 2) * 2 + unrolled_axis("l", 2, BY_LANE)
        else:
            key = coordinate("least<index_t>(key + l, last)", heads.keys, BY_LANE)
        member = coordinate("rows[i].member", heads.group, BY_ITEM)
        query = coordinate("rows[i].query", heads.queries, BY_ITEM)
        given = self._given = make(Given, dtypes.FLOAT32, _SUM, BY_ITEM | BY_LANE)
        sums = Lazy(dtypes.FLOAT32, (*problem.queries.shape[:-1], heads.keys), lambda index, when: given)
        index = heads.flat("rows[0]", member, query, heads.queries, key, heads.keys)
        self._exact = gates.single(Reader().read(problem.scores(sums), index, None))
        self.parts = gates.take_apart(self._exact, given, _atoms(member, coordinate("rows[0].head", heads.heads)))
        self.is_linear = self.parts.rest is given
        self.is_scaled_product = self.is_linear and self.parts.gate is None
        used = set(reachable(self._gate_values()))
        self.gate_by_query = not used.isdisjoint(_atoms(query))
        self.gate_by_outer = not used.isdisjoint(_atoms(coordinate("rows[0].outer", heads.outer)))

    def exact(self, kernel: Kernel) -> list[str]:
        return self._change(kernel, "exact", self._exact)

    def open(self, kernel: Kernel) -> list[str]:
        return self._change(kernel, "open", self.parts.rest)

    def gate(self, kernel: Kernel) -> list[str]:
        body = Body(kernel, 2, 2)
        is_open, is_shut = body.compute(self._gate_values())
        last = f"EACH_ITEM EACH_LANE open[2 * i + l] = (bool){is_open}, shut[2 * i + l] = (bool){is_shut};"
        lines = [self._clamp(kernel), *body.lines, last]
        return _function("gate", "const Row* rows, index_t key, bool* open, bool* shut", lines)

    def _gate_values(self) -> list[Scalar]:
        return [] if self.parts.gate is None else [self.parts.gate.open, self.parts.gate.shut]

    def _change(self, kernel: Kernel, name: str, score: Scalar) -> list[str]:
        body, scored = Body(kernel, 2, 2), gates.dependants(score, [self._given])
        needed = [each for node in reachable([score]) if node in scored for each in node.operands()]
        body.compute([each for each in needed if isinstance(each, Scalar) and each not in scored])
        loads = len(body.lines)
        (text,) = body.compute([score])
        change = block("return [=](f32* scores)", [*body.lines[loads:], f"EACH_ITEM EACH_LANE {_SUM} = {text};"], ";")
        return _function(name, "const Row* rows, index_t key", [self._clamp(kernel), *body.lines[:loads], *change])

    def _clamp(self, kernel: Kernel) -> str:
        return f"const index_t last = {kernel.size(self._heads.keys - 1)}, pair = least(key, last) / 2;"


def store_function(kernel: Kernel, heads: Heads, problem: Problem, output: Buffer) -> list[str]:
    """A function that stores 16 bytes of a row of the result."""
    size, lanes, c_type = heads.value_size, heads.lanes, C_TYPES[heads.dtype]
    first, lane = chunk_columns(size, lanes)
    column = bounded(first + lane, size)
    member, query = coordinate("at.member", heads.group), coordinate("at.query", heads.queries)
    index = problem.offset(heads.flat("at", member, query, heads.queries, column, size))
    body = Body(kernel, 1, lanes)
    start = start_of_run(make(Load, heads.dtype, output, index, None), BY_LANE)
    kernel.covers(output.count)
    to = kernel.pointer(output.address, c_type)
    if start is not None and size % lanes == 0 and is_one_access(output, start, lanes):
        last = f"store<LANES, 16>({to} + {body.index(start)}, values);"
    else:
        last = f"EACH_LANE if (chunk * LANES + l < {size}) {to}[{body.index(index)}] = values[l];"
    return _function("store_chunk", f"const Row& at, u32 chunk, const {c_type}* values", [*body.lines, last])


def _atoms(*indices: Index) -> list[Node]:
    return [atom for index in indices for atom, _ in index.terms]
