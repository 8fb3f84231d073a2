"""Writes the matrix products of few rows, with their prologues and epilogues."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

from ort_ops.codegen.body import Body, flag
from ort_ops.codegen.emit import write_targets
from ort_ops.codegen.kernel import C_TYPES, Device, Kernel, block
from ort_ops.indexmap.index import axis
from ort_ops.indexmap.lazy import Lazy
from ort_ops.indexmap.maps import IndexMaps, stored
from ort_ops.indexmap.nodes import BY_ITEM, Node, reachable
from ort_ops.indexmap.scalar import Buffer, Fold, Given, Load, Scalar
from ort_ops.indexmap.sizes import Size, ceiling_divide, pinned
from ort_ops.ops.product import Factors, Product
from ort_ops.schedule import tuning
from ort_ops.schedule.card import VECTOR_BYTES, WARP, WARPS
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.few_rows import FewRows, few_rows, rows_in_memory
from ort_ops.schedule.parts import RowLayout, Target, lane_index
from ort_ops.schedule.product_tiles import RowTiling, TensorTiling, Tiling, held_layout, left_layout, tiling_for

_AWAIT = "await_inputs();"


def write_few_rows(device: Device, chooser: Chooser, op: Product, maps: IndexMaps, factors: Factors) -> bool:
    """Writes all the outputs, or else returns False and has launched nothing."""
    product = None if chooser.general else few_rows(op, maps, factors)
    tiling = product and tiling_for(chooser.card, product)
    if not product or not tiling:
        return False
    outputs = [
        Buffer(output.dtype, device.output(place, output.dtype, output.shape), output.count)
        for place, output in enumerate(product.epilogue.outputs)
    ]
    carried = [Target(product.epilogue.outputs[place], outputs[place]) for place in product.carried]
    if not tiling.computes_left:
        product, carried = replace(product, left=_in_memory(device, chooser, product, carried), carried=()), []
        tiling = replace(tiling, product=product)
    kernel = Kernel(tiling.threads, tiling.resident, prefetches=True, cluster=tiling.cluster)
    kernel.include("cluster", "few_rows")
    if isinstance(tiling, RowTiling):
        name, parameters = "Row", [product.width, tiling.pieces, tiling.depth]
        kernel.include("rows")
        prologue = _left_to_shared(kernel, tiling, carried)
    else:
        assert isinstance(tiling, TensorTiling)
        name, parameters = "Tile", [tiling.depth, tiling.ahead]
        kernel.include("mma")
        prologue = _left_to_registers(kernel, tiling, carried) if tiling.computes_left else _streamed(kernel, product)
    row_tiles = ceiling_divide(product.rows, tiling.rows)
    before, between, after = _epilogue(kernel, tiling, outputs)
    arguments = _listed(C_TYPES[product.dtype], "decltype(tile)", product.inner, int(product.transposed), *parameters)
    lines = [
        "let_next_start();",
        _tile(kernel, tiling, row_tiles),
        f"{name}Product<{arguments}> at(tile);",
        "tile.join();",
        *before,
        *block("", prologue),
        *between,
        "at.multiply();",
        "tile.gather();",
        *after,
    ]
    blocks = row_tiles * (sum(tiling.column_tiles) * tiling.cluster)
    kernel.add(f"{name.lower()}_products", blocks, lines, tiling.shared_bytes)
    kernel.launch(device)
    return True


def _tile(kernel: Kernel, tiling: Tiling, row_tiles: Size) -> str:
    product = tiling.product
    firsts = itertools.accumulate(tiling.column_tiles, initial=0)
    weights = [
        (product.weights[m], first) for group, first in zip(product.groups, firsts, strict=False) for m in group.members
    ]
    table = kernel.structure("Weight", [x for w, first in weights for x in (w.address, w.stride, w.columns, first)])
    shape = tiling.rows, tiling.columns, len(product.groups), product.members, tiling.cluster
    tiles = 1 if isinstance(tiling, RowTiling) else kernel.word(row_tiles)
    arguments = _listed(*shape, tiling.region_bytes, tiling.pitch, tiling.lanes)
    return f"Tile<{arguments}> tile(block, {kernel.word(product.rows)}, {tiles}, &{table});"


def _epilogue(kernel: Kernel, tiling: Tiling, outputs: Sequence[Buffer]) -> tuple[list[str], list[str], list[str]]:
    """Its statements for before the wait, for while the product is made, and for afterwards."""
    product, body = tiling.product, Body(kernel, tiling.items, tiling.lanes)
    groups = enumerate(zip(product.groups, product.columns, strict=True))
    shares = [product.epilogue.read(number, group, columns, tiling.lanes) for number, (group, columns) in groups]
    values = [value for share in shares for value in share.values]
    body.compute(_loads(values, product.constants))
    first = len(body.lines)
    body.compute(_loads(values))
    second = len(body.lines)
    for group, share in zip(product.groups, shares, strict=True):
        for place, value in zip(group.outputs, share.values, strict=True):
            body.store(outputs[place], share.first, value, share.when)
    return body.lines[:first], body.lines[first:second], body.lines[second:]


def _rows_of_left(kernel: Kernel, product: FewRows, layout: RowLayout) -> tuple[Body, list[Scalar]]:
    """The prologue's values on rows.cuh, after the wait, with their loads under way."""
    kernel.covers(product.left.count)
    values = product.read_prologue(layout.row, layout.first_column + lane_index(layout.lanes))
    body = Body(kernel, layout.items, layout.lanes)
    body.compute(_loads(values, product.constants))
    body.lines.append(_AWAIT)
    body.compute(_loads(values))
    return body, values


