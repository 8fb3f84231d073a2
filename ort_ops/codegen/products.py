"""Writes a Product: as generated kernels where those are faster, and otherwise as calls of cuBLASLt."""

import struct

from ort_ops import dtypes
from ort_ops.codegen.emit import STAGE_WRITERS, Operands, Write, write_targets
from ort_ops.codegen.few_rows import write_few_rows
from ort_ops.codegen.kernel import Device
from ort_ops.codegen.many_rows import write_many_rows
from ort_ops.codegen.prologues import scratch_for, write_prologue
from ort_ops.errors import CompileError
from ort_ops.indexmap.lazy import Lazy
from ort_ops.indexmap.maps import IndexMaps
from ort_ops.indexmap.sizes import Routine, Size, is_empty, minimum, round_up
from ort_ops.ops.product import LEAST_FOR_TF32, Factors, Product
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.library_products import WORKSPACE_BYTES, Epilogue, Matrices, Sums, finishes
from ort_ops.schedule.many_row_tiles import best_tiling
from ort_ops.schedule.many_rows import many_rows

_WORKSPACE_ALIGNMENT = 256


def prepare_product(op: Product, operands: Operands) -> Write:
    maps = IndexMaps()
    factors = op.factors(maps, operands)
    inner, sums = factors.left.shape[-1], [Sums(factors.left, right) for right in factors.rights]
    outputs = op.finish(maps, factors, [each.tensor for each in sums])
    if maps.written_whole or maps.range_checks or not all(isinstance(each, Lazy) for each in outputs):
        raise CompileError("a step beside the product needs kernels of its own.")

    def write(device: Device, chooser: Chooser) -> None:
        has_work = not any(is_empty((*each.shape, inner)) for each in sums)
        if has_work and write_few_rows(device, chooser, op, maps, factors):
            return
        finished = finishes(op, sums, outputs, inner)
        largest = many_rows(chooser, op, maps, factors) if has_work else None
        if largest and (tiling := best_tiling(chooser, largest, finished)):
            write_many_rows(device, chooser, op, factors.left, tiling)
        else:
            _write_calls(device, chooser, op, factors, sums, outputs, finished)

    return write


def _write_calls(
    device: Device,
    chooser: Chooser,
    op: Product,
    factors: Factors,
    sums: list[Sums],
    outputs: list[Lazy],
    finished: dict[int, tuple[int, Epilogue]],
) -> None:
    """A kernel for what the prologue computes, a call for each product, and a kernel for what those leave to do."""
    (left, *rights), targets = write_prologue(device, chooser, op, [factors.left, *factors.rights], outputs)
    after = {place: targets[place] for place, products in enumerate(op.products_read) if products}
    workspace = round_up(device.scratch(WORKSPACE_BYTES + _WORKSPACE_ALIGNMENT), _WORKSPACE_ALIGNMENT)
    for number, (each, right) in enumerate(zip(sums, rights, strict=True)):
        place, epilogue = finished.get(number, (None, Epilogue()))
        each.stored = scratch_for(device, each.tensor) if place is None else after.pop(place).buffer
        _call(device, op, each, factors.left.shape[-1], [left, right], epilogue, workspace)
    write_targets(device, chooser, list(after.values()))


def _call(
    device: Device,
    op: Product,
    sums: Sums,
    inner: Size,
    factors: list[Matrices],
    epilogue: Epilogue,
    workspace: Size,
) -> None:
    """The words are the `Form` and the `Operands` of runtime/bridge/products.h."""
    output = Matrices.packed(sums.stored.address, *sums.shape[1:])
    matrices = [*factors, epilogue.addend or output, output]
    has_bias, has_addend = epilogue.bias_address is not None, epilogue.addend is not None
    tf32 = minimum(inner * sums.shape[-1] // LEAST_FOR_TF32, int(op.tf32))
    flags = [epilogue.gelu, has_bias, has_addend, op.timed]
    words: list[Size] = [dtypes.ONNX_CODE[sums.stored.dtype], tf32, *map(int, flags), *sums.shape, inner]
    for each in matrices:
        words += [int(each.transposed), each.leading, each.batch_stride]
    words += [WORKSPACE_BYTES, *(each.address for each in matrices)]
    words += [0 if epilogue.bias_address is None else epilogue.bias_address, workspace]
    words += struct.unpack("2q", struct.pack("2d", op.scale * epilogue.alpha, epilogue.beta))
    device.call(Routine.PRODUCT, words)


STAGE_WRITERS[Product] = prepare_product
