"""Runs one of our operators for ONNX Runtime, as a node or as a stage of an engine."""

import warnings
from collections.abc import Sequence

import numpy as np

from ort_ops import ops
from ort_ops.cuda import background, driver
from ort_ops.cuda.driver import Gpu
from ort_ops.errors import CompileError
from ort_ops.ops.fused import Widened
from ort_ops.runtime import session_plans
from ort_ops.runtime.bridge.calls import Borrowed, Call, NodeInfo, OrtRun
from ort_ops.runtime.execute import numpy_views, run_numpy
from ort_ops.runtime.shelf import Shelf


def gpu_for(node: NodeInfo) -> Gpu | None:
    return None if node.device_id is None else driver.gpu(node.device_id)


def write_on_host(call: Call, results: Sequence[np.ndarray]) -> None:
    for position, result in enumerate(results):
        address = call.output(position, result.dtype, result.shape)
        np.copyto(Borrowed(result.dtype, result.shape, address, True).numpy(), result)


class Node:
    """On a GPU, `compute` sees only the calls that fit none of the plans that the bridge holds."""

    def __init__(
        self, name: str, op: ops.Op, output_types: Sequence[int], gpu: Gpu | None, is_stage: bool = False
    ) -> None:
        self._name, self._op, self._output_types, self.gpu = name, op, output_types, gpu
        self._shelf = session_plans.shelf_for(name, op, gpu) if gpu else None
        if self._shelf and is_stage:
            self._shelf.keep_kernels()
        self.shelf_address = self._shelf.address if self._shelf else None
        self._compiles = True

    def compute(self, call: Call) -> None:
        if self._shelf is None:
            return write_on_host(call, self.compute_on_cpu([each and each.numpy() for each in call.inputs()]))
        if self._compiles:
            try:
                return self._compute_on_gpu(self._shelf, call)
            except CompileError as error:
                if not isinstance(self._op, ops.Fused):
                    raise
                self._compiles = False
                message = f"Fused node {self._name!r} runs step by step on the CPU, because {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        self._compute_through_host(self._shelf.plans.gpu, call)

    def _compute_on_gpu(self, shelf: Shelf, call: Call) -> None:
        gpu = shelf.plans.gpu
        if shelf.specialises and gpu.is_capturing(call.stream):
            background.wait()  # The graph keeps its kernels for good, so it is worth the specialised ones.
        OrtRun(gpu, call).run(shelf.plans, call.words)
        shelf.stock()
        if watcher := shelf.watcher:
            watcher(shelf, call)

    def compute_on_cpu(self, inputs: list[np.ndarray | None]) -> list[np.ndarray]:
        if not isinstance(self._op, ops.Fused):
            return numpy_views(self._op, inputs)
        widened = Widened.of(self._op)
        return widened.as_declared(numpy_views(widened, inputs), self._output_types)

    def _compute_through_host(self, gpu: Gpu, call: Call) -> None:
        if gpu.is_capturing(call.stream):
            raise CompileError("it has no kernel, so it cannot be captured. Turn enable_cuda_graph off.")

        def fetched(tensor: Borrowed) -> np.ndarray:
            if tensor.on_host:
                return tensor.numpy()
            array = np.empty(tensor.shape, tensor.dtype)
            gpu.copy(array.ctypes.data, tensor.address, array.nbytes, call.stream)
            return array

        for position, result in enumerate(run_numpy(self._op, [each and fetched(each) for each in call.inputs()])):
            gpu.copy(call.output(position, result.dtype, result.shape), result.ctypes.data, result.nbytes, call.stream)
