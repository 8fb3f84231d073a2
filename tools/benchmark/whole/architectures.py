"""Seven models, built from their configurations with random weights, and the inputs that they are timed on."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import transformers  # type: ignore[import-not-found]  # Only the benchmark needs it.

from tools.benchmark.harness.sessions import Feeds

UNSEEN_SIZES = 60
_UNSEEN_BATCHES = 12
_FREE = torch.export.Dim.DYNAMIC


class _Called(torch.nn.Module):
    """Takes a list of tensors, and gives a tuple of them."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return self.call(self.model, *inputs)


@dataclasses.dataclass(frozen=True)
class Case:
    module: torch.nn.Module
    feeds: Feeds
    free_axes: list[dict[int, Any]]
    unseen: Callable[[], Iterable[Feeds]]
    family: str  # as ONNX Runtime's transformer optimiser names it


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(np.float16)


def _text(module: torch.nn.Module, batch: int, length: int, family: str) -> Case:
    def feeds(batch: int, length: int) -> Feeds:
        mask = np.ones((batch, length), np.int64)
        mask[1:, length - length // 8 :] = 0
        return {"input_ids": np.random.default_rng(length).integers(5, 1000, mask.shape), "attention_mask": mask}

    sizes = np.random.default_rng(0).integers((1, 1), (batch + 1, length + 1), (UNSEEN_SIZES, 2)).tolist()
    axes = {0: _FREE, 1: _FREE} if batch > 1 else {1: _FREE}
    return Case(module, feeds(batch, length), [axes] * 2, lambda: (feeds(*size) for size in sizes), family)


def _image(model: torch.nn.Module, batch: int, *shape: int) -> Case:
    def unseen() -> Iterable[Feeds]:
        return ({"pixels": _noise(size, *shape)} for size in range(1, min(batch, _UNSEEN_BATCHES + 1)))

    module = _Called(model, lambda model, pixels: (model(pixels)[0],))
    return Case(module, {"pixels": _noise(batch, *shape)}, [{0: _FREE}], unseen, "vit")


def _bert(batch: int, length: int) -> Case:
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=12), add_pooling_layer=False)
    module = _Called(model, lambda model, ids, mask: (model(input_ids=ids, attention_mask=mask)[0],))
    return _text(module, batch, length, "bert")


def _llama() -> Any:
    widths = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=8, **widths, **heads))


def _prefill(batch: int, length: int) -> Case:
    def call(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (model(input_ids=ids, attention_mask=mask, use_cache=False, logits_to_keep=1).logits,)

    return _text(_Called(_llama(), call), batch, length, "gpt2")


def _decode(past: int) -> Case:
    """One token, after a cache that then grows by one with each unseen size."""
    model = _llama()
    config, count = model.config, 2 * model.config.num_hidden_layers

    def call(model: Any, ids: Any, mask: Any, positions: Any, *old: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(count // 2):
            cache.update(old[2 * layer], old[2 * layer + 1], layer)
        logits = model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return (logits, *[each for layer in cache.layers for each in (layer.keys, layer.values)])

    def feeds(past: int) -> Feeds:
        cached = _noise(1, config.num_key_value_heads, past, config.head_dim)
        return {
            "input_ids": np.array([[7]], np.int64),
            "attention_mask": np.ones((1, past + 1), np.int64),
            "position_ids": np.array([[past]], np.int64),
            **{f"past_{number}": np.roll(cached, number, 2) for number in range(count)},
        }

    axes = [{}, {1: _FREE}, {}] + [{2: _FREE}] * count
    longer = range(past + 1, past + 1 + UNSEEN_SIZES)
    return Case(_Called(model, call), feeds(past), axes, lambda: map(feeds, longer), "gpt2")


def _whisper_encoder() -> torch.nn.Module:
    heads = {"encoder_attention_heads": 8, "decoder_attention_heads": 8}
    config = transformers.WhisperConfig(d_model=512, encoder_layers=6, encoder_ffn_dim=2048, **heads)
    return transformers.WhisperModel(config).encoder


def _vit() -> torch.nn.Module:
    return transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=12), add_pooling_layer=False)


def _resnet() -> torch.nn.Module:
    return transformers.ResNetModel(transformers.ResNetConfig(depths=[3, 4, 6, 3]))


CASES: dict[str, Callable[[], Case]] = {
    "bert_b1": lambda: _bert(1, 64),
    "bert_b32": lambda: _bert(32, 256),
    "llama_prefill": lambda: _prefill(4, 1024),
    "llama_decode": lambda: _decode(512),
    "vit": lambda: _image(_vit(), 32, 3, 224, 224),
    "whisper_encoder": lambda: _image(_whisper_encoder(), 8, 80, 3000),
    "resnet50": lambda: _image(_resnet(), 32, 3, 224, 224),
}
