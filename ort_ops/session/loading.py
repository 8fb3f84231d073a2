"""Decides which model and options a session starts on. It imports the rewriter only when there is work for it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ort_ops.cuda import driver, libraries
from ort_ops.errors import CompileError
from ort_ops.runtime import native
from ort_ops.session import ort_options, preloading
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


def prepare(request: Request, route: Route, folder: Callable[[], Path], failed: Mapping[str, CompileError]) -> Loadable:
    """`folder` makes one for temporary files when it is first called. It lasts until the session has started.

    `failed` has the regions that an earlier attempt could not compile.
    """
    with preloading.rewriter():
        failure = (
            route.on_cuda
            and not request.is_ort_format
            and ort_options.why_not_started(request.options, request.providers)
        )

    from ort_ops.session import rewriting

    rewriter = rewriting.Rewriter(
        request, dataclasses.replace(route, on_cuda=False) if failure else route, folder, failed
    )
    try:
        loadable = rewriter.in_ort_format() if request.is_ort_format else rewriter.rewritten()
    except rewriting.Refused as refused:
        loadable = rewriter.as_it_is(refused.error)
    for name, error in failed.items():
        loadable.warnings.append(
            f"Region {name!r} runs as its original nodes, because its kernel did not compile: {error}"
        )
    if failure:
        message = f"Nothing is fused, because ONNX Runtime did not start on CUDA: {failure!r}"
        loadable.report.notes.append(message)
        loadable.warnings.append(message)
    return loadable
