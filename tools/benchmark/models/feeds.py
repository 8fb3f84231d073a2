"""Seeded inputs for the stored models. It does not import onnx, whose import counts toward our start-up time."""

from typing import Any

import numpy as np

Inputs = dict[str, dict[str, Any]]  # each input's dtype, usual shape, low and high
Shapes = dict[str, tuple[int, ...]]


def draw_feeds(inputs: Inputs, shapes: Shapes | None = None) -> dict[str, np.ndarray]:
    draw = np.random.default_rng(1)
    feeds = {}
    for name, spec in inputs.items():
        shape = shapes[name] if shapes else spec["shape"]
        if spec["dtype"].startswith("int"):
            feeds[name] = draw.integers(spec["low"], spec["high"], shape, spec["dtype"], endpoint=True)
        else:
            feeds[name] = draw.uniform(spec["low"], spec["high"], shape).astype(spec["dtype"])
    return feeds
