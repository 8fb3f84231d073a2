"""Exports the further architectures of data/extra/, without their weights.

    python -m tools.benchmark.models.export_graphs [NAME...]

Needs torch, transformers and onnxscript, and no GPU. Each model has a published configuration's widths, few layers
and random weights. Attention is eager: written out as MatMul and Softmax.
"""

import dataclasses
import json
import lzma
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers  # type: ignore[import-not-found]  # Only this script needs it.

from tools.benchmark.nodes.workloads import DATA

FOLDER = DATA / "extra"
_KEPT_ELEMENTS = 256  # A tensor this small is stored as it is.
_VOCABULARY = 256


@dataclasses.dataclass(frozen=True)
class Architecture:
    build: Callable[[], torch.nn.Module]
    feeds: dict[str, dict[str, Any]]
    dtype: torch.dtype
    dynamo: bool  # torch.export, or else the TorchScript exporter


class HiddenStates(torch.nn.Module):
    """Takes positional inputs, and gives the last hidden state alone."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


def _model(kind: str, **config: Any) -> torch.nn.Module:
    settings = transformers.AutoConfig.for_model(kind, **config)
    return transformers.AutoModel.from_config(settings, attn_implementation="eager")


def _signal(name: str, dtype: str, *shape: int) -> dict[str, dict[str, Any]]:
    return {name: {"dtype": dtype, "shape": shape, "low": -1, "high": 1}}


def _tokens(*shape: int) -> dict[str, dict[str, Any]]:
    return {
        "input_ids": {"dtype": "int64", "shape": shape, "low": 1, "high": _VOCABULARY - 1},
        "attention_mask": {"dtype": "int64", "shape": shape, "low": 1, "high": 1},
    }


ARCHITECTURES = {
    # Swin-T's first three stages
    "swin": Architecture(
        lambda: _model("swin", depths=[2, 2, 2], num_heads=[3, 6, 12]),
        _signal("pixel_values", "float32", 16, 3, 224, 224),
        torch.float32,
        dynamo=False,
    ),
    # ConvNeXt V2-T's four stages
    "convnext_v2": Architecture(
        lambda: _model("convnextv2", depths=[1, 1, 2, 1]),
        _signal("pixel_values", "float32", 32, 3, 224, 224),
        torch.float32,
        dynamo=True,
    ),
    # ModernBERT-base: one global and two local layers
    "modernbert": Architecture(
        lambda: _model("modernbert", num_hidden_layers=3, vocab_size=_VOCABULARY, pad_token_id=0),
        _tokens(8, 512),
        torch.float32,
        dynamo=True,
    ),
    # ViT-B/16
    "vit_fp16": Architecture(
        lambda: _model("vit", num_hidden_layers=3),
        _signal("pixel_values", "float16", 64, 3, 224, 224),
        torch.float16,
        dynamo=True,
    ),
    # Whisper small's encoder
    "whisper_fp16": Architecture(
        lambda: _model(
            "whisper", d_model=768, encoder_layers=2, encoder_attention_heads=12, encoder_ffn_dim=3072, decoder_layers=0
        ).get_submodule("encoder"),
        _signal("input_features", "float16", 4, 80, 3000),
        torch.float16,
        dynamo=False,
    ),
    # Gemma 2 2B
    "gemma2_fp16": Architecture(
        lambda: _model("gemma2", num_hidden_layers=1, vocab_size=_VOCABULARY, use_cache=False),
        _tokens(4, 1024),
        torch.float16,
        dynamo=False,
    ),
}


def export(architecture: Architecture) -> onnx.ModelProto:
    torch.manual_seed(0)
    names = list(architecture.feeds)
    module = HiddenStates(architecture.build(), names).eval()
    with torch.no_grad():
        # Fresh biases and scales are all 0 or all 1. Exporters drop or merge those, and trained ones never are.
        for parameter in module.parameters():
            if parameter.min() == parameter.max():
                parameter += 0.02 * torch.randn_like(parameter)
    module.to(architecture.dtype)
    examples, axes = [], {}
    for name, spec in architecture.feeds.items():
        is_text = spec["dtype"] == "int64"
        examples.append(
            torch.ones((2, 24) if is_text else (2, *spec["shape"][1:]), dtype=getattr(torch, spec["dtype"]))
        )
        axes[name] = {0: "batch", 1: "seq"} if is_text else {0: "batch"}
    options: dict[str, Any] = (
        {"dynamic_shapes": (tuple(axes.values()),), "opset_version": 20, "external_data": False}
        if architecture.dynamo
        else {"dynamic_axes": axes, "opset_version": 17}
    )
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "model.onnx")
        torch.onnx.export(module, tuple(examples), path, input_names=names, dynamo=architecture.dynamo, **options)
        return onnx.load(path)


def strip(model: onnx.ModelProto) -> None:
    """Puts each weight's mean and deviation in its place, and drops the exporter's notes on the source code."""
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        # Masks hold a few values many times over, and must keep them.
        if values.dtype.kind == "f" and values.size > _KEPT_ELEMENTS and len(np.unique(values.flat[:100_000])) > 32:
            tensor.ClearField("raw_data")
            tensor.doc_string = f"normal {values.mean(dtype=np.float64):.4g} {values.std(dtype=np.float64):.4g}"
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    for node in graph.node:
        node.ClearField("doc_string")


def main(names: list[str]) -> None:
    FOLDER.mkdir(exist_ok=True)
    for name in names or ARCHITECTURES:
        model = export(ARCHITECTURES[name])
        strip(model)
        (FOLDER / f"{name}.onnx.xz").write_bytes(lzma.compress(model.SerializeToString()))
    lines = [f"{json.dumps(name)}: {json.dumps(architecture.feeds)}" for name, architecture in ARCHITECTURES.items()]
    (FOLDER / "feeds.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
