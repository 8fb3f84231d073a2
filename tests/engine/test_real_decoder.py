"""A trained decoder generates stock's tokens through an engine. It downloads distilgpt2, which optimum exports."""

import numpy as np
import onnxruntime
import pytest

import ort_ops
from tests.support import emulated, models

PROMPT = [464, 2068, 7586, 21831, 18045, 625, 262]  # "The quick brown fox jumps over the"
NEW_TOKENS = 8


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    exporter, folder = pytest.importorskip("optimum.exporters.onnx"), tmp_path_factory.mktemp("decoder")
    exporter.main_export("distilbert/distilgpt2", folder, task="text-generation-with-past", do_validation=False)
    return folder / "model.onnx"


def generate(session):
    """Greedily, with a cache that grows. Returns the tokens, and the logits that chose them."""
    caches = [value for value in session.get_inputs() if value.name.startswith("past")]
    past = [np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32) for value in caches]
    tokens, chosen_by = list(PROMPT), []
    for _ in range(NEW_TOKENS):
        known = past[0].shape[2]
        feeds = {
            "input_ids": np.int64([tokens[known:]]),
            "position_ids": np.int64([range(known, len(tokens))]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
        }
        logits, *past = session.run(None, feeds | {value.name: each for value, each in zip(caches, past, strict=True)})
        tokens.append(int(logits[0, -1].argmax()))
        chosen_by.append(logits[0, -1])
    return tokens, np.stack(chosen_by)


@pytest.mark.parametrize("machine", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_generates_stocks_tokens(decoder, machine):
    expected_tokens, expected_logits = generate(onnxruntime.InferenceSession(decoder, providers=models.CPU))
    with emulated.providers_of(machine) as providers:
        session = ort_ops.InferenceSession(decoder, None, providers, [{"use_tf32": 0}], specialise=False)
        tokens, logits = generate(session)
    (engine,) = session.report.engines
    assert "Product" in dict(engine.stages).values() and not session.report.stock_nodes
    assert tokens == expected_tokens and len(set(tokens[len(PROMPT) :])) > NEW_TOKENS // 2
    np.testing.assert_allclose(logits, expected_logits, rtol=1e-4, atol=1e-3)
