"""Takes an Attention stage to its launches."""

import dataclasses
import itertools

from ort_ops.codegen.emit import STAGE_WRITERS, Operands, Write, write_outputs, write_targets
from ort_ops.codegen.flash import Flash
from ort_ops.codegen.flash_glue import Operand, Score
from ort_ops.codegen.kernel import Device
from ort_ops.indexmap.lazy import Lazy
from ort_ops.indexmap.maps import IndexMaps, stored
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import is_free, maximum, pinned, prefer
from ort_ops.ops.attention import Attention, Problem
from ort_ops.schedule import flash
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.parts import Target


def write_attention(op: Attention, operands: Operands) -> Write:
    maps = IndexMaps()
    outputs = op.run(maps, operands)
    problem = op.problem(operands)  # What it assumes of the sizes narrows a general plan too.

    def write(device: Device, chooser: Chooser) -> None:
        if problem is not None and _is_covered(chooser, op, problem):
            _write_fused(device, chooser, op, operands, problem)
        else:
            write_outputs(device, chooser, maps, outputs)

    return write


def _is_covered(chooser: Chooser, op: Attention, problem: Problem) -> bool:
    sizes = problem.queries.shape[-1], problem.values.shape[-1]
    if any(map(is_free, sizes)):
        return False
    return flash.covers(chooser.card.architecture, op.tf32, problem.queries.dtype, *map(pinned, sizes))


def _write_fused(device: Device, chooser: Chooser, op: Attention, operands: Operands, problem: Problem) -> None:
    heads = flash.Heads.of(problem)
    tiling = flash.tiling_for(chooser, heads, Score(heads, problem, by_twos=False).is_scaled_product)
    targets = _targets(device, op.kept(IndexMaps(), operands), op.written)
    from_kept = op.problem(operands, [stored(each.buffer, each.tensor.shape) for each in targets]) if targets else None
    caches = None
    if flash.has_few_rows(chooser, heads):
        # Each key is read once, so from what it is made of.
        if from_kept and prefer(heads.rows >= 1):
            caches = _caches(heads, from_kept, [each.buffer for each in targets[: op.written]])
        if caches is None:
            write_targets(device, chooser, targets[: op.written])
    else:
        write_targets(device, chooser, targets)
        problem = _with_plain_operands(device, chooser, from_kept or problem, heads)
    Flash(chooser, problem, heads, tiling).write(device, caches)


def _caches(heads: flash.Heads, problem: Problem, outputs: list[Buffer]) -> tuple[Buffer, Buffer] | None:
    """The stage's further outputs, if they are just the keys and the values."""
    keys, values = Operand(heads, problem.keys), Operand(heads, problem.values)
    orders = itertools.permutations(outputs) if len(outputs) == 2 else ()
    return next(((a, b) for a, b in orders if keys.is_all_of(a) and values.is_all_of(b)), None)


def _with_plain_operands(device: Device, chooser: Chooser, problem: Problem, heads: flash.Heads) -> Problem:
    """Many blocks read each key and value. Those that a copy cannot fetch are first written so that it can."""
    maps, targets, plain = IndexMaps(), [], {}
    for name, tensor in (("keys", problem.keys), ("values", problem.values)):
        if prefer(tensor.shape[-1] % heads.lanes == 0) and not Operand(heads, tensor).is_plain:
            grouped = (heads.units, heads.group, *tensor.shape[-2:])
            targets += _targets(device, [maps.slice(maps.reshape(tensor, grouped), 1, 0, 1)], 0)
            once = stored(targets[-1].buffer, targets[-1].tensor.shape)
            plain[name] = maps.reshape(maps.broadcast(once, grouped), tensor.shape)
    if not targets:
        return problem
    write_targets(device, chooser, targets)
    return dataclasses.replace(
        problem, keys=plain.get("keys", problem.keys), values=plain.get("values", problem.values)
    )


def _targets(device: Device, tensors: list[Lazy], written: int) -> list[Target]:
    """The first `written` are the stage's further outputs, and the others go to scratch memory."""
    targets = []
    for place, tensor in enumerate(tensors):
        if place < written:
            address = device.output(1 + place, tensor.dtype, tensor.shape)
        else:
            address = device.scratch(maximum(tensor.count * tensor.dtype.itemsize, 1))
        targets.append(Target(tensor, Buffer(tensor.dtype, address, tensor.count)))
    return targets


STAGE_WRITERS[Attention] = write_attention
