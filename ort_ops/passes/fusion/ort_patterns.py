"""Finds the nodes that ORT's CUDA optimiser, which runs after our passes, would fuse or fold.

A file leaves them all to it, since its products, attention and convolutions stay stock. Engines leave only one kind.
The matches are looser than ORT's own. A node that is left needlessly costs a little speed, and never a result.
"""

from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.graph.patterns import ABSENT, ANY, FIXED, SCALAR, Match, Pattern, maybe, op
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import attribute, operator

_ARITHMETIC = "Add|Mul|Div|Pow|Cast"
_ACTIVATIONS = "Relu|Clip|Sigmoid|Tanh|LeakyRelu|HardSigmoid"
_NORMS = "LayerNormalization|SimplifiedLayerNormalization"
_MASK_STEPS = ("Mul", "Sub", "Cast", "Unsqueeze", "Expand", "Reshape", "Equal", "Slice")
# No pattern has more nodes in a row, or more readers of one value.
_REACH = 8


def left_to_ort(model: ir.Model, facts: Facts) -> dict[ir.Node, str]:
    """The nodes that must stay for ORT to find its patterns, each with the reason."""
    left: dict[ir.Node, str] = {}
    for node in editing.all_nodes(model.graph):
        if all(facts[value].fixed for value in node.outputs):
            left[node] = "ONNX Runtime folds it into a constant"
            continue
        for result, members in _fusions(node, facts):
            left |= {member: f"ONNX Runtime fuses it into {result}" for member in members if member not in left}
    return left


def quantised_products(model: ir.Model, facts: Facts) -> dict[ir.Node, str]:
    """Those that ORT makes a MatMulNBits of, which never writes the weight out."""
    matches = (_QUANTISED_PRODUCT.find(node, facts) for node in editing.all_nodes(model.graph))
    return {node: "ONNX Runtime fuses it into a quantised operator" for m in matches if m for node in m.nodes}


def _fusions(node: ir.Node, facts: Facts) -> Iterator[tuple[str, Iterable[ir.Node]]]:
    """Those that end in `node`, each with its nodes."""
    if any(operator(maker) == "DequantizeLinear" for maker in _makers(node.inputs)):
        yield "a quantised operator", [node]
    if operator(node) == "QuantizeLinear":
        yield "a quantised operator", _makers(node.inputs[:1])
    for result, pattern in (entry for entry in _PATTERNS if node.op_type in (entry[1].ends or ())):
        if (match := pattern.find(node, facts, lambda value: _count_readers(value) == 1)) and len(match.nodes) > 1:
            yield result, [*match.nodes, *(_masks_and_indices(match) if result == "Attention" else ())]


def _count_readers(value: ir.Value) -> int:
    """Those that read its elements: ORT's patterns get by a Shape node."""
    count = editing.use_count(value)
    return count if count > _REACH else sum(use.node.op_type != "Shape" for use in value.uses())


def _makers(values: Iterable[ir.Value | None]) -> list[ir.Node]:
    return [node for value in values if value is not None and (node := value.producer()) is not None]


def _inputs(value: ir.Value) -> list[ir.Value | None]:
    return [each for node in _makers([value]) for each in node.inputs]


def _with_rank(pattern: Pattern, rank: int) -> Pattern:
    return pattern.where(lambda value, match: match.facts.rank(value) == rank)


def _residual(readers: int) -> Pattern:
    """The sum in front of a norm, with its biases. ORT keeps it only if it has no more readers than the norm has."""
    term = op("Add", maybe("Cast"), FIXED).private() | ANY
    total = _with_rank(op("Add", term, term), 3).where(lambda value, match: _count_readers(value) <= readers)
    return total.where(lambda value, match: len({match.facts[each].guess for each in _inputs(value)}) == 1)


def _spelled_norm(x: Pattern) -> Pattern:
    spread = op("Pow|Mul", maybe("Cast", x)) >> op("ReduceMean") >> maybe("Add") >> op("Sqrt")
    divided = op("Div", maybe("Cast", maybe("Sub")), spread.private())
    return divided >> maybe("Cast") >> maybe("Mul") >> maybe("Cast") >> maybe("Mul")


