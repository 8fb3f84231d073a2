"""Writes out ONNX's and ONNX Runtime's attention and rotary operators, as ORT's CUDA kernels compute them."""

import math
from collections import Counter
from collections.abc import Callable, Container

import onnx_ir as ir

from ort_ops import dtypes
from ort_ops.graph import editing
from ort_ops.passes.report import counted
from ort_ops.passes.stages.attention.scope import Unfit
from ort_ops.passes.stages.attention.spelling import Speller
from ort_ops.passes.state import State
from ort_ops.symbolic.site import CONTRIB, NO_ANSWER

_OLDEST_OPSET = 11
_INT64 = ir.DataType.INT64
_FILTER = -10000.0


def expand(state: State, leave: Container[ir.Node]) -> bool:
    reasons: Counter[tuple[str, str]] = Counter()
    changed = False
    for node in list(editing.all_nodes(state.model.graph)):
        spell = _SPELLINGS.get((node.domain, node.op_type))
        if spell is None or node in leave or not node.inputs or state.opset < (_OLDEST_OPSET if node.domain else 23):
            continue
        write = Speller(state.site(node), state)
        try:
            results = spell(write)
            if any(map(editing.is_read, node.outputs[len(results) :])):
                raise Unfit("its scores are an output")
        except Unfit as unfit:
            reasons[node.op_type, str(unfit)] += 1
        except NO_ANSWER:
            reasons[node.op_type, "the ranks of its operands are unknown or unusual"] += 1
        else:
            read = {old: new for old, new in zip(node.outputs, results, strict=False) if editing.is_read(old)}
            read = {old: write("Identity", new) if new in node.inputs else new for old, new in read.items()}
            write.name_after(node, state.bodies.names)
            editing.splice([node], write.nodes, list(read), list(read.values()))
            for old, new in read.items():
                state.facts[new] = state.facts[old]
            changed = True
    state.report.notes += [f"{counted(n, f'{kind} node')} stayed stock: {why}." for (kind, why), n in reasons.items()]
    return changed


def _standard(w: Speller) -> list[ir.Value]:
    attributes = "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision"
    w.refuse_others(7, attributes, left_window_size=-1, right_window_size=-1)
    site, is_flat = w.site, w.rank(0) == 3
    if site.inputs[2].dtype != w.dtype or site.attribute("softmax_precision") == ir.DataType.DOUBLE:
        raise Unfit("it mixes types")
    queries, keys, values = map(w.input, range(3))
    if is_flat:
        heads, key_heads = site.attribute("q_num_heads", 0), site.attribute("kv_num_heads", 0)
        size, value_size = w.head_size(site.dims(0)[2], heads), w.head_size(site.dims(2, 3)[2], key_heads)
        queries, keys = w.split_heads(queries, heads, size), w.split_heads(keys, key_heads, size)
        values = w.split_heads(values, key_heads, value_size)
    else:
        heads, key_heads = site.dims(0, 4)[1], site.dims(2, 4)[1]
        size, value_size = w.head_size(site.dims(0)[3]), w.head_size(site.dims(2, 4)[3])
    w.require_kernel(size, value_size)
    cache = keys, values = _with_past(w, keys, values, 4)
    if heads != key_heads:
        times = w("Div", w.size(queries, [1]), w.size(keys, [1]))
        keys, values = (w.repeated(each, times, w.size(queries, [1])) for each in cache)
    scores = w.scores(queries, keys, size)
    if (mask := w.given(3)) is not None and site.inputs[3].dtype == ir.DataType.BOOL:
        scores = w.lowered(scores, mask)
    elif mask is not None:  # The lowest finite value counts as minus infinity.
        bias, lowest = w.cast(mask, ir.DataType.FLOAT), w.number(-dtypes.largest(dtypes.from_onnx(w.dtype)))
        scores = w("Add", scores, w("Where", w("Equal", bias, lowest), w.number(-math.inf), bias))
    rows, columns = w.size(queries, 2), w.size(cache[0], 2)
    offset = w.size(w.input(4), 2) if site.has(4) else w.constant(0)
    if site.has(4) and site.dims(0)[-2] != site.dims(1)[-2]:  # A lone query behind a past sees all the new keys.
        offset = w("Where", w("And", w("Equal", rows, 1), w("Greater", offset, 0)), columns, offset)
    if site.has(6):
        ends = w.unsqueezed(w.input(6), 1, 2, 3)
        scores, offset = w.only(scores, w("Less", w.positions(columns), ends)), w("Sub", ends, rows)
    if site.attribute("is_causal", 0) == 1:
        scores = w.only(scores, w.causal(rows, columns, offset))
    result = w.weighed(scores, values, zeroes_shut_rows=site.has(3) or site.has(6))
    return [w.merged_heads(result, heads * value_size) if is_flat else result, *cache]