def _rows_head(layout: RowLayout, block: str, rows: int | str) -> str:
    bits, vectors = pinned(layout.thread_bits), pinned(layout.length) // layout.lanes
    return f"Rows<{layout.items}> at({block}, {rows}, {vectors}, {bits}, {1 << bits});"


def _left_to_shared(kernel: Kernel, tiling: RowTiling, carried: Sequence[Target]) -> list[str]:
    product, layout = tiling.product, left_layout(tiling.product, tiling.rows, tiling.threads)
    body, (left, *values) = _rows_of_left(kernel, product, layout)
    (text,) = body.compute([left])
    size, c_type = layout.lanes * product.dtype.itemsize, C_TYPES[product.dtype]
    to = f"left + at.row * {product.inner} + at.vector(i) * LANES"
    stores = [f"{c_type} lanes[LANES];", f"EACH_LANE lanes[l] = {text};", f"store<LANES, {size}>({to}, lanes);"]
    body.lines += block("EACH_ITEM if (at.live(i))", stores)
    when = flag("at.live(i) && tile.writes_left()", BY_ITEM)
    for target, value in zip(carried, values, strict=True):
        body.store(target.buffer, layout.row * product.inner + layout.first_column, value, when)
    sharing = 1 << pinned(layout.thread_bits)
    is_held = product.inner <= layout.items * layout.lanes * sharing
    sweeps = body.lines if is_held else block("do", body.lines, " while (at.next_sweep());")
    passes = f"for (u32 pass = 0; pass < {ceiling_divide(tiling.rows * sharing, tiling.threads)}; ++pass)"
    return [f"{c_type}* left = at.left();", *block(passes, [_rows_head(layout, "pass", tiling.rows), *sweeps])]


