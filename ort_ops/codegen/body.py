"""Writes expressions as C: one statement a node, computed once for all the items and lanes that share it."""

from collections.abc import Sequence

from ort_ops import dtypes
from ort_ops.codegen.kernel import C_TYPES, Kernel
from ort_ops.indexmap.index import Axis, Bounded, Digit, Index, affine
from ort_ops.indexmap.nodes import BY_ITEM, BY_LANE, Node, make, reachable
from ort_ops.indexmap.scalar import Argument, Below, Buffer, Call, Flag, Fold, Given, Load, Position, Scalar, Word
from ort_ops.indexmap.sizes import Size, is_free, is_literal, pinned, prefer
from ort_ops.schedule.card import VECTOR_BYTES, aligned
from ort_ops.schedule.parts import lane_index

_CONVERSIONS = ("cast", "cast_unsaturated", "convert")


def flag(text: str, variation: int = 0) -> Scalar:
    return make(Flag, text, variation)


class Body:
    """The statements of one thread, which has `items` vectors `i` of `lanes` elements `l`."""

    def __init__(self, kernel: Kernel, items: int, lanes: int) -> None:
        self._kernel, self._items, self._lanes = kernel, items, lanes
        self._texts: dict[Node, str] = {}
        self.lines = [f"constexpr u32 ITEMS = {items}, LANES = {lanes};"]

    def compute(self, values: Sequence[Scalar]) -> list[str]:
        """Adds what the values need. Returns expressions for them, valid within loops over `i` and `l`."""
        self._emit_all(values)
        return [self._texts[value] for value in values]

    def index(self, index: Index) -> str:
        """`compute`, for an index."""
        self._emit_all([index])
        return self._index(index)

    def provide(self, value: Scalar, text: str) -> None:
        """Takes note of a value that the caller has computed."""
        self._texts[value] = text

    def store(self, buffer: Buffer, index: Index, value: Scalar, when: Scalar, streaming: bool = False) -> None:
        """Stores each item's lanes, which are consecutive from `index`."""
        text, condition = self.compute([value, when])
        self._emit_all([index])
        self._kernel.covers(buffer.count)
        c_type = C_TYPES[buffer.dtype]
        to = f"{self._kernel.pointer(buffer.address, c_type)} + {self._index(index)}"
        self.lines += [
            f"EACH_ITEM if ({condition}) {{",
            f"  {c_type} lanes[LANES];",
            f"  EACH_LANE lanes[l] = {text};",
            f"  store{'_streaming' * streaming}<LANES, {_access_bytes(buffer, index, self._lanes)}>({to}, lanes);",
            "}",
        ]

    def _emit_all(self, roots: Sequence[Node]) -> None:
        for node in reachable(roots):
            if node not in self._texts and not isinstance(node, Index):
                self._texts[node] = self._emit(node)

    def _emit(self, node: Node) -> str:
        kernel, texts = self._kernel, self._texts
        match node:
            case Axis() | Given():
                return node.text
            case Flag():
                return f"truth({node.text})"
            case Word():
                bits = kernel.word(node.bits.word) if isinstance(node.bits, Argument) else f"{node.bits % 2**64:#x}ull"
                return f"from_bits<{C_TYPES[node.dtype]}>({bits})"
            case Digit():
                kernel.covers(node.number.high)
                text = self._index(node.number)
                if not prefer(node.divisor == 1):
                    text = self._divided(node, text, "quotient", node.divisor)
                return self._define(node, self._divided(node, text, "remainder", node.extent) if node.wraps else text)
            case Bounded():
                value = node.value
                return self._define(node, self._index(value) if isinstance(value, Index) else texts[value])
            case Position():
                kernel.covers(node.index.high)
                return self._define(node, self._index(node.index))
            case Below():
                kernel.covers(node.index.high)
                kernel.covers(node.bound)
                return self._define(node, f"truth({self._index(node.index)} < {kernel.size(node.bound)})")
            case Call() if half := _half_arithmetic(node):
                return self._define(node, f"op::{half[0]}({', '.join(texts[x] for x in half[1])})")
            case Call():
                to = f"<{C_TYPES[node.dtype]}>" if node.function in _CONVERSIONS else ""
                return self._define(node, f"op::{node.function}{to}({', '.join(texts[x] for x in node.arguments)})")
            case Fold():
                return self._define(node, f"at.fold_across<Fold_{node.function}>({self.fold_own(node)})")
            case Load():
                return self._load(node)
        raise AssertionError(node)

    def fold_own(self, fold: Fold) -> str:
        """The thread's own share of a fold whose value has been computed."""
        values = f"[&](u32 i, u32 l) {{ return {self._texts[fold.value]}; }}"
        return f"at.fold_own<Fold_{fold.function}, LANES>({values})"

    def _divided(self, digit: Digit, number: str, method: str, divisor: Size) -> str:
        if digit.number is lane_index(self._lanes) and not is_free(divisor):
            # The compiler knows each lane's digit, and so which lanes share a load.
            return f"({number} {'/' if method == 'quotient' else '%'} {pinned(divisor)}u)"
        self._kernel.covers(divisor)
        return f"{self._kernel.divisor(divisor)}.{method}({number})"

    def _load(self, load: Load) -> str:
        c_type, buffer = C_TYPES[load.dtype], load.buffer
        self._kernel.covers(buffer.count)
        base = self._kernel.pointer(buffer.address, c_type)
        when = "true" if load.when is None else f"(bool){self._texts[load.when]}"
        name = self._name()
        for along, count in [(BY_LANE, self._lanes), (BY_ITEM, self._items)]:
            first = start_of_run(load, along)
            if first is None:
                continue
            across = load.varies & ~along
            outer, inner = ("[i]", "[l]") if along == BY_LANE else ("[l]", "[i]")
            run = name + (outer if across else "")
            size = _access_bytes(buffer, first, count)
            self.lines += [
                f"{c_type} {name}{_dimensions(across)}[{count}];",
                f"{_loops(across)}load<{count}, {size}>({run}, {base} + {self._index(first)}, {when});",
            ]
            return run + inner
        return self._define(load, f"load_one({base} + {self._index(load.index)}, {when})")

    def _index(self, index: Index) -> str:
        terms = [
            self._texts[atom] if is_literal(weight, 1) else f"{self._texts[atom]} * {self._kernel.size(weight)}"
            for atom, weight in index.terms
        ]
        if not is_literal(index.offset, 0):
            terms.append(self._kernel.size(index.offset))
        return f"(index_t)({' + '.join(terms) or 0})"

    def _define(self, node: Node, expression: str) -> str:
        name = self._name()
        c_type = C_TYPES[node.dtype] if isinstance(node, Scalar) else "index_t"
        if not node.varies:
            self.lines.append(f"const {c_type} {name} = {expression};")
            return name
        element = name + ("[i]" if node.varies & BY_ITEM else "") + ("[l]" if node.varies & BY_LANE else "")
        self.lines.append(f"{c_type} {name}{_dimensions(node.varies)}; {_loops(node.varies)}{element} = {expression};")
        return element

    def _name(self) -> str:
        return f"v{len(self._texts)}"


