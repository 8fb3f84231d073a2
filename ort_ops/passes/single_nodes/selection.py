"""Decides whether a node gains from our kernel with nothing to fuse it with: a one-step region, or one of the five."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import onnx
import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from ort_ops import stock_ort
from ort_ops.ops.table import Form, Kind, Trait, entry
from ort_ops.passes import cost
from ort_ops.passes.single_nodes.lowering import Lowered
from ort_ops.passes.state import Goal
from ort_ops.shapes import placement
from ort_ops.symbolic.site import Site

_Types = tuple[ir.DataType, ...]


@dataclasses.dataclass(frozen=True)
class Verdict:
    take: bool
    reason: str


def judge(site: Site, lowered: Lowered, goal: Goal, left_to_ort: Mapping[ir.Node, str]) -> Verdict:
    """Whether to replace a Cast, Tile, Split, OneHot or NonZero node by the domain's own."""
    if goal is Goal.ALL:
        return Verdict(True, "select='all' takes every node that it can")
    if lowered.invalid:
        return Verdict(True, "ONNX Runtime refuses it")
    if fault := entry(site.node).stock_fault(site):
        return Verdict(True, f"ONNX Runtime {fault}")
    if not _loads_on_cpu(site.op, site.opset, _input_types(site), lowered.output_dtype):
        return Verdict(True, f"ONNX Runtime has no CPU kernel for {_describe(site)}")
    if goal is Goal.NEED:
        return Verdict(False, "ONNX Runtime can run it as it is")
    if site.facts.on_host(site.node.outputs[0]):
        return Verdict(False, "it is shape arithmetic or a constant, which stays on the CPU")
    if site.node in left_to_ort:
        return Verdict(False, left_to_ort[site.node])
    if placement.guards_feed(site):
        return Verdict(False, "it takes a size from a model input, which a captured CUDA graph would freeze")
    return judge_speed(site, lowered.form)


def judge_speed(site: Site, form: Form) -> Verdict:
    operator = entry(site.node)
    if not operator.stock_runs_on_cuda(site):
        return Verdict(True, f"ONNX Runtime would move it to the CPU, for lack of a GPU kernel for {_describe(site)}")
    if not _is_slow_in_stock(site, form, operator.traits):
        return Verdict(False, "it has no neighbour to merge with, and ONNX Runtime's own kernel is as fast")
    values = site.node.inputs[:1] if form.kind is Kind.REDUCTION else site.node.outputs
    size = sum(math.inf if site.facts[value].guess is None else cost.value_bytes(site.facts, value) for value in values)
    # Stock's compaction makes more passes, and reads its counts back, at any size.
    if size <= cost.SMALL_BYTES and form.kind is not Kind.COMPACTION:
        return Verdict(False, "its tensors are too small for any kernel to be faster")
    return Verdict(True, "the ort_ops kernel is faster")


def _is_slow_in_stock(site: Site, form: Form, traits: Trait) -> bool:
    if form.kind is Kind.RESHAPE or Trait.FAST_STOCK in traits:
        return False
    if form.kind is not Kind.POINTWISE or Trait.SLOW_STOCK in traits:
        return form.kind is Kind.REDUCTION or Trait.SLOW_STOCK in traits
    output = site.node.outputs[0]
    broadcasts = any(1 < site.facts.count(value) < site.facts.count(output) for value in site.node.inputs if value)
    # Stock's functions of one tensor load an element at a time, which 16-bit elements make slow.
    return broadcasts or (len(form.operands) == 1 and cost.item_bytes(site.facts, output) == 2)


def _input_types(site: Site) -> _Types:
    return tuple(fact.dtype for fact in site.inputs if fact.dtype is not None)


def _describe(site: Site) -> str:
    return f"inputs of type {', '.join(dtype.name.lower() for dtype in _input_types(site))}"


@functools.lru_cache(maxsize=1024)
def _loads_on_cpu(op_type: str, opset: int, inputs: _Types, output: ir.DataType) -> bool:
    """Asks the installed ONNX Runtime, with a model of one node."""
    described = [onnx.helper.make_tensor_value_info(f"x{index}", dtype, None) for index, dtype in enumerate(inputs)]
    # Without these, the node would be refused before a kernel is looked for.
    required = {"to": int(output)} | ({"num_outputs": 1} if len(inputs) == 1 else {})
    node = onnx.helper.make_node(op_type, [value.name for value in described], ["y"])
    declared = onnx.defs.get_schema(op_type, opset).attributes
    node.attribute.extend(onnx.helper.make_attribute(name, required[name]) for name in required if name in declared)
    graph = onnx.helper.make_graph([node], "probe", described, [onnx.helper.make_tensor_value_info("y", output, None)])
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", opset)])
    try:
        stock_ort.probe(model.SerializeToString())
    except ort_errors.NotImplemented:
        return False
    except (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.InvalidGraph):
        pass  # The opset is too new for it, and our node would not change that.
    return True
