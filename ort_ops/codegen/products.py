"""Writes a Product: as generated kernels where those are faster, and otherwise as calls of cuBLASLt."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from ort_ops import dtypes
from ort_ops.codegen.emit import STAGE_WRITERS, Operands, Write, write_targets
from ort_ops.codegen.few_rows import write_few_rows
from ort_ops.codegen.kernel import Device
from ort_ops.errors import CompileError
from ort_ops.indexmap.index import Index
from ort_ops.indexmap.lazy import Lazy
from ort_ops.indexmap.maps import IndexMaps
from ort_ops.indexmap.nodes import make
from ort_ops.indexmap.scalar import Buffer, Load, Scalar
from ort_ops.indexmap.sizes import Routine, Shape, Size, assume, is_empty, maximum, product, round_up
from ort_ops.ops.product import Factors, Product
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.library_products import WORKSPACE_BYTES, Epilogue, Matrices, epilogue_of, in_place
from ort_ops.schedule.parts import Target

_WORKSPACE_ALIGNMENT = 256

# Each writes all the outputs, or else declines before it has asked anything of the device.
_GENERATED: list[Callable[[Device, Chooser, Product, IndexMaps, Factors], bool]] = [write_few_rows]


@dataclass(eq=False)
class _Sums:
    """The rule of a product `[batch, rows, columns]`, which reads it from wherever it comes to be stored."""

    shape: Shape
    stored: Buffer

    def __call__(self, index: Index, when: Scalar | None) -> Scalar:
        return make(Load, self.stored.dtype, self.stored, index, when)


def prepare_product(op: Product, operands: Operands) -> Write:
    maps = IndexMaps()
    factors = op.factors(maps, operands)
    *batch, rows, inner = factors.left.shape
    dtype = factors.left.dtype
    shapes = [(product(batch), rows, right.shape[-1]) for right in factors.rights]
    sums = [_Sums(shape, Buffer(dtype, 0, product(shape))) for shape in shapes]
    outputs = op.finish(maps, factors, [Lazy(dtype, each.shape, each) for each in sums])
    if maps.scans or maps.range_checks or not all(isinstance(each, Lazy) for each in outputs):
        raise CompileError("a step beside the product needs kernels of its own.")

    def write(device: Device, chooser: Chooser) -> None:
        writers = [] if any(is_empty((*shape, inner)) for shape in shapes) else _GENERATED
        if not any(writer(device, chooser, op, maps, factors) for writer in writers):
            _write_calls(device, chooser, op, maps, factors, sums, outputs)

    return write


def _write_calls(
    device: Device,
    chooser: Chooser,
    op: Product,
    maps: IndexMaps,
    factors: Factors,
    sums: list[_Sums],
    outputs: list[Lazy],
) -> None:
    """A kernel for what the prologue computes, a call for each product, and a kernel for what those leave to do."""
    targets = [
        Target(each, Buffer(each.dtype, device.output(position, each.dtype, each.shape), each.count))
        for position, each in enumerate(outputs)
    ]
    read = op.products_read
    before = [target for target, products in zip(targets, read, strict=True) if not products]
    left, *rights = (_factor(device, maps, each, before) for each in (factors.left, *factors.rights))
    write_targets(device, chooser, before)

    inner = factors.left.shape[-1]
    after = {place: targets[place] for place, products in enumerate(read) if products}
    workspace = round_up(device.scratch(WORKSPACE_BYTES + _WORKSPACE_ALIGNMENT), _WORKSPACE_ALIGNMENT)
    for number, (each, right) in enumerate(zip(sums, rights, strict=True)):
        readers = [place for place, products in enumerate(read) if number in products]
        is_alone = len(readers) == 1 and read[readers[0]] == {number}
        epilogue = epilogue_of(outputs[readers[0]], each.stored, each.shape) if is_alone else None
        # A sum of no terms is filled with zeros, and nothing more is done to it.
        if epilogue and (not epilogue.adds or assume(inner != 0)):
            address = after.pop(readers[0]).buffer.address
        else:
            each.stored, epilogue = _scratch(device, each.stored.dtype, each.stored.count), Epilogue()
            address = each.stored.address
        _call(device, op, each, inner, [left, right], epilogue, address, workspace)
    write_targets(device, chooser, list(after.values()))


def _scratch(device: Device, dtype: dtypes.DType, count: Size) -> Buffer:
    return Buffer(dtype, device.scratch(maximum(count * dtype.itemsize, 1)), count)


def _factor(device: Device, maps: IndexMaps, factor: Lazy, before: list[Target]) -> Matrices:
    """Where the library reads it. If that is no input and none of `before`, it is added to them."""
    *batch, rows, columns = factor.shape
    if found := in_place(maps.reshape(factor, (product(batch), rows, columns))):
        return found
    target = next((each for each in before if each.tensor.rule is factor.rule), None)
    if target is None:
        before.append(target := Target(factor, _scratch(device, factor.dtype, factor.count)))
    return Matrices.packed(target.buffer.address, rows, columns)


def _call(
    device: Device,
    op: Product,
    sums: _Sums,
    inner: Size,
    factors: list[Matrices],
    epilogue: Epilogue,
    address: Size,
    workspace: Size,
) -> None:
    """The words are the `Form` and the `Operands` of runtime/bridge/products.h."""
    output = Matrices.packed(address, *sums.shape[1:])
    matrices = [*factors, epilogue.addend or output, output]
    has_bias, has_addend = epilogue.bias_address is not None, epilogue.addend is not None
    flags = [dtypes.ONNX_CODE[sums.stored.dtype], op.tf32, epilogue.gelu, has_bias, has_addend, op.timed]
    words: list[Size] = [*map(int, flags), *sums.shape, inner]
    for each in matrices:
        words += [int(each.transposed), each.leading, each.batch_stride]
    words += [WORKSPACE_BYTES, *(each.address for each in matrices)]
    words += [0 if epilogue.bias_address is None else epilogue.bias_address, workspace]
    words += struct.unpack("2q", struct.pack("2d", op.scale * epilogue.alpha, epilogue.beta))
    device.call(Routine.PRODUCT, words)


STAGE_WRITERS[Product] = prepare_product