def _with_past(w: Speller, keys: ir.Value, values: ir.Value, position: int) -> tuple[ir.Value, ir.Value]:
    if not w.site.has(position) and not w.site.has(position + 1):
        return keys, values
    return w("Concat", w.input(position), keys, axis=2), w("Concat", w.input(position + 1), values, axis=2)


def _packed(w: Speller) -> list[ir.Value]:
    """ORT's Attention, which has the projections in it."""
    attributes = "num_heads scale mask_filter_value unidirectional qkv_hidden_sizes rotary_embedding_dim"
    w.refuse_others(6, attributes, do_rotary=0, past_present_share_buffer=0)
    site, heads = w.site, w.site.attribute("num_heads", 0)
    widths = list(site.attribute("qkv_hidden_sizes") or [w.head_size(site.dims(1, 2)[1], 3)] * 3)
    sizes = [w.head_size(width, heads) for width in widths]
    w.require_kernel(sizes[0], sizes[2])
    packed = w("MatMul", w.input(0), w.input(1))
    packed = w("Add", packed, w.input(2)) if site.has(2) else packed
    queries, keys, values = (
        w.split_heads(w.part(packed, 2, sum(widths[:n]), sum(widths[: n + 1])), heads, sizes[n]) for n in range(3)
    )
    if (past := w.given(4)) is not None:
        keys, values = (w("Concat", w("Gather", past, n), new, axis=2) for n, new in enumerate((keys, values)))
    result = _masked_attention(w, queries, keys, values, sizes[0], mask=3, bias=5)
    return [w.merged_heads(result, widths[2]), w("Concat", w.unsqueezed(keys, 0), w.unsqueezed(values, 0), axis=0)]


def _multi_head(w: Speller) -> list[ir.Value]:
    w.refuse_others(8, "num_heads scale mask_filter_value unidirectional")
    site, heads = w.site, w.site.attribute("num_heads", 0)

    def unpacked(position: int, count: int) -> list[ir.Value]:
        """From `[batch, length, heads, count, size]`."""
        if site.has(3):
            raise Unfit("its operands are packed, and have a bias")
        return [w.swapped(w("Gather", w.input(position), n, axis=3)) for n in range(count)]

    def projected(position: int, size: int, start: int) -> ir.Value:
        x = w.input(position)
        x = w("Add", x, w.part(w.input(3), 0, start, start + heads * size)) if site.has(3) else x
        return w.split_heads(x, heads, size)

    size = value_size = w.head_size(site.dims(0)[-1], heads if w.rank(0) == 3 else 1)
    if w.rank(0) == 5:
        queries, keys, values = unpacked(0, 3)
    else:
        queries = projected(0, size, 0)
        if w.rank(1) == 5:
            keys, values = unpacked(1, 2)
        elif w.rank(1) == 4:
            keys, values, value_size = w.input(1), w.input(2), w.head_size(site.dims(2, 4)[3])
        else:
            value_size = w.head_size(site.dims(2, 3)[2], heads)
            keys, values = projected(1, size, heads * size), projected(2, value_size, 2 * heads * size)
    w.require_kernel(size, value_size)
    keys, values = _with_past(w, keys, values, 6)
    result = _masked_attention(w, queries, keys, values, size, mask=4, bias=5)
    return [w.merged_heads(result, heads * value_size), keys, values]


