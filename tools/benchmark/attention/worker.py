"""What a worker measures of attention. Each layer's result is the next one's queries, so that calls cost little."""

import functools
from collections.abc import Callable

import onnx
import onnxruntime as ort
import torch
from onnx import helper
from torch.nn.attention import SDPBackend, sdpa_kernel

import ort_ops
from tools.benchmark.attention.runner import RUNNERS, Case
from tools.benchmark.harness import device_time
from tools.benchmark.harness.report import Row
from tools.benchmark.harness.sessions import DEVICE, open_session

_LAYERS = 4
_HALF = onnx.TensorProto.FLOAT16
_OUTPUTS = ("y1", f"y{_LAYERS}")

Tensors = dict[str, torch.Tensor]


def measure(case: Case) -> Row:
    torch.manual_seed(0)
    queries = (case.batch, case.heads, case.queries, case.size)
    keys = (case.batch, case.key_heads, case.keys, case.size)
    shapes = {"y0": queries, "k": keys, "v": keys}
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs = {name: torch.randn(shape, dtype=torch.float16, device=DEVICE) for name, shape in shapes.items()}
        outputs = {name: torch.full_like(inputs["y0"], torch.nan) for name in _OUTPUTS}
        backends = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)
        peers = [functools.partial(_layers, case, inputs, backend) for backend in backends]
        times = device_time.measure(dict(zip(RUNNERS, [_ours(case, inputs, outputs), *peers], strict=True)), rounds=5)
        expected = peers[0](1).float()
        error = ((outputs["y1"] - expected).norm() / expected.norm()).item()
    return {"us": {name: each["us"] / _LAYERS for name, each in times.items()}, "error": error}


def _layers(case: Case, inputs: Tensors, backend: SDPBackend, count: int = _LAYERS) -> torch.Tensor:
    y, keys, values = inputs.values()
    with sdpa_kernel(backend):
        for _ in range(count):
            y = torch.nn.functional.scaled_dot_product_attention(
                y, keys, values, is_causal=case.causal, enable_gqa=case.heads != case.key_heads
            )
    return y


def _ours(case: Case, inputs: Tensors, outputs: Tensors) -> Callable[[], object]:
    layers = [[f"y{n}", f"k{n}", f"v{n}"] for n in range(_LAYERS)]
    nodes = [helper.make_node("Attention", x, [f"y{n + 1}"], is_causal=case.causal) for n, x in enumerate(layers)]
    inputs = {"y0": inputs["y0"]} | {name: inputs[name[0]] for layer in layers for name in layer[1:]}
    declared = (
        [helper.make_tensor_value_info(name, _HALF, list(x.shape)) for name, x in each.items()]
        for each in (inputs, outputs)
    )
    graph = helper.make_graph(nodes, "attention", *declared)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    stream = {"user_compute_stream": str(torch.cuda.current_stream().cuda_stream)}
    session = open_session(model.SerializeToString(), None, stream, ort_ops.InferenceSession)
    if unfused := [note for note in session.report.notes if "unfused" in note]:
        raise RuntimeError(unfused[0])
    binding, no_wait = session.io_binding(), ort.RunOptions()
    no_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")
    for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, x in tensors.items():
            bind(name, DEVICE, 0, _HALF, tuple(x.shape), x.data_ptr())
    return lambda: session.run_with_iobinding(binding, no_wait)
