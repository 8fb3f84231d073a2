"""Takes an operator's outputs through their schedules to launches."""

from collections.abc import Callable, Sequence
from typing import Any

from ort_ops.codegen.bands import add_bands
from ort_ops.codegen.columns import add_columns
from ort_ops.codegen.compaction import run_compaction
from ort_ops.codegen.kernel import Device, Kernel
from ort_ops.codegen.one_hot import add_one_hot, add_range_check
from ort_ops.codegen.periodic import add_periodic, add_spliced
from ort_ops.codegen.pointwise import add_tiles, add_vectors
from ort_ops.codegen.rows import add_held_rows, add_swept_rows
from ort_ops.codegen.scans import add_running_sums
from ort_ops.codegen.scatter import add_updates
from ort_ops.codegen.views import prepare_view
from ort_ops.indexmap.algebra import out_of_depth
from ort_ops.indexmap.lazy import Lazy, Scan, Scatter
from ort_ops.indexmap.maps import Compaction, IndexMaps
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import maximum, prefer
from ort_ops.ops import Op
from ort_ops.ops.base import HostValue
from ort_ops.ops.engine import View
from ort_ops.schedule import outputs as schedule
from ort_ops.schedule import parts, scans
from ort_ops.schedule.choices import Chooser

_WRITERS: dict[type[parts.Part], Callable[[Kernel, Any], None]] = {
    parts.Vectors: add_vectors,
    parts.Tiles: add_tiles,
    parts.HeldRows: add_held_rows,
    parts.SweptRows: add_swept_rows,
    parts.Columns: add_columns,
    parts.Bands: add_bands,
    parts.Periodic: add_periodic,
    parts.Spliced: add_spliced,
    parts.OneHot: add_one_hot,
    parts.Updates: add_updates,
    parts.RangeCheck: add_range_check,
    scans.RunningSums: add_running_sums,
}

Operands = Sequence[Lazy | HostValue | None]
Write = Callable[[Device, Chooser], None]

# `prepared` for the kinds of stage that are more than index maps.
STAGE_WRITERS: dict[type[Op], Callable[[Any, Operands], Write]] = {
    View: prepare_view,
}


def prepared(op: Op, operands: Operands) -> Write:
    """Checks the operands, and returns what writes the outputs. A general plan learns from the checks between the two:
    sizes that they show to be equal become one symbol.
    """
    if writer := STAGE_WRITERS.get(type(op)):
        return writer(op, operands)
    maps = IndexMaps()
    outputs = op.run(maps, operands)
    return lambda device, chooser: write_outputs(device, chooser, maps, outputs)


def write_outputs(device: Device, chooser: Chooser, maps: IndexMaps, outputs: Sequence[Any]) -> None:
    """Allocates on `device` the outputs that `maps` gave, and launches the kernels that write them."""
    written = [_write_whole(device, chooser, each, outputs) for each in maps.written_whole]
    for indices, depth in maps.range_checks:
        if not prefer(indices.count == 0):
            _launch(device, schedule.for_reductions(chooser, device.scratch, indices))
            _launch(device, schedule.for_range_check(indices, depth, device.mailbox()))
            found, index = device.wait()
            if found:
                raise out_of_depth(index, depth)
    if isinstance(first := outputs[0], Compaction):
        _launch(device, schedule.for_reductions(chooser, device.scratch, first.mask))
        run_compaction(device, schedule.for_compaction(chooser, first))
        return
    others = {position: each for position, each in enumerate(outputs) if position not in written}
    addresses = [device.output(position, each.dtype, each.shape) for position, each in others.items()]
    targets = [
        parts.Target(tensor, Buffer(tensor.dtype, address, tensor.count))
        for tensor, address in zip(others.values(), addresses, strict=True)
    ]
    write_targets(device, chooser, targets)


def write_targets(device: Device, chooser: Chooser, targets: Sequence[parts.Target]) -> None:
    filled = [target for target in targets if not prefer(target.tensor.count == 0)]
    _launch(device, schedule.for_targets(chooser, device.scratch, filled))


def _write_whole(device: Device, chooser: Chooser, whole: Scan | Scatter, outputs: Sequence[Any]) -> int | None:
    """Writes it to the output that it is, and returns that position. Any other goes to scratch memory."""
    count = whole.operand.count
    position = next((n for n, each in enumerate(outputs) if isinstance(each, Lazy) and each.rule is whole), None)
    if position is None:
        address = device.scratch(maximum(count * whole.dtype.itemsize, 1))
    else:
        address = device.output(position, whole.dtype, outputs[position].shape)
    whole.stored = Buffer(whole.dtype, address, count)
    if prefer(count == 0):
        return position
    if isinstance(whole, Scatter):
        _launch(device, schedule.for_scatter(chooser, device.scratch, whole, whole.stored))
    else:
        _launch(device, schedule.for_reductions(chooser, device.scratch, whole.operand))
        _launch(device, scans.for_scan(chooser, device.scratch, whole, whole.stored))
    return position


def _launch(device: Device, kernels: schedule.Kernels) -> None:
    for each in kernels:
        kernel = Kernel()
        for part in each:
            _WRITERS[type(part)](kernel, part)
        kernel.launch(device)
