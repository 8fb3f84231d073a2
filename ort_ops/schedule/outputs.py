"""Chooses the kernels of an operator's outputs, from their index maps, element sizes and alignment."""

from collections.abc import Callable
from dataclasses import replace

from ort_ops.indexmap.index import axis
from ort_ops.indexmap.lazy import Hot, Lazy, Reader, Scatter, Strided
from ort_ops.indexmap.maps import Compaction, IndexMaps
from ort_ops.indexmap.nodes import BY_ITEM, make, reachable
from ort_ops.indexmap.scalar import Buffer, Flag, Load
from ort_ops.indexmap.sizes import Size, assume, log2_ceiling, minimum, prefer, typically
from ort_ops.schedule import copies, tuning
from ort_ops.schedule.card import VECTOR_BYTES, WARPS, aligned
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.parts import Compact, OneHot, Part, RangeCheck, Target, Updates
from ort_ops.schedule.pointwise import pointwise
from ort_ops.schedule.reductions import Reductions

HOT_SLOT_BYTES = 2048  # As in one_hot.cuh.

# Kernels in the order that they run, each as its parts.
Kernels = list[list[Part]]
Scratch = Callable[[Size], Size]


def for_targets(chooser: Chooser, scratch: Scratch, targets: list[Target]) -> Kernels:
    """All the targets share the last kernel, unless they are very many bands."""
    reductions = Reductions(chooser, scratch)
    last, targets = reductions.hold(targets)
    kernels = [[part] for part in reductions.stores]
    if bands := copies.bands(chooser, targets):
        return [*kernels, *([band] for band in bands[:-1]), [*last, bands[-1]]]
    by_form = {target: _by_form(chooser, target) for target in targets}
    last += filter(None, by_form.values())
    return [*kernels, last + pointwise(chooser, [target for target in targets if by_form[target] is None])]


def for_reductions(chooser: Chooser, scratch: Scratch, tensor: Lazy) -> Kernels:
    """After these, any schedule can read `tensor`."""
    reductions = Reductions(chooser, scratch)
    reductions.store(tensor)
    return [[part] for part in reductions.stores]


def for_scatter(chooser: Chooser, scratch: Scratch, scatter: Scatter, buffer: Buffer) -> Kernels:
    kernels = for_targets(chooser, scratch, [Target(scatter.operand, buffer)])
    if prefer(scatter.updates.count == 0):
        return kernels
    kernels += for_reductions(chooser, scratch, scatter.places) + for_reductions(chooser, scratch, scatter.updates)
    return [*kernels, [Updates(scatter, buffer, 1 if chooser.rare else tuning.INDEX_ITEMS)]]


def for_range_check(indices: Lazy, depth: Size, mailbox: Size) -> Kernels:
    return [[RangeCheck(indices, depth, mailbox, tuning.INDEX_ITEMS)]]


def for_compaction(chooser: Chooser, compaction: Compaction) -> Compact:
    mask = compaction.mask
    if prefer(mask.count == 0):  # Its rule may not be asked for an element.
        mask = replace(IndexMaps().scalar(mask.dtype, 0), shape=mask.shape)
    single = Reader().read(mask, axis("at.vector(i)", mask.count, BY_ITEM), make(Flag, "at.live(i)", BY_ITEM))
    widest = max((node.dtype.itemsize for node in reachable([single]) if isinstance(node, Load)), default=1)
    items = chooser.pick("compact.items", [2, 4] if widest == 8 else [4, 2])
    enough = tuning.filling(chooser.card, tuning.ENOUGH_BLOCKS)
    lanes = max(VECTOR_BYTES // widest, 8)
    return Compact(replace(compaction, mask=mask), items, lanes, tuning.HITS_A_BLOCK, enough)


def _by_form(chooser: Chooser, target: Target) -> Part | None:
    form = target.tensor.form
    if not isinstance(form, Hot | Strided) or not aligned(VECTOR_BYTES, target.buffer.address):
        return None
    if isinstance(form, Strided):
        return copies.strided(chooser, target, form)
    if form.indices.reductions or form.off.reductions or form.on.reductions or not assume(target.buffer.count != 0):
        return None
    # With a long inner axis, a stretch would hold too little of the output for the indices that it has to read.
    tiles = "stretch" if typically(form.inner < HOT_SLOT_BYTES // target.buffer.dtype.itemsize) else "classes"
    if chooser.pick("one_hot", [tiles, "vectors"]) == "vectors":
        return None
    class_bits = minimum(log2_ceiling(form.depth), log2_ceiling(WARPS)) if tiles == "classes" else None
    return OneHot(target, form, tuning.INDEX_ITEMS, class_bits, tuning.NEAR_TILES)
