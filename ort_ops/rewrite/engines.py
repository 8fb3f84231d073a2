"""Rewrites a model as a CUDA session does, for whoever compiles its nodes."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ort_ops import ops
from ort_ops.passes import extensions, pipeline
from ort_ops.passes.descriptions import described_nodes
from ort_ops.passes.state import Goal, Settings, State, Target
from ort_ops.passes.wishes import Wishes
from ort_ops.plan.description import Descriptions
from ort_ops.rewrite import api
from ort_ops.storage import damage, files


def for_engine(
    path: files.PathLike,
    target: Target,
    *,
    example_inputs: Mapping[str, np.ndarray] | None = None,
    repair: bool = False,
    keep: Collection[str] = (),
    sizes: Mapping[str, int] | None = None,
) -> tuple[State, list[tuple[str, ops.Op, Descriptions]]]:
    """The outcome of the passes, and its `described_nodes`. The weights stay on disk, where `files.save` finds them."""
    proto = files.read(path, with_weights=False)
    api.check_input_names(proto, example_inputs)
    settings = Settings(
        Goal.SPEED, repair=repair, example_inputs=example_inputs, engine=target, wishes=Wishes.of(keep, sizes)
    )

    def load() -> ir.Model:
        model = files.to_ir(proto, Path(path).absolute())
        if files.our_domains(proto):
            extensions.to_native(model)
        return model

    with damage.refusing(proto):
        outcome = pipeline.run(load, settings)
        return outcome, described_nodes(outcome.model, outcome.facts)