def _masked_attention(
    w: Speller, queries: ir.Value, keys: ir.Value, values: ir.Value, size: int, mask: int, bias: int
) -> ir.Value:
    """What ORT's Attention and MultiHeadAttention share. `mask` and `bias` are positions of inputs."""
    site, scores = w.site, w.scores(queries, keys, size)
    rows, columns = w.size(queries, 2), w.size(keys, 2)
    if site.has(bias):
        scores = w("Add", scores, w.widened(w.input(bias)))
    if site.attribute("unidirectional", 0) == 1:
        offset = w("Sub", columns, rows)
        if site.node.op_type != "Attention" and site.has(1) and site.dims(0)[:2] != site.dims(1)[:2]:
            offset = w("Where", w("Greater", offset, 0), offset, 0)  # No query is left without a key.
        scores = w.only(scores, w.causal(rows, columns, offset))
    if site.has(mask) and w.rank(mask) == 1:
        _require_lengths(w, mask)
        ends = w.cast(w.input(mask), _INT64)
        ends = w("Where", w("Greater", ends, 0), ends, columns)  # A length of 0 masks nothing.
        scores = w.only(scores, w("Less", w.positions(columns), w.unsqueezed(ends, 1, 2, 3)))
    elif site.has(mask):
        if w.rank(mask) not in (2, 3):
            raise Unfit(f"its mask has {w.rank(mask)} axes")
        keeps = w.unsqueezed(w.cast(w.input(mask), ir.DataType.BOOL), *range(1, 5 - w.rank(mask)))
        scores = w.lowered(scores, keeps, site.attribute("mask_filter_value", _FILTER))
    return w.weighed(scores, values, zeroes_shut_rows=site.has(bias) and w.dtype != ir.DataType.FLOAT)


def _require_lengths(w: Speller, mask: int) -> None:
    """A list that is longer than the batch also holds starts."""
    node = w.input(mask).producer()
    while node is not None and node.op_type == "Cast" and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    is_counted = node is not None and node.op_type in ("ReduceSum", "ReduceMin", "EmbedLayerNormalization")
    if not is_counted and w.site.dims(mask)[0] != w.site.dims(0)[0]:
        raise Unfit("its mask may hold more than one length for each row of the batch")