def _left_to_registers(kernel: Kernel, tiling: TensorTiling, carried: Sequence[Target]) -> list[str]:
    """A lane's rows go through each step together, so that they wait for memory and at barriers only once."""
    product, lanes = tiling.product, VECTOR_BYTES // tiling.product.dtype.itemsize
    first = axis("at.vector(i)", product.inner // lanes, BY_ITEM) * lanes
    rows = [axis(f"at.row({octet})", product.rows) for octet in range(tiling.rows // 8)]
    by_row = [product.read_prologue(row, first + lane_index(lanes)) for row in rows]
    body, values = Body(kernel, tiling.steps, lanes), [value for row in by_row for value in row]
    body.compute(_loads(values, product.constants))
    body.lines.append(_AWAIT)
    body.compute(_loads(values))
    by_turn = zip(*([node for node in reachable(row) if isinstance(node, Fold)] for row in by_row), strict=True)
    for turn, folds in enumerate(by_turn):
        body.compute([fold.value for fold in folds])
        body.lines += [
            f"{C_TYPES[folds[0].dtype]} folded{turn}[] = {{{_listed(*map(body.fold_own, folds))}}};",
            f"at.fold_rows<Fold_{folds[0].function}>(folded{turn}, {turn});",
        ]
        for octet, fold in enumerate(folds):
            body.provide(fold, f"folded{turn}[{octet}]")
    for octet, (row, (left, *others)) in enumerate(zip(rows, by_row, strict=True)):
        (text,) = body.compute([left])
        holds = [
            f"{C_TYPES[product.dtype]} lanes[LANES];",
            f"EACH_LANE lanes[l] = {text};",
            f"at.hold({octet}, i, lanes);",
        ]
        body.lines += block("EACH_ITEM", holds)
        for target, value in zip(carried, others, strict=True):
            body.store(target.buffer, row * product.inner + first, value, flag(f"at.writes({octet}, i)", BY_ITEM))
    return body.lines


def _streamed(kernel: Kernel, product: FewRows) -> list[str]:
    view = rows_in_memory(product.left)
    assert view is not None
    kernel.covers(view.buffer.count)
    return [
        _AWAIT,
        f"at.stream({kernel.pointer(view.address, C_TYPES[product.dtype])}, {kernel.size(view.strides[0])});",
    ]


def _in_memory(device: Device, chooser: Chooser, product: FewRows, carried: Sequence[Target]) -> Lazy:
    """Writes the carried outputs, and the left factor unless it is one of those or is in memory already."""
    left, targets = product.left, list(carried)
    homes = [left, *(stored(target.buffer, left.shape) for target in carried if target.tensor.rule is left.rule)]
    home = next(filter(rows_in_memory, homes), None)
    if home is None:
        buffer = Buffer(left.dtype, device.scratch(left.count * left.dtype.itemsize), left.count)
        targets.append(Target(left, buffer))
        home = stored(buffer, left.shape)
    if layout := held_layout(product, tuning.NORM_THREADS // WARP, tuning.NORM_THREADS):
        _write_norm(device, product, layout, targets)
    else:
        write_targets(device, chooser, targets)
    return home


def _write_norm(device: Device, product: FewRows, layout: RowLayout, targets: Sequence[Target]) -> None:
    """The time of so small a norm is all latency, which a kernel that fetches its constants early halves."""
    kernel = Kernel(tuning.NORM_THREADS, prefetches=True)
    body, (left, *carried) = _rows_of_left(kernel, product, layout)
    for target, value in zip(targets, [*carried, left], strict=False):
        body.store(target.buffer, layout.row * product.inner + layout.first_column, value, flag("at.live(i)", BY_ITEM))
    lines = ["let_next_start();", _rows_head(layout, "block", kernel.size(product.rows)), *body.lines]
    blocks = ceiling_divide(product.rows * (1 << pinned(layout.thread_bits)), tuning.NORM_THREADS)
    kernel.add("rows", blocks, lines, 8 * WARPS)
    kernel.launch(device)


def _loads(values: Sequence[Scalar], buffers: Collection[Buffer] | None = None) -> list[Scalar]:
    """The loads among what the values need that can be made at once, and that read nothing but `buffers`."""

    def is_ready(node: Node) -> bool:
        if isinstance(node, Load):
            return buffers is None or node.buffer in buffers
        return not isinstance(node, Fold | Given)

    return [node for node in reachable(values) if isinstance(node, Load) and all(map(is_ready, reachable([node])))]


def _listed(*values: object) -> str:
    return ", ".join(map(str, values))
