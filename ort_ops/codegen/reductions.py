"""Decides how each reduction is computed: in registers with what reads it, or through memory by kernels of its own."""

from ort_ops.codegen.columns import Columns, runs_across
from ort_ops.codegen.gather import Target
from ort_ops.codegen.kernel import Device, Kernel
from ort_ops.codegen.rows import LONGEST_HELD_ROW, add_rows, add_sweeps
from ort_ops.indexmap.algebra import FOLD_IDENTITIES
from ort_ops.indexmap.lazy import Lazy, NotInRegisters, Reduction
from ort_ops.indexmap.maps import IndexMaps, stored
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import Size, ceiling_divide
from ort_ops.ops.base import constant

# A row gets one block. With fewer long rows than this, they are cut into pieces so that the whole GPU has work.
_ENOUGH_ROWS = 2048
_PIECE = 8192


def add_reductions(kernel: Kernel, device: Device, targets: list[Target]) -> list[Target]:
    """Writes the targets that can be computed with their reductions. Any schedule can write those that it returns."""
    for reduction in dict.fromkeys(each for target in targets for each in _pending(target.tensor)):
        _store_in_parts(device, reduction)
    while pending := [(target, reduction) for target in targets for reduction in _pending(target.tensor)]:
        # The largest goes first, since a value for each row can join the rows themselves.
        first, reduction = max(pending, key=lambda pair: pair[0].buffer.count)
        try:
            targets = add_rows(kernel, [first, *(target for target in targets if target is not first)], reduction)
        except NotInRegisters:
            store_reductions(device, first.tensor)
    return targets


def store_reductions(device: Device, tensor: Lazy) -> None:
    """Writes out each reduction that `tensor` depends on, after which any schedule can read it."""
    for reduction in _pending(tensor):
        _store_in_parts(device, reduction)
        if reduction.stored is None:
            reduction.stored = _swept(device, reduction)


def _pending(tensor: Lazy) -> list[Reduction]:
    return [each for each in tensor.reductions if each.stored is None and each.rows != 0]


def _store_in_parts(device: Device, reduction: Reduction) -> None:
    """Where a block for each row would be slow, stores the reduction by way of partial results."""
    if reduction.stored is not None:
        return
    try:
        across = runs_across(reduction)
    except NotInRegisters:
        store_reductions(device, reduction.operand)
        across = runs_across(reduction)
    if not across and (reduction.length <= LONGEST_HELD_ROW or reduction.rows >= _ENOUGH_ROWS):
        return
    store_reductions(device, reduction.operand)
    if across:
        columns, kernel = Columns(reduction), Kernel()
        parts, buffer = columns.parts, _scratch(device, reduction, columns.parts)
        columns.add(kernel, buffer)
        kernel.launch(device)
    else:
        parts = ceiling_divide(reduction.length, _PIECE)
        buffer = _swept(device, _in_pieces(reduction, parts))
    partial = Reduction(reduction.function, stored(buffer, (reduction.rows, parts)))
    reduction.stored = buffer if parts == 1 else _swept(device, partial)


def _in_pieces(reduction: Reduction, pieces: Size) -> Reduction:
    maps, rows, length = IndexMaps(), reduction.rows, reduction.length
    identity = constant(maps, FOLD_IDENTITIES[reduction.function], reduction.operand.dtype)
    padding = maps.broadcast(identity, (rows, pieces * _PIECE - length))
    padded = maps.concat([maps.reshape(reduction.operand, (rows, length)), padding], 1)
    return Reduction(reduction.function, maps.reshape(padded, (rows * pieces, _PIECE)))


def _swept(device: Device, reduction: Reduction) -> Buffer:
    buffer, kernel = _scratch(device, reduction, 1), Kernel()
    add_sweeps(kernel, reduction, buffer)
    kernel.launch(device)
    return buffer


def _scratch(device: Device, reduction: Reduction, values_a_row: Size) -> Buffer:
    dtype, count = reduction.operand.dtype, reduction.rows * values_a_row
    return Buffer(dtype, device.scratch(count * dtype.itemsize), count)