def _grouped(w: Speller) -> list[ir.Value]:
    """Each row of the batch has its own length so far, and its new keys and values go behind that."""
    attributes = "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved"
    unused = {"causal": 1, "qk_output": 0, "sliding_window_cache": 0, "k_quant_type": "NONE", "v_quant_type": "NONE"}
    w.refuse_others(10, f"{attributes} smooth_softmax", **unused)
    site = w.site
    heads, key_heads = site.attribute("num_heads", 0), site.attribute("kv_num_heads", 0)
    if site.attribute("smooth_softmax", 0) == 1 or key_heads < 1 or heads % key_heads:
        raise Unfit("its softmax is smoothed, or its heads form no groups")
    if site.attribute("local_window_size", -1) == 0:
        raise Unfit("its window is empty")
    if site.has(9) and w.dtype == ir.DataType.FLOAT:
        raise Unfit("stock runs it on the CPU, which reads only the first position of a prompt")
    if site.has(3) and isinstance(site.dims(3, 4)[2], int):
        raise Unfit("its cache has a fixed length, so that stock updates it in place")
    counts = heads, key_heads, key_heads
    size = w.head_size(site.dims(0, 3)[2], heads if site.has(1) else sum(counts))
    w.require_kernel(size, size)
    parts = [
        w.input(n) if site.has(1) else w.part(w.input(0), 2, sum(counts[:n]) * size, sum(counts[: n + 1]) * size)
        for n in range(3)
    ]
    queries, keys, values = (w.split_heads(part, count, size) for part, count in zip(parts, counts, strict=True))

    new, total = w.size(w.input(0), 1), w.cast(w("Reshape", w.input(6), [1]), _INT64)
    ends = w("Add", w.cast(w("Reshape", w.input(5), [-1, 1]), _INT64), 1)
    starts = w("Sub", ends, new)
    starts = w("Where", w("Greater", starts, 0), starts, 0)  # A first prompt may be padded on the right.
    places = w("Add", starts, w.positions(new))
    if site.attribute("do_rotary", 0) == 1:
        angles = w.looked_up([w.input(7), w.input(8)], w.input(9) if site.has(9) else places)
        half, interleaved = w.head_size(site.dims(7, 2)[1]), site.attribute("rotary_interleaved", 0) == 1
        queries, keys = (w.rotated(each, size, angles, half, interleaved) for each in (queries, keys))

    past = w.size(w.input(3), [2]) if site.has(3) else w.constant([0])
    length = w("Where", w("Greater", total, past), total, past)
    columns = w.positions(w("Gather", length, 0))
    behind = w("Sub", columns, starts)
    is_new = w("And", w("Greater", behind, -1), w("Less", behind, new))
    is_real, reach = w("Less", places, ends), w("Add", places, 1)
    if w.dtype == ir.DataType.FLOAT:  # Stock runs it on the CPU, which treats padding in its own way.
        is_taken, is_old, reach = is_new, w("Less", behind, 0), w("Where", is_real, reach, ends)
    else:
        is_taken, is_old = w("And", is_new, w("Less", columns, ends)), w("Not", is_new)
        reach = w("Where", is_real, reach, 0)
    choices = [w.unsqueezed(each, 1, 3) for each in (w("Where", is_new, behind, 0), is_taken, is_old)]
    cache = [_appended(w, w.given(position), x, length, *choices) for position, x in ((3, keys), (4, values))]
    keys, values = (w.repeated(x, [heads // key_heads], [heads]) if heads > key_heads else x for x in cache)

    keeps = w("Less", columns, w.unsqueezed(reach, 1, 3))
    if (window := site.attribute("local_window_size", -1)) > 0:
        keeps = w("And", keeps, w("Greater", columns, w.unsqueezed(w("Sub", places, window), 1, 3)))
    result = w.weighed(w.only(w.scores(queries, keys, size), keeps), values, zeroes_shut_rows=True)
    return [w.merged_heads(result, heads * size), *cache]


def _appended(w: Speller, past: ir.Value | None, new: ir.Value, length: ir.Value, *choices: ir.Value) -> ir.Value:
    """A cache of `length` places. The `choices` for each: a row of `new`, whether it gets that, or else the past's."""
    rows, is_taken, is_old = choices
    other = w.number(0, w.dtype)
    if past is not None:
        margins = w("Concat", [0] * 6, w("Sub", length, w.size(past, [2])), [0], axis=0)
        other = w("Where", is_old, w("Pad", past, margins), other)
    shape = w("Concat", w.size(new, [0, 1]), length, w.size(new, [3]), axis=0)
    return w("Where", is_taken, w("GatherElements", new, w("Expand", rows, shape), axis=2), other)


def _standard_rotary(w: Speller) -> list[ir.Value]:
    w.refuse_others(4, "interleaved num_heads rotary_embedding_dim")
    tables = [w.input(1), w.input(2)]
    return [_rotary(w, w.looked_up(tables, w.input(3)) if w.site.has(3) else tables, table=1)]


def _contrib_rotary(w: Speller) -> list[ir.Value]:
    w.refuse_others(4, "interleaved num_heads rotary_embedding_dim", is_packed_batching=0, scale=1.0)
    positions = w.input(1)
    if w.rank(1) < 2:  # It is that of the first token. If any token lies outside the tables, none turns.
        first, count = w("Reshape", positions, [1, 1]), w.size(w.input(0), w.rank(0) - 2)
        is_outside = w("Or", w("Less", first, 0), w("Greater", first, w("Sub", w.size(w.input(2), 0), count)))
        positions = w("Where", is_outside, -1, w("Add", first, w.positions(count)))
    return [_rotary(w, w.looked_up([w.input(2), w.input(3)], positions), table=2)]


def _rotary(w: Speller, angles: list[ir.Value], table: int) -> ir.Value:
    site, x = w.site, w.input(0)
    half, interleaved = w.head_size(site.dims(table)[-1]), site.attribute("interleaved", 0) == 1
    width, turning = w.head_size(site.dims(0)[-1]), site.attribute("rotary_embedding_dim", 0)
    heads = 1 if w.rank(0) == 4 else site.attribute("num_heads", 0) or w.head_size(width, 2 * half)
    size = w.head_size(width, heads)
    if (turning or size) != 2 * half:
        raise Unfit("its tables do not fit its heads")
    if w.rank(0) == 4:
        return w.rotated(x, size, angles, half, interleaved)
    return w.merged_heads(w.rotated(w.split_heads(x, heads, size), size, angles, half, interleaved), width)


_SPELLINGS: dict[tuple[str, str], Callable[[Speller], list[ir.Value]]] = {
    ("", "Attention"): _standard,
    ("", "RotaryEmbedding"): _standard_rotary,
    (CONTRIB, "Attention"): _packed,
    (CONTRIB, "MultiHeadAttention"): _multi_head,
    (CONTRIB, "GroupQueryAttention"): _grouped,
    (CONTRIB, "RotaryEmbedding"): _contrib_rotary,
}
