"""Writes a Convolution stage: one generated kernel with its epilogue, or a call of cuDNN."""

import dataclasses
import math
from collections.abc import Sequence
from operator import eq
from typing import Any

from ort_ops import dtypes
from ort_ops.codegen.body import Body, flag
from ort_ops.codegen.emit import STAGE_WRITERS, Operands, Write, write_targets
from ort_ops.codegen.kernel import C_TYPES, Device, Divisor, Kernel, block
from ort_ops.errors import InvalidInput
from ort_ops.indexmap.index import axis, weighted_sum
from ort_ops.indexmap.lazy import Lazy, Reader
from ort_ops.indexmap.maps import IndexMaps, stored
from ort_ops.indexmap.nodes import BY_ITEM, BY_LANE, make
from ort_ops.indexmap.scalar import Buffer, Given
from ort_ops.indexmap.sizes import Routine, Size, as_extent, assume, ceiling_divide, maximum, prefer, product, round_up
from ort_ops.ops.convolution import MAX_AXES, Convolution, Geometry, Window
from ort_ops.ops.fused import Program
from ort_ops.schedule import convolutions as schedule
from ort_ops.schedule.card import VECTOR_BYTES, aligned
from ort_ops.schedule.choices import Chooser
from ort_ops.schedule.parts import Target, lane_index, read
from ort_ops.schedule.pointwise import large_loads

_WORKSPACE_ALIGNMENT = 256
_ONE_PIXEL = Window(1, 1, 1, 1, 1, 0, 0)


def prepare_convolution(op: Convolution, operands: Operands) -> Write:
    geometry, maps = op.geometry(operands), IndexMaps()
    tensors: list[Any] = list(operands)
    if not all(isinstance(each.form, Buffer) and aligned(VECTOR_BYTES, each.form.address) for each in tensors):
        raise InvalidInput("the inputs of a convolution must be contiguous, and aligned to 16 bytes.")
    image, weight = (each.form for each in tensors[:2])
    own = make(Given, image.dtype, "at.sum(i, l)", BY_ITEM | BY_LANE)
    held = Lazy(image.dtype, geometry.shape, lambda index, when: own)
    result = op.finish(maps, held, operands)
    # An addend of free sizes may turn out to spread the sums, which then have to be stored first.
    is_in_place = len(result.shape) == len(geometry.shape) and all(map(assume, map(eq, result.shape, geometry.shape)))

    def write(device: Device, chooser: Chooser) -> None:
        output = Buffer(result.dtype, device.output(0, result.dtype, result.shape), result.count)
        kernels = schedule.choose(chooser, op, geometry, image.dtype)
        if kernels and is_in_place:
            return _generate(device, kernels, op, geometry, image, weight, Target(result, output))
        program, taken = Program.decode(op.epilogue), schedule.LibraryEpilogue()
        if not kernels:
            shapes = [geometry.shape, *(each.shape for each in tensors[2:])]
            taken = schedule.library_epilogue(op, shapes, geometry.kernel)
        sums, count = output, product(geometry.shape)
        if taken.steps < len(program.steps):
            sums = Buffer(image.dtype, device.scratch(maximum(count * image.dtype.itemsize, 1)), count)
        if kernels:
            _generate(device, kernels, op, geometry, image, weight, Target(held, sums))
        else:
            _call(device, op, geometry, taken, [each.form for each in tensors], sums)
        if sums is not output:
            rest = dataclasses.replace(op, epilogue=_after(program, taken.steps).encode())
            write_targets(device, chooser, [Target(rest.finish(maps, stored(sums, geometry.shape), operands), output)])

    return write


STAGE_WRITERS[Convolution] = prepare_convolution