def _gated(gates: str, x: Pattern, factor: Pattern) -> Pattern:
    """`factor * f(x)`, where f is one of the `gates` amid arithmetic with constants."""
    gate = op(gates, maybe(_ARITHMETIC, x, FIXED | ABSENT | maybe("Mul", x, FIXED), times=_REACH))
    return op("Mul", factor, (gate >> maybe(_ARITHMETIC, FIXED | ABSENT, times=_REACH)).private())


def _folds_into_product(value: ir.Value, match: Match) -> bool:
    """Whether its Transpose swaps the matrix axes, moves the first axis in among them, or both."""
    last = (match.facts.rank(value) or 0) - 1
    perm = list(attribute(_makers([value])[0], "perm", range(last, -1, -1)))
    return perm in ([*range(last - 1), last, last - 1], [*range(1, last), 0, last], [*range(1, last), last, 0])


def _is_softmax_bias(value: ir.Value, match: Match) -> bool:
    """ORT's kernel takes a bias that is broadcast along leading axes, or along those just before the last.

    It compares sizes by name. Where only equal names of two inputs would tell it so, a region does the same work, but
    not in float16: see `softmax_names`.
    """
    proven = [dims for each in _inputs(value) if (dims := match.facts[each].dims) is not None]
    declared = [
        tuple(dim if isinstance(dim, int) else dim.value or object() for dim in each.shape)
        for each in _inputs(value)
        if each is not None and each.shape is not None and each.dtype == ir.DataType.FLOAT16
    ]
    return _fits_bias_softmax(proven) or _fits_bias_softmax(declared)


def _fits_bias_softmax(shapes: Sequence[tuple[object, ...]]) -> bool:
    if len(shapes) != 2:
        return False
    first, second = ((1,) * (max(map(len, shapes)) - len(dims)) + dims for dims in shapes)
    pairs = [pair for pair in zip(first, second, strict=True) if pair != (1, 1)]
    # ORT may know two leading sizes to be equal that we do not, so only a 1 tells that an axis is broadcast.
    shared = [1 not in pair for pair in pairs[:-1]]
    return bool(pairs) and pairs[-1][0] == pairs[-1][1] and shared in (sorted(shared), sorted(shared, reverse=True))


def _has_bias_last(value: ir.Value, match: Match) -> bool:
    """ORT's attention looks for it in the second place only."""
    return "MatMul" in map(operator, _makers(_inputs(value)[:1]))


def _attention() -> Pattern:
    """That of BERT, DistilBERT and GPT-2: biased projections of one input, and a plain mask."""
    lookup = op("Gather")
    embeddings = _with_rank(op("Add", lookup | op("Add", lookup, lookup | ANY).private(), lookup | ANY), 3)
    x = (maybe("Reshape", op(_NORMS, embeddings | ANY)) | ANY).named("x")
    biased = op("Add", op("MatMul", x)).where(_has_bias_last)
    heads = op("Transpose", op("Reshape", biased | op("Split", op("Reshape", op("Gemm", x)))))
    heads = maybe("Div|Mul|Transpose", op("Concat", ANY, heads) | heads)
    scaled = maybe("Div|Mul", op("MatMul", heads, heads))
    mask = ANY.where(_is_plain_mask)
    scores = op("Where", mask.named("kept"), scaled) | op("Where", mask.named("kept"), ANY, scaled) | scaled
    weights = op("Softmax", maybe("Add", scores, mask.named("added")))
    joined = weights >> op("MatMul", heads) >> maybe("Transpose") >> maybe("Reshape", times=2)
    return joined >> maybe("MatMul|Gemm") >> maybe("Reshape") >> maybe("Add", times=2)


