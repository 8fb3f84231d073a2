"""What a session is asked to load, the route that it takes, and what it then starts on."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from ort_ops.errors import CompileError, OrtOpsError
from ort_ops.passes.report import Report
from ort_ops.session import ort_options

if TYPE_CHECKING:
    from ort_ops.cuda.preparation import Prepared
    from ort_ops.passes.wishes import Wishes
    from ort_ops.session.weights import Graph


@dataclasses.dataclass(frozen=True)
class Request:
    source: str | bytes
    options: onnxruntime.SessionOptions | None
    """The caller's."""
    providers: Sequence[tuple[str, dict[str, str]]]
    kwargs: dict[str, Any]
    """Stock's keywords."""
    select: str
    repair: bool
    example_inputs: Mapping[str, np.ndarray] | None
    wishes: "Wishes"
    specialises: bool = False

    @property
    def provider_names(self) -> list[str]:
        return [name for name, _ in self.providers]

    @property
    def device_id(self) -> int:
        """That of the first provider."""
        return int(self.providers[0][1].get("device_id", 0))

    def is_on(self, option: str, default: bool = False) -> bool:
        """Whether the first provider has this switch on."""
        given = self.providers[0][1] if self.providers else {}
        return given[option] in ("1", "True", "true") if option in given else default

    @property
    def providers_are_in_options(self) -> bool:
        """`add_provider` and its kin chose them. Options do not tell which, and a copy loses them."""
        may_have = not self.providers and hasattr(self.options, "has_providers")  # From ONNX Runtime 1.23 on.
        return bool(may_have and self.options and self.options.has_providers())

    @property
    def reads_config_from_model(self) -> bool:
        """The model's metadata may then take the place of the options."""
        allowed = int(self.kwargs.get("read_config_from_model", 1)) == 1
        return allowed and os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"

    @property
    def is_ort_format(self) -> bool:
        if stated := ort_options.entry(self.options, "session.load_model_format"):
            return stated == "ORT"
        return self.source[4:8] == b"ORTM" if isinstance(self.source, bytes) else self.source.lower().endswith(".ort")

    @functools.cached_property
    def supplies_external_data(self) -> bool:
        """Finding out takes a session. Each load has a request of its own, so later changes of the options count."""
        return ort_options.supplies_external_data(self.options)

    @property
    def data_origin(self) -> Path | None:
        """The path beside which ONNX Runtime looks for the model's external data."""
        if folder := ort_options.entry(self.options, ort_options.DATA_FOLDER):
            return Path(os.path.realpath(folder), "model.onnx")
        return Path(self.source) if isinstance(self.source, str) else None


@dataclasses.dataclass(frozen=True)
class Route:
    on_cuda: bool
    """Our nodes will run as CUDA kernels."""
    target: str
    """"native", "extensions", or "standard" for providers that must see none of our nodes."""
    warnings: tuple[str, ...]


@dataclasses.dataclass
class Loadable:
    model: str | bytes
    options: onnxruntime.SessionOptions | None
    report: Report
    plans: "Prepared | None" = None
    tied: bool = False
    """The model has engines, and must not be retried on the CPU."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    refusal: OrtOpsError | None = None
    """Why the model was not rewritten. It is the error to raise if ONNX Runtime refuses the model too."""
    hint: str | None = None
    """To add to ONNX Runtime's error, if it refuses the model."""
    graph: "Graph | None" = None
    """What `model` was made of, if the same request can always make it so."""

    def failed_regions(self) -> dict[str, CompileError]:
        """It waits for the compiler. Any other node that has failed says so when it runs."""
        failures = self.plans.wait().failures if self.plans else {}
        return {region.name: failures[region.name] for region in self.report.regions if region.name in failures}
