"""Carries out the user's `Wishes`: finds the nodes to keep, and fixes free sizes."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops.errors import InvalidInput
from ort_ops.graph import editing
from ort_ops.passes.wishes import Wishes
from ort_ops.shapes import Facts

KEPT = "you asked to keep it"


def kept_nodes(model: ir.Model, wishes: Wishes) -> list[ir.Node]:
    """With the nodes in their subgraphs."""
    wanted = set(wishes.keep)
    named = [node for node in editing.model_nodes(model) if wanted & _names(node)] if wanted else []
    inner = (each for node in named for graph in editing.subgraphs(node) for each in editing.all_nodes(graph))
    return [*named, *inner]


def check_kept(model: ir.Model, wishes: Wishes) -> None:
    """A standard operator need not occur, so that one list can serve many models."""
    known = {name for node in editing.model_nodes(model) for name in _names(node)} if wishes.keep else set()
    for name in wishes.keep:
        if name not in known and not (name.isascii() and onnx.defs.has(name)):
            raise InvalidInput(f"keep names {name!r}, which is no node of the model and no operator. Check it.")


def _names(node: ir.Node) -> set[str]:
    return {editing.label(node), node.op_type}


def fix_sizes(graph: ir.Graph, wishes: Wishes, example_inputs: Mapping[str, np.ndarray] | None) -> None:
    """Writes them into the inputs' shapes, which ONNX Runtime checks each feed against."""
    sizes = dict(wishes.sizes)
    free = sorted({name for value in graph.inputs for name in map(_axis_name, value.shape or ()) if name})
    if unknown := [name for name in sizes if name not in free]:
        raise InvalidInput(f"No input has a free axis {unknown[0]!r} to fix. The free axes are {free[:20]}.")
    for value in graph.inputs if sizes else ():
        names = list(map(_axis_name, value.shape or ()))
        for name, size in zip(names, np.shape((example_inputs or {}).get(value.name or "", 0)), strict=False):
            if sizes.get(name, size) != size:
                raise InvalidInput(f"Input {value.name!r} has {name} = {size}, which is fixed to {sizes[name]}.")
        if value.shape is not None:
            value.shape = _with_sizes(value.shape, [sizes.get(name) for name in names])


def declare_outputs(graph: ir.Graph, facts: Facts) -> None:
    """Gives the outputs' free axes the sizes that are now proven."""
    for value in graph.outputs:
        dims = facts[value].dims
        if value.shape is not None and dims is not None and len(dims) == len(value.shape):
            value.shape = _with_sizes(value.shape, [dim if isinstance(dim, int) else None for dim in dims])


def _axis_name(dim: int | ir.SymbolicDim) -> str:
    return "" if isinstance(dim, int) else dim.value or ""


def _with_sizes(shape: ir.Shape, sizes: list[int | None]) -> ir.Shape:
    edited = shape.copy()
    for axis, size in enumerate(sizes):
        if size is not None and not isinstance(shape[axis], int):
            edited[axis] = size
    return edited
