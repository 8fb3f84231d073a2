"""Writes a view: a copy, which the engine leaves out by giving the output the input's address."""

from collections.abc import Callable, Sequence
from typing import Any

from ort_ops.codegen.kernel import Device
from ort_ops.indexmap.maps import IndexMaps
from ort_ops.indexmap.sizes import Routine
from ort_ops.ops.engine import View
from ort_ops.schedule.choices import Chooser


def prepare_view(op: View, operands: Sequence[Any]) -> Callable[[Device, Chooser], None]:
    (result,) = op.run(IndexMaps(), operands)

    def write(device: Device, chooser: Chooser) -> None:
        address = device.output(0, result.dtype, result.shape)
        device.call(Routine.COPY, [address, operands[-1].form.address, result.count * result.dtype.itemsize])

    return write
