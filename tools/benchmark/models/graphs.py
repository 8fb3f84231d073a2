"""The stored models: weightless graphs, made runnable with seeded weights and inputs."""

import dataclasses
import json
import lzma
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tools.benchmark.nodes.workloads import DATA

Inputs = dict[str, dict[str, Any]]  # each input's dtype, usual shape, low and high
Shapes = dict[str, tuple[int, ...]]

GROUPS = {"main": DATA / "graphs", "extra": DATA / "extra"}

# Weights repeat one pool of draws, which is far quicker than drawing each. A prime length keeps rows unlike.
_POOL_SIZE = 1_000_003


@dataclasses.dataclass(frozen=True)
class Graph:
    name: str
    group: str
    inputs: Inputs

    def weightless(self) -> onnx.ModelProto:
        return onnx.load_from_string(lzma.decompress((GROUPS[self.group] / f"{self.name}.onnx.xz").read_bytes()))

    def write(self, path: Path) -> None:
        """Saves a runnable model. A stored weight's doc_string gives its mean and deviation."""
        model = self.weightless()
        draw = np.random.default_rng(0)
        pool = draw.standard_normal(_POOL_SIZE, np.float32)
        for weight in model.graph.initializer:
            if weight.doc_string.startswith("normal "):
                mean, deviation = map(float, weight.doc_string.split()[1:])
                size = math.prod(weight.dims)
                values = np.roll(pool, draw.integers(_POOL_SIZE))[:size] * deviation + mean
                dtype = onnx.helper.tensor_dtype_to_np_dtype(weight.data_type)
                weight.raw_data = np.resize(values.astype(dtype), size).tobytes()
                weight.ClearField("doc_string")
        onnx.save(model, path)

    def feeds(self, shapes: Shapes | None = None) -> dict[str, np.ndarray]:
        draw = np.random.default_rng(1)
        feeds = {}
        for name, spec in self.inputs.items():
            shape = shapes[name] if shapes else spec["shape"]
            if spec["dtype"].startswith("int"):
                feeds[name] = draw.integers(spec["low"], spec["high"], shape, spec["dtype"], endpoint=True)
            else:
                feeds[name] = draw.uniform(spec["low"], spec["high"], shape).astype(spec["dtype"])
        return feeds

    def small_shapes(self) -> Shapes:
        """Batch 1, and a thirty-second of every other open extent."""
        open_axes = self._open_axes()
        return self._resized({(name, axis): max(size // 32, 1) if axis else 1 for name, axis, size in open_axes})

    def _open_axes(self) -> list[tuple[str, int, int]]:
        """The input, the axis and the usual size of each dynamic extent."""
        return [
            (value.name, axis, self.inputs[value.name]["shape"][axis])
            for value in self.weightless().graph.input
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
            if dim.dim_param
        ]

    def _resized(self, sizes: dict[tuple[str, int], int]) -> Shapes:
        return {
            name: tuple(sizes.get((name, axis), size) for axis, size in enumerate(spec["shape"]))
            for name, spec in self.inputs.items()
        }


def stored() -> list[Graph]:
    return [
        Graph(name, group, inputs)
        for group, folder in GROUPS.items()
        for name, inputs in json.loads((folder / "feeds.json").read_text()).items()
    ]
