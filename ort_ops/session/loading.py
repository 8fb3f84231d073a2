"""Decides which model and options a session starts on. It imports the rewriter only when there is work for it."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from ort_ops.cuda import driver, libraries
from ort_ops.runtime import native
from ort_ops.session import ort_optimiser, ort_options, preloading
from ort_ops.session.ort_optimiser import Failed
from ort_ops.session.request import Loadable, Request, Route
from ort_ops.stock_ort import CPU, CUDA

# These name the model's own nodes or files, or change a graph anew each time that it is loaded.
_ENTRIES_FOR_STOCKS_GRAPH = (
    "ep.context_enable",
    "session.collect_node_memory_stats_to_file",
    "session.compile_only",
    "session.gqa_value_layout",
    "session.layer_assignment_settings",
    "session.moe.offload.mode",
    "session.name_based_layer_assignment",
    "session.node_partition_config_file",
    "session.resource_cuda_partitioning_settings",
)


def route_of(request: Request) -> Route:
    names = request.provider_names
    no_bridge = native.why_unavailable()
    obstacle = None
    if CUDA in names:
        libraries.load()
        entries = [key for key in _ENTRIES_FOR_STOCKS_GRAPH if ort_options.entry(request.options, key)]
        entries = [key for key in entries if ort_options.entry(request.options, key) != "0"]
        if reason := no_bridge or driver.why_unusable():
            obstacle = f"our CUDA kernels cannot run: {reason}"
        elif names[0] != CUDA:
            obstacle = f"{names[0]} comes before {CUDA}."
        elif entries:
            obstacle = f"the config entry {entries[0]} is meant for the model's own graph."
    on_cuda = CUDA in names and not obstacle
    # Some providers ignore domains: TensorRT would take our Split for the standard one.
    meets_others = not on_cuda and names[:1] != [CPU] and not {CPU, CUDA}.issuperset(names)
    if meets_others or request.providers_are_in_options:
        target = "standard"
    else:
        target = "extensions" if no_bridge or (CUDA in names and driver.why_unusable()) else "native"
    return Route(on_cuda, target, (f"Nothing is fused, because {obstacle}",) if obstacle else ())


def shortfalls(request: Request, used: Sequence[str]) -> list[str]:
    """Warnings that only the providers of the started session can show."""
    if CUDA in request.provider_names and CUDA not in used:
        return ["ONNX Runtime cannot use CUDA, so the model runs on the CPU. Run `ort-ops doctor` for the cause."]
    if request.providers_are_in_options and CUDA in used:
        return [f"Nothing is fused, because {CUDA} was added to the options. Give it in `providers`."]
    return []


def prepare(request: Request, route: Route, folder: Callable[[], Path]) -> Loadable:
    """`folder` makes one for temporary files when it is first called. It lasts until the session has started."""
    after_optimiser = route.on_cuda and request.select == "profitable" and not request.is_ort_format
    attempt = None
    if after_optimiser and not request.repair:
        # Most models load as they are, and their weights then never pass through Python.
        with preloading.rewriter():
            attempt = ort_optimiser.optimise(request, request.source, None, folder)

    from ort_ops.session import rewriting

    rewriter = rewriting.Rewriter(request, route, folder)
    if request.is_ort_format:
        return rewriter.in_ort_format()
    try:
        if not after_optimiser:
            return rewriter.directly()
        if isinstance(attempt, Failed):
            needs_help = not attempt.for_want_of_cuda
        else:
            needs_help = attempt is None or rewriting.has_lost_nodes(attempt, request.source)
        before = None
        if needs_help or attempt is None:
            model, data_folder, before = rewriter.for_optimiser()
            attempt = ort_optimiser.optimise(request, model, data_folder, folder)
        if not isinstance(attempt, Failed):
            return rewriter.after_optimiser(attempt, before)
        if attempt.for_want_of_cuda:
            loadable = rewriting.Rewriter(request, dataclasses.replace(route, on_cuda=False), folder).directly()
            message = f"Nothing is fused, because ONNX Runtime did not start on CUDA: {attempt.reason!r}"
        else:
            loadable = rewriter.directly()
            message = f"Rewritten before ONNX Runtime's optimiser, which may fuse less. After it: {attempt.reason!r}"
        loadable.report.notes.append(message)
        loadable.warnings.append(message)
        return loadable
    except rewriting.Refused as refused:
        return rewriter.as_it_is(refused.error)