def _mask_steps(values: Iterable[ir.Value | None]) -> list[ir.Node]:
    """The nodes that make `values` from a mask or from indices."""
    found: dict[ir.Node, None] = {}
    pending = _makers(values)
    while pending and len(found) < 2 * _REACH:
        if (node := pending.pop()).op_type in _MASK_STEPS and node not in found:
            found[node] = None
            pending += _makers(node.inputs[:3])
    return list(found)


def _is_plain_mask(value: ir.Value, match: Match) -> bool:
    steps = _mask_steps([value])
    sources = _makers([value, *(each for node in steps for each in node.inputs)])
    # ORT knows the additive mask only as it was written before opset 13.
    is_modern = any(node.op_type == "Unsqueeze" and "axes" not in node.attributes for node in steps)
    return not is_modern and not any(node.op_type in ("Where", "And") for node in sources)


def _masks_and_indices(match: Match) -> list[ir.Node]:
    indices = [value for node in match.nodes if node.op_type == "Gather" for value in node.inputs]
    return [*_mask_steps(map(match.values.get, ("kept", "added"))), *_mask_steps(indices)]


_X = ANY.named("x")
_BIASED_X = (op("Add", ANY, FIXED) | ANY).named("x")
_GELU = _gated("Erf|Tanh", _BIASED_X, _BIASED_X | op(_ARITHMETIC, _BIASED_X, FIXED | ABSENT))
_TRANSPOSED = maybe("Cast", op("Transpose").where(_folds_into_product)) | ANY
_SCALED = maybe("Mul|Div", _TRANSPOSED, SCALAR)
_PRODUCT = (op("MatMul") | op("Gemm", ANY, ANY, ABSENT)).private()
_MATRIX = _with_rank(_PRODUCT, 2)
# ORT reshapes an operand of higher rank to a matrix when it knows the sizes.
_SIZED = _PRODUCT.where(lambda value, match: all(isinstance(dim, int) for dim in match.facts[value].dims or [None]))
_PAD = op("Pad").where(lambda value, match: attribute(_makers([value])[0], "mode", "constant") == "constant")
_CONV = op("Conv") >> maybe("Add|Mul|BatchNormalization", FIXED, times=_REACH)
_QUANTISED_PRODUCT = op("MatMul|Gemm", ANY, maybe("Cast|Transpose|Reshape", op("DequantizeLinear", FIXED), times=3))
BIAS_SOFTMAX = op("Add").where(_is_softmax_bias) >> op("Softmax")

_PATTERNS: list[tuple[str, Pattern]] = [
    ("Attention", _attention()),
    ("BiasSoftmax", BIAS_SOFTMAX),
    ("a norm", _spelled_norm(op("Sub", ANY, op("ReduceMean", _residual(2) | maybe("Cast")))) >> maybe("Add")),
    ("a norm", _spelled_norm(ANY)),
    ("a norm with its residual", op(_NORMS, _residual(1))),
    ("an activation", _GELU >> maybe("Mul", SCALAR)),
    ("an activation", _gated("Sigmoid", _X, _X) >> maybe("Mul")),  # A further product makes it SwiGLU.
    ("an activation with its bias", op("Add", ANY, FIXED) >> op("Gelu|com.microsoft::Gelu|com.microsoft::FastGelu")),
    ("a matrix product", op("MatMul", _SCALED, _SCALED) >> maybe("Mul|Div", SCALAR)),
    ("a matrix product", op("Gemm", _TRANSPOSED, _TRANSPOSED)),
    ("Gemm", op("Add|Sum", _SIZED, FIXED) | op("Add|Sum", _MATRIX | ANY, _MATRIX | ANY)),
    ("Gemm", _with_rank(op("MatMul"), 2) >> maybe("Reshape") >> maybe("Transpose") >> op("BatchNormalization")),
    ("a convolution or pool", op("Conv|MaxPool|AveragePool", maybe("Cast", _PAD))),
    ("a convolution", _CONV),
    ("a convolution", _CONV >> maybe("Add", _CONV.private() | ANY) >> op(_ACTIVATIONS)),
    ("a quantised operator", op("MatMulInteger") >> maybe("Cast") >> maybe("Mul") >> maybe("Add")),
]
