"""Allocates a Product's outputs, and writes the factors that have to be in memory before it multiplies."""

from collections.abc import Callable, Sequence

from ort_ops.codegen.emit import write_targets
from ort_ops.codegen.kernel import Device
from ort_ops.indexmap.lazy import Lazy
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import maximum
from ort_ops.ops.product import Product
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.library_products import Matrices, in_place
from ort_ops.schedule.parts import Target


def write_prologue(
    device: Device,
    chooser: Chooser,
    op: Product,
    factors: Sequence[Lazy],
    outputs: Sequence[Lazy],
    is_readable: Callable[[Matrices], bool] = lambda matrices: True,
) -> tuple[list[Matrices], list[Target]]:
    """Where the factors are, and all the outputs. Those that read no product have been written, in the same kernel."""
    targets = [
        Target(each, Buffer(each.dtype, device.output(place, each.dtype, each.shape), each.count))
        for place, each in enumerate(outputs)
    ]
    written = [target for target, products in zip(targets, op.products_read, strict=True) if not products]

    def home(factor: Lazy) -> Matrices:
        if (found := in_place(factor)) and is_readable(found):
            return found
        target = next((each for each in written if each.tensor.rule is factor.rule), None)
        if target is None:
            written.append(target := Target(factor, scratch_for(device, factor)))
        return Matrices.packed(target.buffer.address, *factor.shape[-2:])

    homes = list(map(home, factors))
    write_targets(device, chooser, written)
    return homes, targets


def scratch_for(device: Device, tensor: Lazy) -> Buffer:
    return Buffer(tensor.dtype, device.scratch(maximum(tensor.count * tensor.dtype.itemsize, 1)), tensor.count)
