"""Matrix products, attention and recurrent layers. None of them fuses."""

from collections import Counter

from ort_ops.ops.table import define
from ort_ops.symbolic.dims import Dim, Dims
from ort_ops.symbolic.site import ShapeRule, Site, Unknown, same_shape


def _product(second: int, rank: int | None = None) -> ShapeRule:
    """For an operator whose second factor is the input `second`."""

    def operand(site: Site, position: int, letter: str) -> Dims:
        dims = site.dims(position, rank)
        if site.attribute(f"transBatch{letter}", 0):
            dims = (*dims[1:-1], dims[0], dims[-1])
        if site.attribute(f"trans{letter}", 0) and len(dims) > 1:
            dims = (*dims[:-2], dims[-1], dims[-2])
        return dims

    def shapes(site: Site) -> list[Dims]:
        a, b = operand(site, 0, "A"), operand(site, second, "B")
        return [(*site.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))]

    return shapes


def _einsum_shapes(site: Site) -> list[Dims]:
    operands, arrow, result = site.attribute("equation").replace(" ", "").partition("->")
    sizes: dict[str | int, Dim] = {}
    for position, term in enumerate(operands.split(",")):
        head, dots, tail = term.partition("...")
        dims = site.dims(position, None if dots else len(head))
        # The axes of an ellipsis are labelled by number, counting back from its end.
        for label, size in zip([*head, *range(len(head + tail) - len(dims), 0), *tail], dims, strict=True):
            sizes[label] = site.symbols.broadcast(sizes.get(label, 1), size)
    if not arrow:
        if operands != operands.lower():  # ORT orders capitals unlike the specification.
            raise Unknown
        result = "..." + "".join(
            sorted(each for each, count in Counter(operands).items() if count == 1 and each != ",")
        )
    head, dots, tail = result.partition("...")
    numbered = sorted(label for label in sizes if isinstance(label, int))
    if (numbered and not dots) or not sizes.keys() >= set(head + tail):
        raise Unknown
    return [tuple(sizes[label] for label in [*head, *numbered, *tail])]


def _last_axis(site: Site, size: Dim) -> list[Dims]:
    return [(*site.dims()[:-1], site.size(size))]


def _attention_shapes(site: Site) -> list[Dims]:
    if not site.node.domain:
        query, value = site.dims(), site.dims(2)
        if len(query) == 4:
            return _last_axis(site, value[-1])
        head_size = site.symbols.divide(value[-1], site.attribute("kv_num_heads"))
        return _last_axis(site, head_size * site.attribute("q_num_heads"))
    sizes = site.attribute("qkv_hidden_sizes")
    return [(*site.dims(0, 3)[:2], site.size(sizes[2]) if sizes else site.symbols.divide(site.dims(1, 2)[1], 3))]


def _multi_head_attention_shapes(site: Site) -> list[Dims]:
    query = site.dims()
    if len(query) == 5:
        return [(query[0], query[1], query[2] * query[4])]
    if not site.has(2):
        return [query]
    value = site.dims(2)
    return _last_axis(site, value[2] if len(value) == 3 else value[1] * value[3])


def _group_query_attention_shapes(site: Site) -> list[Dims]:
    if site.has(1):
        return [site.dims()]
    heads = site.attribute("num_heads")
    return _last_axis(site, site.symbols.divide(site.dims()[-1], heads + 2 * site.attribute("kv_num_heads")) * heads)


def _recurrent_shapes(site: Site) -> list[Dims]:
    if site.attribute("layout", 0):
        raise Unknown
    length, batch, _ = site.dims(0, 3)
    state = (1 + (site.attribute("direction") == "bidirectional"), batch, site.size(site.attribute("hidden_size")))
    return [(length, *state), state, state]


define("MatMul FusedMatMul MatMulInteger MatMulIntegerToFloat DynamicQuantizeMatMul", shapes=_product(second=1))
define("QLinearMatMul", shapes=_product(second=3))
define("Gemm FusedGemm", shapes=_product(second=1, rank=2))
define("QGemm", shapes=_product(second=3, rank=2), types=lambda site: [site.inputs[8 if site.has(8) else 1].dtype])
define("MatMulNBits", shapes=lambda site: _last_axis(site, site.attribute("N")))
define("Einsum", shapes=_einsum_shapes)
define("Attention QAttention", shapes=_attention_shapes)
define("MultiHeadAttention", shapes=_multi_head_attention_shapes)
define("GroupQueryAttention", shapes=_group_query_attention_shapes)
define("RotaryEmbedding", shapes=same_shape)
define("LSTM GRU RNN DynamicQuantizeLSTM", shapes=_recurrent_shapes)
