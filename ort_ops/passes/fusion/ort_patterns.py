"""Finds, in a model that ORT has not optimised yet, the nodes that its CUDA optimiser would fuse or fold.

The matches are looser than ORT's own. A node that is left needlessly costs a little speed, and never a result.
"""

from collections.abc import Callable, Container, Iterable

import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.shapes import Facts
from ort_ops.symbolic.site import attribute, operator

Match = list[ir.Node | None]

_ARITHMETIC = ("Add", "Mul", "Div", "Pow", "Cast")
_ACTIVATIONS = ("Relu", "Clip", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid")
_MASK_STEPS = ("Mul", "Sub", "Cast", "Unsqueeze", "Expand", "Reshape", "Equal", "Slice")
_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")
# No pattern has more nodes in a row, or more readers of one value.
_REACH = 8


def left_to_ort(model: ir.Model, facts: Facts) -> dict[ir.Node, str]:
    """The nodes that must stay for ORT to find its patterns, each with the reason."""
    left: dict[ir.Node, str] = {}
    for node in model.graph.all_nodes():
        if all(facts[value].fixed for value in node.outputs):
            left[node] = "ONNX Runtime folds it into a constant"
            continue
        for anchors, result, find in _PATTERNS:
            if operator(node) in anchors and node.inputs and node.outputs:
                for member in filter(None, find(node, facts)):
                    left.setdefault(member, f"ONNX Runtime fuses it into {result}")
    return left


def _maker(node: ir.Node | None, types: Container[str], position: int | None = None) -> ir.Node | None:
    """The producer of the input at `position`, or of any input, if it has one of the types."""
    inputs = () if node is None else node.inputs if position is None else node.inputs[position : position + 1]
    producers = (value.producer() for value in inputs if value is not None)
    return next((each for each in producers if each is not None and operator(each) in types), None)


def _readers(node: ir.Node | None) -> list[ir.Node]:
    """The nodes that read the elements of the first output, unless they are too many for a pattern."""
    uses = node.outputs[0].uses() if node and editing.use_count(node.outputs[0]) <= _REACH else ()
    return [use.node for use in uses if operator(use.node) != "Shape"]


def _reader(node: ir.Node | None, types: Container[str]) -> ir.Node | None:
    """The only reader of `node`, if it has one of the types."""
    readers = _readers(node)
    return readers[0] if len(readers) == 1 and operator(readers[0]) in types else None


def _chain(node: ir.Node | None, step: Callable[..., ir.Node | None], *types: str) -> list[ir.Node]:
    """The nodes that `step` reaches from `node`, one for each type in turn. Any of them may be missing."""
    found = []
    for each in types:
        if following := step(node, each.split("|")):
            found.append(node := following)
    return found


def _has_constant(node: ir.Node | None, facts: Facts, *, scalar: bool = False) -> bool:
    values = (value for value in (node.inputs if node else ()) if value is not None)
    return any(facts[value].fixed and (not scalar or facts.count(value) == 1) for value in values)


def _variables(node: ir.Node, facts: Facts) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and not facts[value].fixed]


def _spelled_norm(sqrt: ir.Node, facts: Facts) -> Match:
    before = _chain(sqrt, _maker, "Add", "ReduceMean", "Pow|Mul", "Cast", "Sub", "ReduceMean", "Cast")
    divide = _reader(sqrt, ["Div"])
    if divide is None or not any(operator(node) == "ReduceMean" for node in before):
        return []
    after = _chain(divide, _reader, "Cast", "Mul", "Cast", "Mul")
    centred = any(operator(node) == "Sub" for node in before)
    shift = _reader([divide, *after][-1], ["Add"]) if centred else None
    first = next((node for node in reversed(before) if operator(node) != "Cast"), sqrt)
    residual = _residual(first, facts) if centred else []
    return [*before, sqrt, divide, *_chain(divide, _maker, "Cast", "Sub"), *after, shift, *residual]


def _residual(norm: ir.Node, facts: Facts) -> Match:
    """The sum in front of a norm, with its bias or its embedding tables."""
    add = _maker(norm, ["Add"], 0)
    if add is None or facts.rank(add.outputs[0]) != 3:
        return []
    inner = [each for position in (0, 1) if (each := _maker(add, ["Add"], position)) and len(_readers(each)) == 1]
    lookups = [_maker(each, ["Gather"], position) for each in (add, *inner) for position in (0, 1)]
    if any(lookups) and any(_attention_follows(each, facts) for each in _readers(norm)):
        return [norm, add, *inner, *lookups, *(m for each in lookups for m in _chain(each, _maker, *_MASK_STEPS))]
    shapes = {facts.guess(value) for value in add.inputs if value is not None}
    # ORT keeps the sum only if nothing else reads it. A norm that is spelled out reads it twice.
    if len(shapes) > 1 or len(_readers(add)) > (1 if operator(norm) in _NORMS else 2):
        return []
    biases = [each for each in inner if _has_constant(each, facts)]
    return [norm, add, *biases, *(_maker(each, ["Cast"]) for each in biases)]