def _after(program: Program, count: int) -> Program:
    """The steps after the first `count`, of which they read only the last. Its result is now the first input."""
    leaves = program.device_inputs + len(program.constants)

    def moved(value: int) -> int:
        return value if value < leaves else 0 if value < leaves + count else value - count

    steps = [dataclasses.replace(each, inputs=tuple(v and moved(v) for v in each.inputs)) for each in program.steps]
    return dataclasses.replace(program, steps=tuple(steps[count:]), outputs=tuple(map(moved, program.outputs)))


def _call(
    device: Device,
    op: Convolution,
    geometry: Geometry,
    epilogue: schedule.LibraryEpilogue,
    inputs: list[Buffer],
    result: Buffer,
) -> None:
    """The words are as runtime/bridge/convolutions.h has them."""
    windows = [*[_ONE_PIXEL] * (2 - len(geometry.windows)), *geometry.windows]
    workspace_bytes = schedule.workspace_bytes(op, geometry, [*inputs[:2], result])
    workspace = round_up(device.scratch(workspace_bytes + _WORKSPACE_ALIGNMENT), _WORKSPACE_ALIGNMENT)
    addends = [epilogue.residual, epilogue.bias]
    flags = [op.tf32, op.transposed, *(place is not None for place in addends), epilogue.relu, op.timed]
    words: list[Size] = [dtypes.ONNX_CODE[result.dtype], *map(int, flags), workspace_bytes]
    words += [geometry.batch, geometry.channels, geometry.filters, op.group, len(windows)]
    words += [size for window in [*windows, _ONE_PIXEL][:MAX_AXES] for size in vars(window).values()]
    words += [inputs[0].address, inputs[1].address, result.address]
    words += [0 if place is None else inputs[1 + place].address for place in addends]
    device.call(Routine.CONVOLUTION, [*words, workspace])


def _generate(device: Device, kernels: schedule.Kernels, *problem: Any) -> None:
    for how, is_taken in kernels:
        kernel = _depthwise(how, *problem) if isinstance(how, schedule.Depthwise) else _implicit(how, *problem)
        launch = kernel.assemble()
        device.launch(dataclasses.replace(launch, blocks=launch.blocks * is_taken))


def _depthwise(
    how: schedule.Depthwise, op: Convolution, geometry: Geometry, image: Buffer, weight: Buffer, target: Target
) -> Kernel:
    kernel, looped = Kernel(how.threads), geometry.windows[: -how.unrolled]
    *_, down, across = _ONE_PIXEL, *geometry.windows[-how.unrolled :]
    patches = [ceiling_divide(down.count, how.down), ceiling_divide(across.count, how.across)][-how.unrolled :]
    counts, vectors = [*(window.count for window in looped), *patches], geometry.filters // how.lanes
    threads = geometry.batch * product(counts) * vectors
    kernel.covers(threads)
    grid = [threads, down.count, across.count, math.prod(window.taps for window in looped)]
    shape = [len(counts), how.unrolled, how.lanes, how.down, how.across, down.taps, across.taps]
    shape += [down.stride if how.down > 1 else 1, across.stride if how.across > 1 else 1]
    structures = (
        kernel.structure("DepthwiseGrid", [Divisor(vectors), *grid]),
        _sliding(kernel, geometry, image, weight, counts),
    )
    head = f"const Depthwise<{C_TYPES[image.dtype]}, {', '.join(map(str, shape))}> at(block, {', '.join(structures)});"
    blocks = ceiling_divide(threads, how.threads)
    lines = [_ordered(kernel, op, blocks), head, *_epilogue(kernel, geometry, target, how.down * how.across, how.lanes)]
    kernel.add("depthwise", blocks, lines)
    return kernel


