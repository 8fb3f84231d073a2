"""One-node models of ONNX's and ONNX Runtime's attention and rotary operators, with feeds, by name."""

import numpy as np
import onnx
from onnx import helper

from tests.support.attention import normal

B, H, S, D = 2, 4, 5, 32
CONTRIB = "com.microsoft"


def one_node(op_type, domain, inputs, outputs=1, opset=23, **attributes):
    """The model and its feeds. The axes that have the sizes of lengths are dynamic."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    feeds = {name: x for name, x in zip(names, inputs, strict=True) if name}
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [
                f"n{size}" if size in (0, 3, S, 7, 8) and (x.shape[2:4], axis) != ((H, 3), 3) else size
                for axis, size in enumerate(x.shape)
            ],
        )
        for name, x in feeds.items()
    ]
    results = [
        helper.make_tensor_value_info(f"y{n}", declared[0].type.tensor_type.elem_type, None) for n in range(outputs)
    ]
    node = helper.make_node(op_type, names, [each.name for each in results], domain=domain, **attributes)
    imports = [helper.make_opsetid("", opset), helper.make_opsetid(CONTRIB, 1)]
    graph = helper.make_graph([node], "one", declared, results)
    return helper.make_model(graph, opset_imports=imports, ir_version=onnx.IR_VERSION_2024_3_25), feeds


def keep(*shape, dtype=bool):
    """A mask in which every row keeps its first key."""
    mask = normal(shape, np.float32) > -0.3
    mask[..., 0] = True
    return mask.astype(dtype)


def with_row(mask, value):
    mask = mask.copy()
    mask.reshape(-1, mask.shape[-1])[1] = value
    return mask


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def _standard(x, low):
    def attention(*inputs, outputs=1, opset=23, **attributes):
        return one_node("Attention", "", inputs, outputs, opset, **attributes)

    q, k, v = x(B, H, S, D), x(B, H, 7, D), x(B, H, 7, D, seed=1)
    new, past = [x(B, 1, S, D, seed=n) for n in (1, 2)], [x(B, 1, 3, D, seed=n) for n in (1, 2)]
    flat = x(B, S, 6 * D), x(B, 7, 2 * D), x(B, 7, 2 * 48)
    return {
        "plain": attention(q, k, v, scale=0.3),
        "flat": attention(*flat, q_num_heads=6, kv_num_heads=2, outputs=3),
        "causal": attention(q, k, v, is_causal=1),
        "causal, few keys": attention(k, q, q, is_causal=1),
        "past": attention(q, *new, keep(S, 8), *past, outputs=3, is_causal=1),
        "past, fewer queries": attention(x(B, H, 3, D), *new, None, *past, outputs=3, is_causal=1),
        "past, one query": attention(x(B, H, 1, D), *new, None, *past, outputs=3, is_causal=1),
        "cap": attention(q, k, v, x(B, 1, S, 7), softcap=0.5),
        "mask for each head": attention(q, k, v, keep(H, S, 7)),
        "row of False": attention(q, k, v, with_row(keep(B, 1, S, 7), False)),
        "row of False, causal": attention(q, k, v, ~keep(B, 1, S, 7), is_causal=1),
        "row of -inf": attention(q, k, v, with_row(x(B, 1, S, 7), -np.inf)),
        "row of lowest": attention(q, k, v, with_row(x(B, 1, S, 7), low)),
        "NaN": attention(with_row(q, np.nan), k, v, keep(B, 1, S, 7)),
        "NaN key": attention(q, with_row(k, np.nan), v, keep(B, 1, S, 7)),
        "NaN, no mask": attention(with_row(q, np.nan), k, v),
        "lengths": attention(q, k, v, None, None, None, ints(7, 3, dtype=np.int64), opset=24),
        "lengths, causal": attention(q, k, v, None, None, None, ints(6, 3, dtype=np.int64), opset=24, is_causal=1),
    }


def _packed(x, low):
    def attention(*others, outputs=1, width=H * D, **attributes):
        inputs = [x(B, S, 16), x(16, 2 * H * D + width) / 4, x(2 * H * D + width), *others]
        return one_node("Attention", CONTRIB, inputs, outputs, 17, num_heads=H, **attributes)

    raw = keep(B, S, dtype=np.int32)
    return {
        "plain": attention(scale=0.1),
        "narrow values": attention(width=64, qkv_hidden_sizes=[H * D, H * D, 64]),
        "lengths": attention(ints(5, 2)),
        "length 0": attention(ints(0, 2)),
        "length 0, bias": attention(ints(0, 2), None, x(1, H, S, S)),
        "ends and starts": attention(ints(5, 4, 1, 0)),
        "mask": attention(raw),
        "mask of twos": attention(raw * ints(1, 2, -1, 1, 1)),
        "mask of rows": attention(keep(B, S, S, dtype=np.int32)),
        "row of zeros": attention(with_row(raw, 0)),
        "row of zeros, lowest": attention(with_row(raw, 0), mask_filter_value=-3.4028234663852886e38),
        "weak mask": attention(raw, mask_filter_value=-1.0),
        "bias": attention(raw, None, x(1, H, S, S)),
        "causal": attention(unidirectional=1),
        "causal, padded left": attention(1 - raw, unidirectional=1),
        "causal, weak mask": attention(raw, unidirectional=1, mask_filter_value=-1.0),
        "causal, lengths": attention(ints(5, 2), unidirectional=1),
        "past": attention(keep(B, 8, dtype=np.int32), x(2, B, H, 3, D), outputs=2, unidirectional=1),
    }


def _multi_head(x, low):
    def attention(*inputs, outputs=1, **attributes):
        return one_node("MultiHeadAttention", CONTRIB, inputs, outputs, 17, num_heads=H, **attributes)

    q, k, v, bias = x(B, S, H * D), x(B, 7, H * D), x(B, 7, H * D, seed=1), x(3 * H * D)
    own, past = [x(B, S, H * D, seed=n) for n in (1, 2)], [x(B, H, 3, D, seed=n) for n in (1, 2)]
    raw = keep(B, 7, dtype=np.int32)
    return {
        "plain": attention(q, k, v, bias, scale=0.1),
        "packed": attention(x(B, S, H, 3, D)),
        "packed, bias": attention(x(B, S, H, 3, D), None, None, bias),
        "packed keys": attention(q, x(B, 7, H, 2, D)),
        "split keys": attention(q, x(B, H, 7, D), x(B, H, 7, D, seed=1)),
        "split keys, bias": attention(q, x(B, H, 7, D), x(B, H, 7, D, seed=1), bias),
        "lengths": attention(q, k, v, None, ints(7, 2)),
        "length 0": attention(q, k, v, None, ints(0, 2)),
        "mask": attention(q, k, v, bias, raw, x(B, 1, S, 7)),
        "row of zeros": attention(q, k, v, None, with_row(raw, 0)),
        "row of -inf": attention(q, k, v, None, None, with_row(x(B, 1, S, 7), -np.inf)),
        "row of -inf, aligned": attention(q, *[x(B, 8, H * D)] * 2, None, None, with_row(x(B, 1, S, 8), -np.inf)),
        "row of lowest": attention(q, k, v, None, None, with_row(x(B, 1, S, 7), low)),
        "row of lowest, aligned": attention(q, *[x(B, 8, H * D)] * 2, None, None, with_row(x(B, 1, S, 8), low)),
        "causal": attention(q, *own, unidirectional=1, outputs=3),
        "causal, fewer keys": attention(k, *own, unidirectional=1),
        "causal, more keys": attention(q, k, v, unidirectional=1),
        "causal, padded left": attention(q, *own, None, 1 - keep(B, S, dtype=np.int32), unidirectional=1),
        "past": attention(q, *own, bias, keep(B, 8, dtype=np.int32), None, *past, outputs=3, unidirectional=1),
        "past, no mask": attention(q, *own, None, None, None, *past, outputs=3, unidirectional=1),
    }


def _grouped(x, low):
    def attention(new, past, lengths, total, *others, packs=False, **attributes):
        batch = len(lengths)
        qkv = [x(batch, new, heads * D, seed=n) for n, heads in enumerate((H, 2, 2))]
        qkv = [np.concatenate(qkv, -1), None, None] if packs else qkv
        cache = [None if past is None else x(batch, 2, past, D, seed=n) for n in (1, 2)]
        inputs = [*qkv, *cache, ints(*lengths) - 1, np.array(total, np.int32), *others]
        return one_node("GroupQueryAttention", CONTRIB, inputs, 3, 17, num_heads=H, kv_num_heads=2, **attributes)

    tables = [x(16, D // 2, seed=n) for n in (1, 2)]
    return {
        "prompt": attention(S, None, (S, S), S),
        "prompt, empty past": attention(S, 0, (S, S), S, packs=True, scale=0.1),
        "padded prompt": attention(S, 0, (S, 3), S),
        "padded prompt, rotary": attention(S, 0, (S, 3), S, *tables, do_rotary=1),
        "prompt, long past": attention(S, 8, (S, 3), S),
        "token": attention(1, 7, (8, 8), 8),
        "padded token": attention(1, 7, (8, 5), 8, *tables, do_rotary=1),
        "token, long past": attention(1, 8, (5, 3), 5),
        "more tokens": attention(S, 3, (8,), 8, *tables, do_rotary=1, rotary_interleaved=1),
        "positions": attention(1, 7, (8, 8), 8, *tables, ints([3], [1], dtype=np.int64), do_rotary=1),
        "prompt positions": attention(
            S, 0, (S, S), S, *tables, ints([3, 1, 2, 0, 9], [4] * 5, dtype=np.int64), do_rotary=1
        ),
        "window": attention(S, 0, (S, S), S, local_window_size=2),
        "empty window": attention(S, 0, (S, S), S, local_window_size=0),
        "window, token": attention(1, 7, (8, 6), 8, local_window_size=2),
        "cap": attention(S, 0, (S, S), S, softcap=0.5),
        "bias": attention(S, 0, (S, S), S, None, None, None, x(B, 1, S, S)),
    }


def _rotary(x, low):
    def standard(*inputs, **attributes):
        return one_node("RotaryEmbedding", "", inputs, **attributes)

    def contrib(*inputs, **attributes):
        return one_node("RotaryEmbedding", CONTRIB, inputs, 1, 17, **attributes)

    heads, flat, places = x(B, H, S, D), x(B, S, H * D), ints([3, 1, 2, 0, 9], [4, 5, 6, 7, 8], dtype=np.int64)
    whole, part = ([x(16, width, seed=n) for n in (1, 2)] for width in (D // 2, 6))
    return {
        "heads": standard(heads, *whole, places),
        "no positions": standard(heads, x(B, S, D // 2), x(B, S, D // 2, seed=1), interleaved=1),
        "part": standard(flat, *part, places, num_heads=H, rotary_embedding_dim=12),
        "outside": standard(heads, *whole, places * 3 - 2),
        "contrib": contrib(flat, places, *whole),
        "contrib, offset": contrib(heads, ints(2, dtype=np.int64), *whole, interleaved=1),
        "contrib, part": contrib(flat, places, *part, num_heads=H, rotary_embedding_dim=12, interleaved=1),
        "contrib, outside": contrib(heads, places * 3 - 2, *whole),
        "contrib, offset outside": contrib(heads, ints(13, dtype=np.int64), *whole),
        "contrib, scale": contrib(heads, places, *whole, scale=2.0),
    }


def cases(dtype):
    def x(*shape, seed=0):
        return normal(shape, dtype, seed)

    kinds = {
        "standard": _standard,
        "packed": _packed,
        "multi-head": _multi_head,
        "grouped": _grouped,
        "rotary": _rotary,
    }
    return {
        f"{kind}: {name}": case for kind, make in kinds.items() for name, case in make(x, np.finfo(dtype).min).items()
    }
