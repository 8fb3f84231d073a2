"""Reads ONNX Runtime's profile as time by operator, and says what to do about the time that stayed stock."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from ort_ops import ops, stock_ort
from ort_ops.ops import names, table
from ort_ops.passes.report import Engine, Report

RUNS = 3

_NOTABLE_SHARE = 0.05
_HOST_MS_A_NODE = 0.012  # ONNX Runtime takes about 10 µs to launch a node.
_HOLD_OTHERS = ("If", "Loop", "Scan")
_LIBRARY_WORK = ("MatMul", "Gemm", "Conv", "Attention")


@dataclasses.dataclass
class Group:
    """The nodes of one operator, in one run."""

    op_type: str
    is_ours: bool = False
    off_device: bool = False
    ms: float = 0
    nodes: float = 0
    in_float32: bool = False

    @property
    def label(self) -> str:
        return f"{'ort_ops ' * self.is_ours}{self.op_type}{' (CPU)' * self.off_device}"


def groups(events: Sequence[Mapping[str, Any]], device: str, engines: Sequence[Engine] = ()) -> list[Group]:
    """From the profile's last `RUNS` runs. Each of a profiled session's `engines` has one stage."""
    kinds = {f"{engine.name}_kernel_time": engine.stages[0][1] for engine in engines}
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")[-RUNS:]
    found: dict[tuple[str, bool, bool], Group] = {}
    for event in events:
        if not event["name"].endswith("_kernel_time") or event["ts"] < starts[0]:
            continue
        details = event["args"]
        name, operator = details["op_name"], names.operator_of(details["op_name"])
        # Ours have a number wherever a standard operator has their name.
        is_ours = operator in ops.OPS and (name != operator or not onnx.defs.has(name))
        if event["name"] in kinds:
            operator, is_ours = kinds[event["name"]], True
        if name not in _HOLD_OTHERS and not (is_ours and operator == "View"):  # In a whole engine, a view is free.
            key = operator if is_ours else name, is_ours, device == "cuda" and details["provider"] == stock_ort.CPU
            group = found.setdefault(key, Group(*key))
            group.ms += event["dur"] / 1e3 / len(starts)
            group.nodes += 1 / len(starts)
            group.in_float32 |= any("float" in tensor for tensor in details.get("output_type_shape", ()))
    return sorted(found.values(), key=lambda group: -group.ms)


def side_by_side(stock: Sequence[Group], rewritten: Sequence[Group]) -> list[dict[str, Any]]:
    """One row an operator, the slowest first."""
    empty = {"stock_ms": 0.0, "stock_nodes": 0, "rewritten_ms": 0.0, "rewritten_nodes": 0}
    rows: dict[str, dict[str, Any]] = {}
    for side, found in (("stock", stock), ("rewritten", rewritten)):
        for group in found:
            row = rows.setdefault(group.label, {"operator": group.label, **empty})
            row |= {f"{side}_ms": group.ms, f"{side}_nodes": round(group.nodes)}
    return sorted(rows.values(), key=lambda row: -max(row["stock_ms"], row["rewritten_ms"]))


def advise(found: Sequence[Group], run_ms: float, report: Report | None = None) -> list[str]:
    """For the rewritten model on CUDA, whose unprofiled run takes `run_ms`. Only a session has a `report`."""
    total_ms, nodes = sum(group.ms for group in found), round(sum(group.nodes for group in found))
    if report:
        nodes -= sum(kind != "View" for engine in report.engines for _, kind in engine.stages) - len(report.engines)
    by_remedy: dict[str, list[Group]] = {}
    for group in found:
        if not group.is_ours:
            by_remedy.setdefault(_remedy(group, is_file=report is None), []).append(group)
    advice = [
        f"{', '.join(group.label for group in members[:4])} ({share:.0%}): {remedy}"
        for remedy, members in by_remedy.items()
        if (share := sum(group.ms for group in members) / (total_ms or 1)) >= _NOTABLE_SHARE
    ]
    if run_ms < nodes * _HOST_MS_A_NODE:
        advice.append(f"The run is as long as launching its {nodes} nodes. Try a larger batch, or enable_cuda_graph.")
    return [*advice, *(report.notes if report else ())]


def _remedy(group: Group, is_file: bool) -> str:
    if group.off_device or group.op_type.startswith("Memcpy"):
        return "work on the CPU, and copies for it. Export with fixed sizes, or with types that CUDA has kernels for."
    if any(word in group.op_type for word in _LIBRARY_WORK):
        if is_file:
            return "a file leaves these to ONNX Runtime. Load it with ort_ops.InferenceSession, or use ort-ops compile."
        return f"engines do not cover these in this form.{' Try the model in float16.' * group.in_float32}"
    if group.op_type in table.OPERATORS and table.OPERATORS[group.op_type].kind:
        return "these can fuse, but would gain nothing where they stand. There is little to do."
    return "these never fuse. To merge one with its neighbours, write an operator with custom_op and a Rule for it."