def _implicit(
    tile: schedule.Tile, op: Convolution, geometry: Geometry, image: Buffer, weight: Buffer, target: Target
) -> Kernel:
    kernel, dtype = Kernel(tile.threads, tile.resident, prefetches=True, cluster=tile.splits), image.dtype
    kernel.include("mma", "wgmma", "cluster")
    line, rows = tile.line(geometry), tile.all_rows(geometry)
    kernel.covers(rows)
    column_tiles, vectors = -(-geometry.filters // tile.columns), geometry.channels * dtype.itemsize // VECTOR_BYTES
    depth = vectors * math.prod(window.taps for window in geometry.windows) // tile.taps
    grid = [*map(Divisor, (column_tiles, vectors, line)), rows, geometry.windows[-1].count, geometry.filters, depth]
    grid.append(sweep := tile.blocks(geometry) * tile.threads * 8)
    kernel.covers(sweep + weight.count)
    loads = large_loads(read([target], axis("position", as_extent(target.buffer.count)), None), target.buffer.count)
    alike = (each.buffer for each in loads if each.dtype == dtype and prefer(each.buffer.count == target.buffer.count))
    grid.append(next((each.address for each in alike), 0))
    lanes = schedule.lanes_of(geometry, dtype)
    swept, share = (tile.threads - tile.loaders) * lanes // tile.columns, tile.rows // tile.splits
    items = max(min(share // swept, 8 // max(tile.splits, 2)), 1)
    fields = {**tile._asdict(), "axes": len(geometry.windows), "lanes": lanes}
    sweeps = [f"const Tile::Sweeps<{items}> at(tile, first);", *_epilogue(kernel, geometry, target, items, lanes)]
    sliding = _sliding(kernel, geometry, image, weight, [*geometry.shape[1:-2], line])
    constants = ", ".join(f"{name.upper()} = {each}" for name, each in fields.items())
    lines = [
        _ordered(kernel, op, tile.blocks(geometry), tile.splits),
        f"struct Tiling {{ enum : u32 {{ {constants} }}; }};",
        f"typedef Implicit<{C_TYPES[dtype]}, Tiling> Tile;",
        f"const Tile tile(block, {kernel.structure('ImplicitGrid', grid)}, {sliding});",
        '_Pragma("unroll 1")',
        *block(f"for (u32 first = 0; tile.works() && first < {share}; first += {items * swept})", sweeps),
        "tile.finish();",
    ]
    kernel.add("implicit", tile.blocks(geometry), lines, tile.shared_bytes(dtype))
    return kernel


def _ordered(kernel: Kernel, op: Convolution, blocks: Size, cluster: int = 1) -> str:
    """The line that turns the order of the clusters around. The direction is an argument, so both share a kernel."""
    last = kernel.word(blocks - cluster)
    return f"if ({kernel.word(int(op.backwards))}) block = (u32){last} - block + block % {cluster} * 2;"


def _sliding(kernel: Kernel, geometry: Geometry, image: Buffer, weight: Buffer, counts: Sequence[Size]) -> str:
    """`counts` are those of the rows or the patches along each axis."""
    kernel.include("sliding")
    kernel.covers(image.count)
    kernel.covers(weight.count)
    step: Size = geometry.channels
    axes: list[Size | Divisor] = []
    for window, count in zip(geometry.windows[::-1], counts[::-1], strict=True):
        kernel.covers(window.before + window.size + window.after)
        divisors = [Divisor(count), Divisor(window.taps)]
        axes[:0] = [*divisors, window.size, window.stride, window.dilation, window.before, step]
        step = step * window.size
    return kernel.structure(f"Sliding<{len(geometry.windows)}>", [image.address, weight.address, step, *axes])


def _epilogue(kernel: Kernel, geometry: Geometry, target: Target, items: int, lanes: int) -> list[str]:
    body, live = Body(kernel, items, lanes), flag("at.live(i)", BY_ITEM)
    pixel = axis("at.pixel(i)", as_extent(product(geometry.shape[:-1])), BY_ITEM)
    first = weighted_sum([(pixel, geometry.filters), (axis("at.column", geometry.filters // lanes), lanes)])
    body.store(target.buffer, first, Reader().read(target.tensor, first + lane_index(lanes), live), live)
    return body.lines
