"""`compile`: from a model's file to a folder that runs without Python."""

import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_ops import dtypes, ops, shapes, stock_ort
from ort_ops.compiled import archive, bodies, building, cards, folder
from ort_ops.compiled.building import Key, Progress
from ort_ops.cuda import nvrtc
from ort_ops.custom import definition
from ort_ops.custom.cuda_source import CudaOp
from ort_ops.custom.launches import UserKernels
from ort_ops.errors import InvalidInput, InvalidModel
from ort_ops.graph import editing, inlining
from ort_ops.graph.bodies import op_of
from ort_ops.ops import names
from ort_ops.ops.engine import Program
from ort_ops.passes import engines
from ort_ops.passes.report import Report
from ort_ops.passes.state import State, Target
from ort_ops.rewrite.engines import for_engine
from ort_ops.runtime import engines as engine_nodes
from ort_ops.runtime import native
from ort_ops.runtime.bridge.library import library, library_path
from ort_ops.session import InferenceSession
from ort_ops.storage import files

_DOMAIN = "ort_ops.compiled."
_DIGEST_LENGTH = 24
_KNOWN_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.")


def compile(
    model: files.PathLike,
    output: files.PathLike,
    architectures: Sequence[str] | None = None,
    *,
    example_inputs: Mapping[str, np.ndarray] | None = None,
    repair: bool = False,
    keep: Collection[str] = (),
    sizes: Mapping[str, int] | None = None,
    specialise: bool = True,
    tune: bool = False,
    tf32: bool = True,
    progress: Progress | None = None,
) -> Report:
    """Writes the folder `output`, whole or not at all: `model.onnx`, its weights, and the library `libort_ops.so`.

    It needs NVRTC, and no GPU. `repair`, `keep` and `sizes` are those of `InferenceSession`.

    Args:
        model: The path of an ONNX model.
        architectures: Such as ["sm_80", "sm_90"]. By default this machine's GPU, or else sm_80, sm_86 and sm_90.
        example_inputs: Arrays by input name. Their shapes get specialised kernels, beside those that are guessed.
        specialise: False leaves only the general kernels, and lets no algorithm change once sizes recur.
        tune: Times the schedules for `example_inputs` on this machine's GPU, as `InferenceSession.warm` does.
        tf32: The CUDA provider's `use_tf32`, which a compiled model cannot ask for.
        progress: Hears what is being done, how much of it is, and how much there is.
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"compile takes a model's path, not a {type(model).__name__}. Save the model first.")
    if tune and not (specialise and example_inputs):
        raise InvalidInput("Tuning chooses among the specialised kernels for given sizes. Give example inputs.")
    library()
    codes, progress = cards.codes_for(architectures, tune), progress or (lambda *_: None)
    with folder.replacing(Path(output), Path(model)) as partial:
        progress("Rewriting", 0, 1)
        target = Target(codes[-1].architecture, tf32, timed=specialise)
        state, described = for_engine(
            model, target, example_inputs=example_inputs, repair=repair, keep=keep, sizes=sizes
        )
        _refuse_python(state, with_source=False)
        if tune and example_inputs:
            progress("Tuning", 0, 1)
            _tune(model, example_inputs, tf32, repair=repair, keep=keep, sizes=sizes)
        keys = {name: (op, inputs) for name, op, inputs in described}
        reasons = {node: why for node in _ours(state) if (why := _why_unknown(state, node, node.name in keys))}
        wanted = dict.fromkeys(keys[str(node.name)] for node in _ours(state) if node not in reasons)
        built = building.build(list(wanted), codes, specialise, progress)
        for node in _ours(state):
            if node not in reasons and (error := built.failures.get(keys[str(node.name)])):
                reasons[node] = str(error).rstrip(".")
        _put_back(state, reasons)
        engines.form(state, with_bodies=True)
        _refuse_python(state, with_source=True)

        numbers: dict[Key, int] = {}
        operators = {node: _operator(node, f"{node.op_type}_{n}", keys, numbers) for n, node in enumerate(_ours(state))}
        stages = [built.stages[key][0] for key in numbers]
        major, minor = nvrtc.version()
        content = archive.contents(
            1000 * major + 10 * minor, stages, list(operators.values()), built.cards(codes, list(numbers))
        )
        _write(state.model, {node: each.name for node, each in operators.items()}, content, model, partial, progress)
    return state.report


def _tune(model: files.PathLike, feeds: Mapping[str, np.ndarray], tf32: bool, **steering: Any) -> None:
    """A session leaves the winners in the cache."""
    providers = [(stock_ort.CUDA, {"use_tf32": int(tf32)})]
    try:
        InferenceSession(model, None, providers, example_inputs=feeds, enable_fallback=0, **steering).warm(feeds)
    except stock_ort.ERRORS as error:
        raise InvalidInput(f"The model cannot be tuned, since it does not run on the example inputs: {error}") from None


def _ours(state: State) -> list[ir.Node]:
    return [node for node in editing.all_nodes(state.model.graph) if node.domain == ops.DOMAIN]


def _refuse_python(state: State, with_source: bool) -> None:
    """A node that a rule made has a body, which takes its place."""
    others = set()
    for node in editing.all_nodes(state.model.graph):
        op = definition.find(node.domain, node.op_type)
        if node.op_identifier() in state.model.functions or node.domain in ("", ops.DOMAIN):
            continue
        if op is None:
            others |= set() if node.domain.startswith(_KNOWN_DOMAINS) else {f"{node.domain}::{node.op_type}"}
        elif not isinstance(op, CudaOp):
            raise InvalidModel(
                f"{op.name} node {editing.label(node)!r} needs Python. Define the operator with ort_ops.cuda_op."
            )
        elif with_source:
            raise InvalidModel(
                f"{op.name} node {editing.label(node)!r} cannot be compiled, since it is kept as it is, or the types "
                "of its inputs and outputs are not known."
            )
    if with_source:
        state.report.notes += [
            f"{name} is not defined here. Import the code that defines it, or register its own library too."
            for name in sorted(others)
        ]


def _why_unknown(state: State, node: ir.Node, is_described: bool) -> str | None:
    """A session meets a wrong guess by recording another plan. A compiled model would have to fail."""
    if not is_described:
        return "it is malformed, or its inputs' types or ranks are not known"
    host_inputs = op_of(node).host_inputs
    for position, value in enumerate(node.inputs):
        dims = () if value is None else state.facts[value].dims
        if dims is None or (position in host_inputs and not all(isinstance(dim, int) for dim in dims)):
            return f"the model does not fix the {'length' if dims else 'rank'} of {value and value.name!r}"
    return None


def _put_back(state: State, reasons: Mapping[ir.Node, str]) -> None:
    """Leaves to stock kernels the nodes that only Python could plan for."""
    for node, reason in reasons.items():
        stage = op_of(node) if node.op_type == UserKernels.__name__ else None
        if stage or node.op_identifier() not in state.model.functions:
            kind = stage.title if isinstance(stage, UserKernels) else node.op_type
            raise InvalidModel(f"{kind} node {editing.label(node)!r} cannot be compiled: {reason}.")
        state.report.undo_region(str(node.name), reason)
    inlining.inline_bodies(state.model, reasons.__contains__)
    inlining.inline_rule_bodies(state.model)
    shapes.refresh(state.model, state.facts)


def _operator(node: ir.Node, name: str, keys: Mapping[str, Key], numbers: dict[Key, int]) -> archive.Operator:
    """`numbers` gains the stages that are new."""
    if node.op_type == names.ENGINE:
        program = Program.decode(node.attributes["program"].as_string(), ops.build)
        inputs, members, table = engine_nodes.INPUTS, [stage.name for stage in program.stages], program.table()
    else:
        inputs, members, table = native.inputs_of(type(op_of(node))), [str(node.name)], []
    stages = [numbers.setdefault(keys[member], len(numbers)) for member in members]
    labels = [f"{keys[member][0].title} node {member!r}" for member in members]
    types = [dtypes.ONNX_CODE[dtypes.from_onnx(value.dtype)] if value.dtype else 0 for value in node.outputs]
    return archive.Operator(name, inputs, types, stages, labels, table)


def _write(
    model: ir.Model, nodes: Mapping[ir.Node, str], content: bytes, source: files.PathLike, to: Path, progress: Progress
) -> None:
    """The domain is named for all that the folder holds, so it is filled in last."""
    blank = _DOMAIN + os.urandom(_DIGEST_LENGTH // 2).hex()
    bodies.move(model, nodes, blank)
    proto = files.to_proto(model)
    path, weights, made = to / folder.MODEL, to / folder.WEIGHTS, to / folder.LIBRARY
    files.save(proto, path, source, lambda done, total: progress("Writing", done, total), data_name=weights.name)
    parts = path.read_bytes().split(blank.encode())
    digest = hashlib.sha256(b"".join([content, archive.fingerprint(weights), *parts]))
    domain = _DOMAIN + digest.hexdigest()[:_DIGEST_LENGTH]
    path.write_bytes(domain.encode().join(parts))
    made.write_bytes(archive.sealed(Path(library_path()).read_bytes(), archive.head(domain, path, weights) + content))
    made.chmod(to.stat().st_mode & 0o777)
