"""The native route: the domain's nodes, on ORT's own buffers and stream."""

import functools
import warnings
from typing import Any

import numpy as np

from ort_ops import ops
from ort_ops.cuda import background, driver
from ort_ops.cuda.driver import Gpu
from ort_ops.errors import CompileError, Unavailable
from ort_ops.ops import names
from ort_ops.ops.fused import HOST_SLOTS, Widened
from ort_ops.runtime import session_plans
from ort_ops.runtime.bridge import operators
from ort_ops.runtime.bridge.calls import Borrowed, Call, NodeInfo, OrtRun
from ort_ops.runtime.bridge.library import library
from ort_ops.runtime.bridge.operators import Definition, Input
from ort_ops.runtime.execute import numpy_views, run_numpy
from ort_ops.runtime.shelf import Shelf


def why_unavailable() -> str | None:
    """Why the native route cannot be used, with the remedy; None if it can."""
    try:
        library()
    except Unavailable as error:
        return str(error)
    return None


def register(options: Any) -> None:
    """Lets sessions with these options run the native nodes, and users' operators."""
    operators.attach(options)


def gpu_for(node: NodeInfo) -> Gpu | None:
    return None if node.device_id is None else driver.gpu(node.device_id)


class _Node:
    """On a GPU, `compute` sees only the calls that fit none of the plans that the bridge holds."""

    def __init__(self, kind: type[ops.Op], node: NodeInfo) -> None:
        given = {name: value for name in kind.attribute_types() if (value := node.attribute(name)) is not None}
        self._op = ops.build(kind.__name__, given, len(node.output_types))
        self._name = node.name
        self._output_types = node.output_types
        self.gpu = gpu_for(node)
        self._shelf = session_plans.shelf_for(node.name, self._op, self.gpu) if self.gpu else None
        self.shelf_address = self._shelf.address if self._shelf else None
        self._compiles = True

    def compute(self, call: Call) -> None:
        if self._shelf is None:
            results = self._compute_on_cpu([each and each.numpy() for each in call.inputs()])
            for position, result in enumerate(results):
                address = call.output(position, result.dtype, result.shape)
                np.copyto(Borrowed(result.dtype, result.shape, address, True).numpy(), result)
            return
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

    def _compute_on_cpu(self, inputs: list[np.ndarray | None]) -> list[np.ndarray]:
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


def _inputs(kind: type[ops.Op]) -> tuple[Input, ...]:
    if kind is ops.Fused:
        return (*[Input.OPTIONAL | Input.ON_HOST] * HOST_SLOTS, Input.VARIADIC)
    optional = [Input.OPTIONAL | Input.ON_HOST * (n in kind.host_inputs) for n in range(1, kind.max_inputs)]
    return (Input.REQUIRED, *optional)


for _name, _kind in ops.OPS.items():
    _create = functools.partial(_Node, _kind)
    operators.define(Definition(ops.DOMAIN, _name, _inputs(_kind), _create, aliases=names.aliases(_name)))