def _attention_follows(projection: ir.Node, facts: Facts) -> bool:
    path = _chain(projection, _reader, "Add", "Reshape", "Transpose", "Div|Mul", "MatMul", "Div|Mul", "Add|Where")
    softmax = _reader(path[-1], ["Softmax"]) if path else None
    return softmax is not None and bool(_attention(softmax, facts))


def _gated(gate: ir.Node, facts: Facts) -> Match:
    """`x * f(x)` with scalar constants, where f holds the Erf, Tanh or Sigmoid `gate`."""
    after = [gate]
    while len(after) < _REACH and len(_variables(after[-1], facts)) == 1:
        if (following := _reader(after[-1], _ARITHMETIC)) is None:
            return []
        after.append(following)
    product = after[-1]
    others = [value for value in _variables(product, facts) if value.producer() not in after]
    if operator(product) != "Mul" or len(others) != 1:
        return []
    x, halved = others[0], None
    before = _between(gate, x, facts)
    if before is None and (halved := x.producer()) and len(_variables(halved, facts)) == 1:
        (x,) = _variables(halved, facts)
        before = _between(gate, x, facts)
    if before is None:
        return []
    last = _reader(product, ["Mul"])
    if operator(gate) == "Sigmoid":  # A further product makes it SwiGLU.
        return [*before, *after, last]
    bias = x.producer()
    bias = bias if bias and operator(bias) == "Add" and _has_constant(bias, facts) else None
    return [bias, halved, *before, *after, last if _has_constant(last, facts, scalar=True) else None]


def _between(node: ir.Node, x: ir.Value, facts: Facts) -> list[ir.Node] | None:
    """The few arithmetic nodes that compute the input of `node` from `x` alone, or None."""
    found: list[ir.Node] = []
    pending = _variables(node, facts)
    while pending:
        producer = (value := pending.pop()).producer()
        if value is x or producer in found:
            continue
        if producer is None or operator(producer) not in _ARITHMETIC or len(found) == _REACH:
            return None
        found.append(producer)
        pending += _variables(producer, facts)
    return found


def _biased(node: ir.Node, facts: Facts) -> Match:
    add = _maker(node, ["Add"], 0)
    return [add, node] if _has_constant(add, facts) and len(_readers(add)) == 1 else []


def _folds_into_product(transpose: ir.Node | None, facts: Facts) -> bool:
    """Whether the Transpose swaps the matrix axes, moves the first axis in among them, or both."""
    rank = facts.rank(transpose.outputs[0]) if transpose else None
    if transpose is None or rank is None or rank < 2:
        return False
    perm, last = list(attribute(transpose, "perm", range(rank)[::-1])), rank - 1
    return perm in ([*range(last - 1), last, last - 1], [*range(1, last), 0, last], [*range(1, last), last, 0])


def _product_operands(product: ir.Node, facts: Facts) -> Match:
    scale = _reader(product, ["Mul", "Div"]) if operator(product) == "MatMul" else None
    found = [scale] if _has_constant(scale, facts, scalar=True) else []
    for position in (0, 1):
        scale = _maker(product, ["Mul", "Div"], position)
        if operator(product) == "MatMul" and _has_constant(scale, facts, scalar=True):
            found.append(scale)
        else:
            scale = None
        cast = _maker(scale or product, ["Cast"], None if scale else position)
        nearest = cast or scale
        transpose = _maker(nearest or product, ["Transpose"], None if nearest else position)
        if _folds_into_product(transpose, facts):
            found += [cast, transpose]
    return [product, *found] if found else []


def _product_sum(product: ir.Node, facts: Facts) -> Match:
    add, dims = _reader(product, ["Add", "Sum"]), facts[product.outputs[0]].dims
    if add is None or dims is None or (operator(product) == "Gemm" and len(product.inputs) > 2):
        return []
    # ORT reshapes an operand of higher rank to a matrix when it knows the sizes.
    is_static = all(isinstance(dim, int) for dim in dims) and _has_constant(add, facts)
    return [product, add] if len(dims) == 2 or is_static else []


def _product_norm(product: ir.Node, facts: Facts) -> Match:
    path = _chain(product, _reader, "Reshape", "Transpose", "BatchNormalization")
    is_matrix = facts.rank(product.outputs[0]) == 2
    return [product, *path] if is_matrix and path and operator(path[-1]) == "BatchNormalization" else []


def _convolution(node: ir.Node, facts: Facts) -> Match:
    pad = _maker(node, ["Pad"], 0) or _maker(_maker(node, ["Cast"], 0), ["Pad"], 0)
    found = [node, _maker(node, ["Cast"], 0), pad] if pad and attribute(pad, "mode", "constant") == "constant" else []
    if operator(node) != "Conv":
        return found
    last = node
    for _ in range(_REACH):
        following = _reader(last, ["Add", "Mul", "BatchNormalization"])
        if following is None or not _has_constant(following, facts):
            break
        found += [node, last := following]
    tail = _chain(last, _reader, "Add", "|".join(_ACTIVATIONS))
    return [*found, node, *tail] if tail and operator(tail[-1]) != "Add" else found


