"""`cuda_op`: a user's operator whose kernels are CUDA source, so that it runs without Python."""

import functools
import inspect
import json
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ort_ops.cuda import driver, store
from ort_ops.cuda.cupy_arrays import cupy
from ort_ops.cuda.driver import Gpu
from ort_ops.cuda.launch import StreamRun
from ort_ops.custom import definition, launches
from ort_ops.custom.definition import Body, CustomOp, Outputs
from ort_ops.custom.launches import UserKernels
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.plan import signature
from ort_ops.runtime import nodes, session_plans
from ort_ops.runtime.bridge.calls import Call, NodeInfo, OrtRun
from ort_ops.runtime.bridge.operators import NodeKernel
from ort_ops.schedule.card import VECTOR_BYTES


class CudaOp(CustomOp):
    """To all that calls an operator on arrays, it is a `CustomOp` whose body launches the kernels, or calls `cpu`."""

    def __init__(self, name: str, body: Body, outputs: Outputs, source: str, cpu: Body | None) -> None:
        if not isinstance(source, str) or "\0" in source or not callable(body) or not (cpu is None or callable(cpu)):
            raise InvalidInput(f"{name}: source= must be CUDA text, and the body and cpu= must be functions.")

        @functools.wraps(body)
        def on_arrays(*arrays: Any, **attributes: Any) -> Any:
            if cpu is None:
                raise InvalidInput("it has CUDA source only. Run it on the GPU, or give cuda_op a function as cpu=")
            return cpu(*arrays, **attributes)

        whole = inspect.signature(body)
        vars(on_arrays)["__signature__"] = whole.replace(parameters=list(whole.parameters.values())[1:])
        super().__init__(name, on_arrays, outputs)
        self._arguments = name, body, outputs, source, cpu
        self._key = secrets.token_hex(16)
        launches.recipes[self._key] = launches.Recipe(name, source, self.signature, body)

    def stage(self, attributes: Mapping[str, Any], places: Iterable[int]) -> UserKernels:
        return UserKernels(self._key, json.dumps(self.signature.attributes(attributes), sort_keys=True), tuple(places))

    def node(self, info: NodeInfo) -> NodeKernel:
        if (gpu := nodes.gpu_for(info)) is None:
            return super().node(info)
        places = (position if code else -1 for position, code in enumerate(info.output_types))
        return _Node(info.name, self.stage({name: info.attribute(name) for name in self.signature.kinds}, places), gpu)

    def body_for(self, xp: Any, input_count: int, attributes: Mapping[str, Any]) -> Body:
        def on_cupy(*arrays: Any, **_: Any) -> None:
            op = self.stage(attributes, range(len(arrays) - input_count))
            _ArrayRun(arrays[input_count:]).run_on(op, arrays[:input_count])

        return self.body if xp is np else on_cupy


def cuda_op(name: str, *, source: str, outputs: Outputs, cpu: Body | None = None) -> Callable[[Body], CudaOp]:
    """Defines the ONNX operator `name` by CUDA `source`, and a function `body(gpu, *inputs, *outputs, **attributes)`.

    The body sees only shapes and dtypes, and calls `gpu.launch(kernel, *arguments, blocks=, threads=)`. It is recorded
    and then replayed without Python, so it must have no other effects.

    Args:
        outputs: As for `custom_op`, with no size that depends on the data.
        cpu: The body that `custom_op` would take, for NumPy arrays and the CPU provider.
    """
    return lambda body: definition.define(CudaOp, name, body, outputs, source, cpu)


class _Node:
    def __init__(self, name: str, op: UserKernels, gpu: Gpu) -> None:
        self._shelf = session_plans.shelf_for(name, op, gpu)
        self.gpu: Gpu | None = gpu
        self.shelf_address: int | None = self._shelf.address

    def compute(self, call: Call) -> None:
        OrtRun(self._shelf.plans.gpu, call).run(self._shelf.plans, call.words)
        self._shelf.stock()


class _ArrayRun(StreamRun):
    """Fills CuPy arrays, on the current device and stream."""

    def __init__(self, outputs: Sequence[Any]) -> None:
        cuda = cupy().cuda
        super().__init__(driver.gpu(cuda.runtime.getDevice()), cuda.get_current_stream().ptr)
        self._outputs = outputs
        self._scratch: list[Any] = []

    def run_on(self, op: UserKernels, inputs: Sequence[Any]) -> None:
        aligned = [x.copy() if x is not None and x.data.ptr % VECTOR_BYTES else x for x in inputs]
        words = [len(inputs)]
        for x in aligned:
            words += [signature.Layout.ABSENT] if x is None else signature.device_words(x.dtype, x.shape, x.data.ptr)
        self.gpu.make_current()
        self.run(store.shared(op, self.gpu), words)

    def output(self, position: int, dtype: DType, shape: tuple[int, ...]) -> int:
        return self._outputs[position].data.ptr

    def scratch(self, size_bytes: int) -> int:
        self._scratch.append(cupy().cuda.alloc(size_bytes))
        return self._scratch[-1].ptr
