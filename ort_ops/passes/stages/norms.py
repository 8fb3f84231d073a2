"""Writes out ORT's norms that are more than one step. Regions put them together again."""

from collections.abc import Callable, Container, Mapping

import numpy as np
import onnx_ir as ir

from ort_ops.graph import editing
from ort_ops.passes.stages.convolutions.norms import Norm, write_norm
from ort_ops.passes.stages.convolutions.writing import Writer
from ort_ops.passes.state import State
from ort_ops.symbolic.site import CONTRIB, NO_ANSWER, Site, Unknown, attributes_of

_OLDEST_OPSET = 11
_EPSILON = 1e-12

_Outputs = dict[int, ir.Value]
_Expansion = Callable[[Writer, Site], _Outputs]


def expand_sums(state: State, leave: Container[ir.Node]) -> bool:
    """Those that have a sum or a lookup in front."""
    return _expand(state, leave, _SUMS)


def expand_group_norms(state: State, leave: Container[ir.Node]) -> bool:
    """As nodes, what is computed from the statistics is written once for each channel."""
    return _expand(state, leave, {"GroupNorm": _group_norm})


def _expand(state: State, leave: Container[ir.Node], expansions: Mapping[str, _Expansion]) -> bool:
    changed = False
    for node in list(editing.all_nodes(state.model.graph)):
        expansion = expansions.get(node.op_type) if node.domain == CONTRIB else None
        if expansion is None or node in leave or state.opset < _OLDEST_OPSET:
            continue
        write = Writer(state.opset)
        try:
            outputs = expansion(write, state.site(node))
            read = {value: outputs[position] for position, value in enumerate(node.outputs) if editing.is_read(value)}
        except (*NO_ANSWER, KeyError):
            state.decline(node, "its operands' shapes are unknown, or its statistics are read")
            continue
        write.name_after(node, state.bodies.names)
        editing.splice([node], write.nodes, list(read), list(read.values()))
        changed = True
    return changed


def _given(site: Site, *positions: int) -> list[ir.Value | None]:
    return [site.node.inputs[position] for position in positions if site.has(position)]


def _sum(write: Writer, values: list[ir.Value | None]) -> ir.Value:
    """It is rounded once."""
    return write("Add" if len(values) == 2 else "Sum", *values)


def _require_rows(site: Site, length: object, *positions: int) -> None:
    """Stock refuses any other shape of these operands, which the standard operators would broadcast."""
    if any(site.dims(position) != (length,) for position in positions if site.has(position)):
        raise Unknown


def _skip_norm(write: Writer, site: Site) -> _Outputs:
    is_centred = site.op == "SkipLayerNormalization"
    factors, bias = ((2, 3), 4) if is_centred else ((2,), 3)
    _require_rows(site, site.dims(2, 1)[0], *factors, bias)
    total = _sum(write, _given(site, 0, 1, bias))
    norm = "LayerNormalization" if is_centred else "SimplifiedLayerNormalization"
    return {
        0: write(norm, total, *_given(site, *factors), axis=-1, epsilon=site.attribute("epsilon", _EPSILON)),
        3: total,
    }


def _skip_group_norm(write: Writer, site: Site) -> _Outputs:
    (channels,), skip = site.dims(1, 1), site.node.inputs[3]
    _require_rows(site, channels, 2, 4)
    if not site.attribute("channels_last", 1) or not isinstance(channels, int):
        raise Unknown
    if len(site.dims(3)) == 2:
        skip = write("Reshape", skip, [0, 1, 1, channels])
    total = _sum(write, [*_given(site, 0), skip, *_given(site, 4)])
    result = write("GroupNorm", total, *_given(site, 1, 2), **attributes_of(site.node))
    write.nodes[-1].domain = CONTRIB
    return {0: result, 1: total}


def _group_norm(write: Writer, site: Site) -> _Outputs:
    channels, groups, image = site.dims(0, 4)[3], site.attribute("groups"), site.node.inputs[0]
    _require_rows(site, channels, 1, 2)
    if not site.attribute("channels_last", 1) or not isinstance(channels, int) or image is None:
        raise Unknown
    if not 0 < groups <= channels or channels % groups or len(site.dims()) != 4:
        raise Unknown
    return {0: write_norm(write, Norm([site.node], site, 4, channels, groups), image)}


def _embed_norm(write: Writer, site: Site) -> _Outputs:
    ids, segment_ids, words, positions, segments, *_ = site.node.inputs
    _require_rows(site, site.dims(2, 2)[1], 5, 6)
    if len(site.dims()) != 2 or site.has(1) != site.has(4):
        raise Unknown
    shape = write("Shape", ids)
    if site.has(8):
        placed = write("Gather", positions, *_given(site, 8))
    else:
        placed = write("Slice", positions, [0], write("Gather", shape, [1]))
    segmented = [write("Gather", segments, segment_ids)] if site.has(1) else []
    total = _sum(write, [write("Gather", words, ids), *segmented, placed])
    epsilon = site.attribute("epsilon", _EPSILON)
    outputs = {0: write("LayerNormalization", total, *_given(site, 5, 6), axis=-1, epsilon=epsilon), 2: total}
    if site.attribute("mask_index_type", 1) == 1:
        outputs[1] = _first_masked(write, site, shape)
    return outputs


def _first_masked(write: Writer, site: Site, shape: ir.Value) -> ir.Value:
    """The place of the first 0 in each row of the mask, or else its length. With no mask, stock gives zeros."""
    if site.has(7):
        zero, one = (write.constant(number, np.int32) for number in (0, 1))
        length = write("Cast", write("Gather", shape, 1), to=ir.DataType.INT32)
        places = write("Where", write("Equal", *_given(site, 7), zero), write("Range", zero, length, one), length)
    else:
        places = write("Sub", *_given(site, 0, 0))
    if site.opset < 18:
        return write("ReduceMin", places, axes=[1], keepdims=0)
    return write("ReduceMin", places, [1], keepdims=0)


_SUMS: dict[str, _Expansion] = {
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "SkipGroupNorm": _skip_group_norm,
    "EmbedLayerNormalization": _embed_norm,
}