def _biased_softmax(softmax: ir.Node, facts: Facts) -> Match:
    """ORT's kernel takes a bias that is broadcast along leading axes, or along those just before the last.

    It compares sizes by name. Where only equal names of two inputs would tell it so, a region does the same work.
    """
    add = _maker(softmax, ["Add"], 0)
    shapes = [facts[value].dims for value in (add.inputs if add else ())]
    if len(_readers(add)) != 1 or len(shapes) != 2 or shapes[0] is None or shapes[1] is None:
        return []
    rank = max(len(shapes[0]), len(shapes[1]))
    first, second = ((1,) * (rank - len(dims)) + dims for dims in (shapes[0], shapes[1]))
    same = [a == b for a, b in zip(first, second, strict=True) if (a, b) != (1, 1)]
    outer = same[:-1]
    return [add, softmax] if same[-1:] == [True] and outer in (sorted(outer), sorted(outer, reverse=True)) else []


def _attention(softmax: ir.Node, facts: Facts) -> Match:
    """The attention of BERT, DistilBERT and GPT-2: biased projections of one input, and a plain mask."""
    masking = _chain(softmax, _maker, "Add", "Where", "Div|Mul")
    divides = [node for node in masking if operator(node) in ("Div", "Mul") and _maker(node, ["MatMul"])]
    # Both operands of the mask's Add may be products, and the scores are the one with the MatMul.
    scaled = next(iter(divides), None) or next((n for m in masking if (n := _maker(m, ["Div"]))), None)
    scores = next((found for node in (scaled, *masking, softmax) if (found := _maker(node, ["MatMul"]))), None)
    weighted = _reader(softmax, ["MatMul"])
    if scores is None or weighted is None:
        return []
    heads = [_projection(scores, 0), _projection(scores, 1), _projection(weighted, 1)]
    if not all(heads) or len({head[-1].inputs[0] for head in heads}) != 1:
        return []
    masks = _upstream((node for node in masking if operator(node) in ("Add", "Where")), _MASK_STEPS)
    if any(_maker(node, ["Where", "And"]) for node in masks):
        return []
    # ORT knows the additive mask only as it was written before opset 13.
    if any(operator(node) == "Unsqueeze" and "axes" not in node.attributes for node in masks):
        return []
    output = _chain(weighted, _reader, "Transpose", "Reshape", "Reshape", "MatMul|Gemm", "Reshape", "Add", "Add")
    norm = _maker(heads[0][-1], _NORMS) or _maker(_maker(heads[0][-1], ["Reshape"]), _NORMS)
    return [softmax, scaled, scores, weighted, norm, *masking, *masks, *output, *(n for head in heads for n in head)]


def _projection(product: ir.Node, position: int) -> list[ir.Node]:
    """The nodes from an operand of `product` back to the biased projection that makes its heads, or none."""
    first = _maker(product, ["Div", "Mul", "Concat", "Transpose"], position)
    path = [first, *_chain(first, _maker, "Concat", "Transpose", "Reshape")] if first else []
    if not path or operator(path[-1]) != "Reshape":
        return []
    bias = _maker(path[-1], ["Add"], 0)
    # ORT looks for the bias in the second place only.
    if bias and (weights := _maker(bias, ["MatMul"], 0)):
        return [*path, bias, weights]
    packed = _chain(path[-1], _maker, "Split", "Reshape", "Gemm")
    return path + packed if len(packed) == 3 else []


def _upstream(nodes: Iterable[ir.Node], types: Container[str]) -> list[ir.Node]:
    found: list[ir.Node] = []
    pending = list(nodes)
    while pending and len(found) < 2 * _REACH:
        node = pending.pop()
        makers = (_maker(node, types, position) for position in range(min(len(node.inputs), 3)))
        new = [maker for maker in makers if maker and maker not in found]
        found += new
        pending += new
    return found


def _quantised(node: ir.Node, facts: Facts) -> Match:
    if operator(node) == "QuantizeLinear":
        return [node.inputs[0].producer() if node.inputs[0] else None]
    if operator(node) == "DequantizeLinear":
        return list(node.outputs[0].consumers())
    return list(_chain(node, _reader, "Cast", "Mul", "Add"))


_PATTERNS: list[tuple[Container[str], str, Callable[[ir.Node, Facts], Match]]] = [
    (["Softmax"], "Attention", _attention),
    (["Softmax"], "BiasSoftmax", _biased_softmax),
    (["Sqrt"], "a norm", _spelled_norm),
    (_NORMS, "a norm with its residual or embeddings", _residual),
    (["Erf", "Tanh", "Sigmoid"], "an activation", _gated),
    (["Gelu", "FastGelu"], "an activation with its bias", _biased),
    (["MatMul", "Gemm"], "a matrix product", _product_operands),
    (["MatMul", "Gemm"], "Gemm", _product_sum),
    (["MatMul"], "Gemm", _product_norm),
    (["Conv", "MaxPool", "AveragePool"], "a convolution or pool", _convolution),
    (["QuantizeLinear", "DequantizeLinear", "MatMulInteger"], "a quantised operator", _quantised),
]
