"""Takes an Attention stage to its launches."""

from ort_ops.codegen.emit import STAGE_WRITERS, Operands, Write, write_outputs, write_targets
from ort_ops.codegen.kernel import Device
from ort_ops.indexmap.lazy import Lazy
from ort_ops.indexmap.maps import IndexMaps, stored
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import maximum
from ort_ops.ops.attention import Attention
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.parts import Target


def write_attention(op: Attention, operands: Operands) -> Write:
    maps = IndexMaps()
    outputs = op.run(maps, operands)
    op.problem(operands)  # What it assumes of the sizes narrows a general plan too.

    def write(device: Device, chooser: Chooser) -> None:
        write_outputs(device, chooser, maps, outputs)

    return write


def write_kept(device: Device, chooser: Chooser, op: Attention, operands: Operands) -> list[Lazy]:
    """Writes `op.kept` in one launch, to the stage's further outputs and to scratch memory. Gives the stored forms."""
    targets = []
    for place, tensor in enumerate(op.kept(IndexMaps(), operands)):
        if place < op.written:
            address = device.output(1 + place, tensor.dtype, tensor.shape)
        else:
            address = device.scratch(maximum(tensor.count * tensor.dtype.itemsize, 1))
        targets.append(Target(tensor, Buffer(tensor.dtype, address, tensor.count)))
    write_targets(device, chooser, targets)
    return [stored(each.buffer, each.tensor.shape) for each in targets]


STAGE_WRITERS[Attention] = write_attention
