"""The stored models."""

import numpy as np
import onnxruntime as ort

from tools.benchmark.models import graphs

STORED = {graph.name: graph for graph in graphs.stored()}


def test_a_filled_model_runs_at_a_small_size(tmp_path):
    graph = STORED["swin"]
    graph.write(tmp_path / "model.onnx")
    session = ort.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])

    (output,) = session.run(None, graph.feeds(graph.small_shapes()))

    assert output.shape == (1, 196, 384)
    assert 0.9 < np.std(output) < 1.1  # The model ends in a norm whose scales are near 1.


def test_only_open_axes_vary():
    assert STORED["sam_decoder"].small_shapes()["image_embeddings"] == (1, 256, 64, 64)
    assert STORED["mixtral"].small_shapes() == {"input_ids": (1, 16), "attention_mask": (1, 16)}