def _half_arithmetic(call: Call) -> tuple[str, list[Scalar]] | None:
    """The function and float16 operands that give `call` in one instruction, if it only rounds their float32 result.

    The bits are the same, since float32 has more than twice the digits.
    """
    wide = call.arguments[0]
    if (call.function, call.dtype) != ("convert", dtypes.FLOAT16) or wide.dtype != dtypes.FLOAT32:
        return None
    if not isinstance(wide, Call) or wide.function not in ("add", "subtract", "multiply"):
        return None
    sources = [x.arguments[0] for x in wide.arguments if isinstance(x, Call) and x.function == "convert"]
    return (wide.function, sources) if [x.dtype for x in sources] == [dtypes.FLOAT16] * 2 else None


def start_of_run(load: Load, along: int) -> Index | None:
    """The first index of the consecutive elements that the lanes, or the items, load under one condition."""
    varying = [(atom, weight) for atom, weight in load.index.terms if atom.varies & along]
    if len(varying) != 1 or (load.when is not None and load.when.varies & along):
        return None
    atom, weight = varying[0]
    if not (isinstance(atom, Axis) and atom.unrolled and prefer(weight == 1)):
        return None
    return affine((term for term in load.index.terms if term[0] is not atom), load.index.offset)


def is_one_access(buffer: Buffer, first: Index, count: int) -> bool:
    return _access_bytes(buffer, first, count) == count * buffer.dtype.itemsize


def _access_bytes(buffer: Buffer, first: Index, count: int) -> int:
    """The size of the accesses to `count` elements from `first`: the widest, or else one element."""
    itemsize = buffer.dtype.itemsize
    size = min(count * itemsize, VECTOR_BYTES)
    steps = [first.offset, *(weight for _, weight in first.terms)]
    return (
        size if size == itemsize or (aligned(size // itemsize, *steps) and aligned(size, buffer.address)) else itemsize
    )


def _dimensions(varies: int) -> str:
    return ("[ITEMS]" if varies & BY_ITEM else "") + ("[LANES]" if varies & BY_LANE else "")


def _loops(varies: int) -> str:
    return ("EACH_ITEM " if varies & BY_ITEM else "") + ("EACH_LANE " if varies & BY_LANE else "")
