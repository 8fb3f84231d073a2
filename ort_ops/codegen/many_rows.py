"""Writes the products of many rows, with their epilogues, for Hopper's tensor cores."""

import itertools
import struct

from ort_ops.codegen.body import Body
from ort_ops.codegen.kernel import C_TYPES, Device, Kernel, block
from ort_ops.codegen.prologues import write_prologue
from ort_ops.indexmap.index import Axis
from ort_ops.indexmap.lazy import Lazy
from ort_ops.indexmap.nodes import BY_ITEM, reachable
from ort_ops.indexmap.scalar import Load
from ort_ops.indexmap.sizes import Size, round_up
from ort_ops.ops.product import Product
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.many_rows import LANES, THREADS, Group, ManyRows, is_copyable
from ort_ops.schedule.parts import Target

_MAP_BYTES = 128


def write_many_rows(device: Device, chooser: Chooser, op: Product, factor: Lazy, product: ManyRows) -> None:
    """`factor` is the left one."""
    outputs = product.epilogue.outputs
    (left,), targets = write_prologue(
        device, chooser, op, [factor], outputs, lambda x: is_copyable(x) and not x.transposed
    )

    table: list[Size] = [left.address, product.rows, product.inner, left.leading]
    for group in product.groups:
        for right in (product.rights[member] for member in group.members):
            shape = (group.columns, product.inner) if right.transposed else (product.inner, group.columns)
            table += [right.address, *shape, right.leading]
    *firsts, column_tiles = itertools.accumulate(product.column_tiles, initial=0)
    room = device.scratch((product.blocks * (1 + len(product.rights)) + 1) * _MAP_BYTES)
    tiling = [round_up(room, _MAP_BYTES), product.rows, product.depth, product.row_tiles, column_tiles]

    kernel, c_type = Kernel(THREADS, 1, prefetches=True, cluster=product.tile.cluster), C_TYPES[factor.dtype]
    kernel.include("mma", "wgmma", "bulk", "cluster", "inbox")
    tile = *product.tile, product.stages, len(product.groups), product.members
    parameters = ", ".join(map(str, [c_type, *tile, int(product.rights[0].transposed)]))
    prefetches: list[str] = []
    epilogues: list[str] = []
    for number, group in enumerate(product.groups):
        head = f"if (at.group == {number} && at.vector() < (u32){kernel.word(group.columns // LANES)})"
        prefetches += block(head, _prefetches(kernel, product, group))
        epilogues += block(head, _epilogue(kernel, product, group, targets, c_type))
    scale = f"from_bits<f32>({struct.unpack('I', struct.pack('f', op.scale))[0]:#x})"
    lines = [
        "let_next_start();",
        f"ManyRows<{parameters}> at({kernel.structure('Tiling', tiling)}, &{kernel.structure('i64', firsts)});",
        *block("const auto prefetch_inputs = [&]", prefetches, ";"),
        *block("const auto epilogue = [&]", epilogues, ";"),
        f"at.run(&{kernel.structure('Matrix', table)}, {scale}, prefetch_inputs, epilogue);",
    ]
    kernel.add("many_rows", product.blocks, lines, product.shared_bytes)
    kernel.launch(device)


def _prefetches(kernel: Kernel, product: ManyRows, group: Group) -> list[str]:
    """For what each row of the epilogue loads, such as a residual."""
    body = Body(kernel, product.items, 1)
    body.lines.append("constexpr u32 l = 0;")
    for node in reachable(product.epilogue.read(group)[2]):
        if isinstance(node, Load) and node.varies & BY_ITEM and all(isinstance(x, Axis) for x in node.index.operands()):
            base = kernel.pointer(node.buffer.address, C_TYPES[node.dtype])
            body.lines += [f"EACH_ITEM prefetch({base} + {body.index(node.index)});"] * (node.when is None)
    return body.lines


def _epilogue(kernel: Kernel, product: ManyRows, group: Group, targets: list[Target], c_type: str) -> list[str]:
    body = Body(kernel, product.items, LANES)
    first, when, values = product.epilogue.read(group)
    body.lines.append(f"{c_type} products[{product.members}][ITEMS][LANES];")
    body.lines += [f"EACH_ITEM at.read(products[{member}][i], {member}, i);" for member in range(product.members)]
    body.compute(values)
    for place, value in zip(group.outputs, values, strict=True):
        body.store(targets[place].buffer, first, value, when)
    return body.lines
