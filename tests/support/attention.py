"""Builds Attention stages step by step, and their inputs."""

import numpy as np

from ort_ops.ops.attention import HOST_SLOTS, Attention
from ort_ops.ops.fused import Program
from tests.support.kernels import Region


def attention_of(operands, scores=None, *, scale=1.0, guarded=False, written=0, merges_heads=True):
    """The operator, followed by its inputs. Both functions add their steps to a `Region`.

    `operands(r)` gives the queries, keys and values as `[batch, heads, length, size]`, and then what is to be kept.
    `scores(r, product)` gives the operand of the softmax.
    """
    r = Region()
    queries, keys, values, *kept = (r.Identity(each) if isinstance(each, np.ndarray) else each for each in operands(r))
    dtype = r._arrays[0].dtype
    products = [np.empty(0), np.empty(0)]
    keys = r.Transpose(keys, perm=[0, 1, 3, 2])
    logits = r.Identity(products[0])
    logits = scores(r, logits) if scores else logits
    weights = r.Softmax(logits, axis=-1)
    if guarded:
        weights = r.Where(r.IsNaN(weights), dtype.type(0), weights)
    result = r.Transpose(products[1], perm=[0, 2, 1, 3]) if merges_heads else r.Identity(products[1])
    fused, *inputs = r.build(queries, keys, values, logits, weights, result, *kept)

    # The products become the last inputs.
    arrays = [each for each in inputs if each is not None]
    order = sorted(range(len(arrays)), key=lambda n: any(arrays[n] is each for each in products))
    program = Program.decode(fused.program)
    renumbered = {old: new for new, old in enumerate(order)}
    steps = tuple(
        type(step)(step.op_type, tuple(renumbered.get(n, n) for n in step.inputs), step.attributes, step.output_count)
        for step in program.steps
    )
    text = Program(0, len(arrays), program.constants, steps, program.outputs).encode()
    return Attention(text, scale, guarded, written), *[None] * HOST_SLOTS, *(arrays[n] for n in order[:-2])


def normal(shape, dtype=np.float16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def split_heads(r, x, size):
    """`[batch, length, heads * size]` as `[batch, heads, length, size]`."""
    return r.Transpose(r.Reshape(x, [0, 0, x.shape[-1] // size, size]), perm=[0, 2, 1, 3])


def repeat_heads(r, x, heads, times, size):
    """As grouped-query attention does to its `heads` keys and values."""
    return r.Reshape(r.Expand(r.Unsqueeze(x, [2]), [1, 1, times, 1, 1]), [0, heads * times, -1, size])
