"""Each library's way to run a workload. All of them launch on PyTorch's current stream and write real outputs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import numpy as np
import onnx
import onnxruntime as ort
import torch

from tools.benchmark.harness.sessions import DEVICE, open_session, quiet_options
from tools.benchmark.nodes import node_models, tensors
from tools.benchmark.nodes.workloads import Workload

# A node that waits for the device cannot hide the fixed cost of a session's run, so this many share it.
_WAITING_COPIES = 8

# Destroying a session aborts the process if stock Split has run in it with synchronisation disabled.
_never_destroyed: list[ort.InferenceSession] = []


@dataclasses.dataclass(frozen=True)
class Peer:
    call: Callable[[], Any]
    as_tensors: Callable[[Any], list[torch.Tensor]] = list  # views of what `call` returned
    copies: int = 1  # how many times `call` does the work


def ours(workload: Workload, x: torch.Tensor) -> Peer:
    options = quiet_options()
    node_models.register(options)
    return _through_session(workload, x, node_models.rewritten(_model(workload)), options)


def stock(workload: Workload, x: torch.Tensor) -> Peer:
    return _through_session(workload, x, _model(workload), quiet_options())


def torch_eager(workload: Workload, x: torch.Tensor) -> Peer:
    if workload.op == "where_index":
        return Peer(lambda: [x.nonzero().T if workload.transposed else x.nonzero()])
    if workload.op == "one_hot":
        (shape,), dtype = workload.output_shapes(), tensors.torch_dtype(workload.to)
        index = x.long().unsqueeze(workload.axis)
        return Peer(lambda: [torch.zeros(shape, dtype=dtype, device=DEVICE).scatter_(workload.axis, index, 1)])
    function = _torch_function(workload)
    return Peer(lambda: function(x))


def torch_compiled(workload: Workload, x: torch.Tensor) -> Peer | None:
    if workload.op == "where_index":
        return None  # It would only call torch.nonzero.
    # Past a few compiles of one function, Dynamo stops compiling it.
    torch.compiler.reset()
    # A tuning choice stored while other processes shared the GPU could be a poor one.
    options: dict[str, Any] = {"autotune_local_cache": False}
    function = torch.compile(_torch_function(workload), fullgraph=True, dynamic=False, options=options)
    return Peer(lambda: function(x))


def with_cupy(workload: Workload, x: torch.Tensor) -> Peer:
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream).use()
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(x.data_ptr(), x.nbytes, x), 0)
    array = cupy.ndarray(workload.shape, np.dtype(workload.dtype), memory)
    to, cuts = np.dtype(workload.output_dtype), np.cumsum(workload.sections)[:-1].tolist()

    def one_hot() -> list[Any]:
        out = cupy.zeros((array.size, workload.depth), to)
        out[cupy.arange(array.size), array.ravel()] = 1
        return [out.reshape(*array.shape, workload.depth)]

    calls = {
        "cast": lambda: [array.astype(to)],
        "tile": lambda: [cupy.tile(array, workload.repeats)],
        "split": lambda: [part.copy() for part in cupy.split(array, cuts, workload.axis)],
        "one_hot": one_hot,
        "where_index": lambda: [cupy.argwhere(array)],
    }
    return Peer(calls[workload.op], lambda outs: [tensors.borrow(y.data.ptr, y.shape, to.name) for y in outs])


PEERS: dict[str, Callable[[Workload, torch.Tensor], Peer | None]] = {
    "ort_ops": ours,
    "ort": stock,
    "torch": torch_eager,
    "compile": torch_compiled,
    "cupy": with_cupy,
}


def _torch_function(workload: Workload) -> Callable[[torch.Tensor], list[torch.Tensor]]:
    to, repeats, depth = tensors.torch_dtype(workload.output_dtype), workload.repeats, workload.depth
    sections, axis = list(workload.sections), workload.axis
    functions: dict[str, Callable[[torch.Tensor], list[torch.Tensor]]] = {
        "cast": lambda x: [x.to(to)],
        "tile": lambda x: [x.repeat(repeats)],
        "split": lambda x: [part.clone(memory_format=torch.contiguous_format) for part in x.split(sections, axis)],
        "one_hot": lambda x: [(x.unsqueeze(-1) == torch.arange(depth, device=x.device)).to(to)],
    }
    return functions[workload.op]


def _model(workload: Workload) -> onnx.ModelProto:
    model = node_models.standard(workload)
    return node_models.side_by_side(model, _WAITING_COPIES) if workload.op == "where_index" else model


def _through_session(workload: Workload, x: torch.Tensor, model: onnx.ModelProto, options: ort.SessionOptions) -> Peer:
    if workload.op == "where_index":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # It would merge the copies.
    stream = str(torch.cuda.current_stream().cuda_stream)
    session = open_session(model.SerializeToString(), options, {"user_compute_stream": stream})
    no_wait = ort.RunOptions()
    no_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")
    if any(node.op_type == "Split" and not node.domain for node in model.graph.node):
        _never_destroyed.append(session)
    binding = session.io_binding()
    binding.bind_input("x", DEVICE, 0, node_models.element_type(workload.dtype), workload.shape, x.data_ptr())

    if workload.op == "where_index":
        names = [output.name for output in model.graph.output]

        def allocate_and_run() -> None:
            # ORT would keep the last output bound, which a caller who does not know the count cannot rely on.
            binding.clear_binding_outputs()
            for name in names:
                binding.bind_output(name, DEVICE)
            session.run_with_iobinding(binding, no_wait)

        def allocated(_: None) -> list[torch.Tensor]:
            return [tensors.borrow(y.data_ptr(), tuple(y.shape()), "int64") for y in binding.get_outputs()[:1]]

        return Peer(allocate_and_run, allocated, len(names))

    dtype = workload.output_dtype
    outputs = [
        torch.empty(shape, dtype=tensors.torch_dtype(dtype), device=DEVICE) for shape in workload.output_shapes()
    ]
    for number, y in enumerate(outputs):
        binding.bind_output(f"y{number}", DEVICE, 0, node_models.element_type(dtype), tuple(y.shape), y.data_ptr())
    return Peer(lambda: session.run_with_iobinding(binding, no_wait), lambda _: outputs)
