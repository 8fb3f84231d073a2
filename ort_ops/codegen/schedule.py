"""Chooses a schedule for each output of an operator, from its index map, its element size and its alignment."""

from collections.abc import Sequence

from ort_ops.codegen.bands import MAX_BANDS, add_bands
from ort_ops.codegen.compaction import run_compaction
from ort_ops.codegen.gather import Target, add_pointwise
from ort_ops.codegen.kernel import VECTOR_BYTES, Device, Kernel, aligned
from ort_ops.codegen.one_hot import add_one_hot, add_range_check
from ort_ops.codegen.periodic import add_strided
from ort_ops.codegen.reductions import add_reductions, store_reductions
from ort_ops.indexmap.algebra import out_of_depth
from ort_ops.indexmap.lazy import Band, Hot, Lazy, Strided
from ort_ops.indexmap.maps import Compaction, IndexMaps
from ort_ops.indexmap.nodes import expression_pool
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import Size
from ort_ops.ops.base import HostValue, Op


def run(op: Op, inputs: Sequence[Lazy | HostValue | None], device: Device) -> None:
    """Allocates the operator's outputs on `device`, and launches the kernels that write them."""
    maps = IndexMaps()
    with expression_pool():
        outputs = op.run(maps, inputs)
        for indices, depth in maps.range_checks:
            _check_range(device, indices, depth)
        if isinstance(outputs[0], Compaction):
            store_reductions(device, outputs[0].mask)
            run_compaction(device, outputs[0])
            return
        addresses = [device.output(position, each.dtype, each.shape) for position, each in enumerate(outputs)]
        targets = [
            Target(tensor, Buffer(tensor.dtype, address, tensor.count))
            for tensor, address in zip(outputs, addresses, strict=True)
            if tensor.count != 0
        ]
        kernel = Kernel()
        targets = add_reductions(kernel, device, targets)
        targets = _add_bands(kernel, device, targets)
        add_pointwise(kernel, [target for target in targets if not _add_by_form(kernel, target)])
        kernel.launch(device)


def _check_range(device: Device, indices: Lazy, depth: Size) -> None:
    if indices.count == 0:
        return
    store_reductions(device, indices)
    kernel = Kernel()
    add_range_check(kernel, indices, depth, device.mailbox())
    kernel.launch(device)
    found, index = device.wait()
    if found:
        raise out_of_depth(index, depth)


def _add_bands(kernel: Kernel, device: Device, targets: list[Target]) -> list[Target]:
    bands = [(each.tensor.form, each.buffer.address) for each in targets if isinstance(each.tensor.form, Band)]
    if not bands or len(bands) < len(targets):
        return targets
    first = bands[0][0]
    if any(band.buffer is not first.buffer or band.stride != first.stride for band, _ in bands):
        return targets
    while len(bands) > MAX_BANDS:
        separate = Kernel()
        add_bands(separate, bands[:MAX_BANDS])
        separate.launch(device)
        bands = bands[MAX_BANDS:]
    add_bands(kernel, bands)
    return []


def _add_by_form(kernel: Kernel, target: Target) -> bool:
    form = target.tensor.form
    if not isinstance(form, Hot | Strided) or not aligned(VECTOR_BYTES, target.buffer.address):
        return False
    if isinstance(form, Hot):
        if form.indices.reductions or form.off.reductions or form.on.reductions:
            return False
        add_one_hot(kernel, target, form)
        return True
    return add_strided(kernel, target, form)
