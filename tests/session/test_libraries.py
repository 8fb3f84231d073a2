"""The recipes of docs/libraries.md give stock's results with real models. Each is skipped without its library."""

import contextlib
import functools
import re
import types
from pathlib import Path

import numpy as np
import pytest

import ort_ops

PAGE = (Path(__file__).parents[2] / "docs/libraries.md").read_text()
RECIPES = dict(re.findall(r"^## (\S+)\n\n```python\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))
MINILM = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["A short one.", "The quick brown fox jumps over the lazy dog."]


@pytest.fixture
def check(providers, setting):
    def check(library, name, session_of, use):
        code = RECIPES[library].replace("CUDAExecutionProvider", providers[0])
        code = code.replace("use_cuda=True", f"use_cuda={setting == 'cuda'}")
        stock, ours = {"ort_ops": types.SimpleNamespace(patch=contextlib.nullcontext)}, {"ort_ops": ort_ops}
        for names in (stock, ours):
            names["name"] = name
            exec(code, names)
        assert not isinstance(session_of(stock["model"]), ort_ops.InferenceSession)
        assert bool(session_of(ours["model"]).report.regions) == (setting != "cpu")
        expected = use(stock["model"])
        # Rounding adds up over the layers, and on a GPU the products are in TF32.
        bound = (1e-2 if setting == "cuda" else 1e-3) * np.abs(expected).max()
        np.testing.assert_allclose(use(ours["model"]), expected, rtol=0, atol=bound, strict=True)

    return check


def test_optimum(check):
    pytest.importorskip("optimum.onnxruntime")
    import torch

    def logits(model):
        prompt = torch.tensor([[464, 2068, 7586, 21831]], device=model.device)
        result = model.generate(prompt, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
        return torch.cat(result.logits).cpu().numpy()

    check("optimum", "distilbert/distilgpt2", lambda model: model.session, logits)


def test_sentence_transformers(check):
    pytest.importorskip("optimum.onnxruntime")
    pytest.importorskip("sentence_transformers")
    check("sentence-transformers", MINILM, lambda model: model[0].auto_model.session, lambda model: model.encode(TEXTS))


@functools.cache
def add_minilm_to(fastembed):
    from fastembed.common.model_description import ModelSource, PoolingType

    fastembed.TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)


def test_fastembed(check):
    add_minilm_to(pytest.importorskip("fastembed"))
    check("fastembed", MINILM, lambda model: model.model.model, lambda model: np.stack(list(model.embed(TEXTS))))


def test_piper(check):
    piper, hub = pytest.importorskip("piper"), pytest.importorskip("huggingface_hub")
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, _ = (hub.hf_hub_download("rhasspy/piper-voices", name) for name in (voice, f"{voice}.json"))

    def audio(model):
        (chunk,) = model.synthesize(TEXTS[0], piper.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
        return chunk.audio_float_array

    check("piper", path, lambda model: model.session, audio)
