"""A user's operator in a session: lends ORT's buffers to the body, and checks that it gave them back."""

import gc
import math
import operator
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ort_ops.cuda.cupy_arrays import cupy
from ort_ops.custom import streams
from ort_ops.custom.invocation import invoke
from ort_ops.custom.signature import OperatorFailed, Signature, Spec
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput
from ort_ops.runtime import nodes
from ort_ops.runtime.bridge.calls import Call, NodeInfo
from ort_ops.runtime.host_memory import host_view

# From an address, a dtype, a shape and whether it is an input, to an array and the object that every view of it holds.
View = Callable[[int, DType, tuple[int, ...], bool], tuple[Any, Any]]


class _Layout(NamedTuple):
    """All that follows from a call's words, but for the addresses among them."""

    length: int
    read_key: Callable[[Any], Any]
    key: Any
    inputs: list[tuple[View, int, DType, tuple[int, ...]] | None]  # With the place of the address.
    outputs: list[Spec | None]
    has_late_output: bool


class UserNode:
    shelf_address: int | None = None

    def __init__(self, body: Callable[..., Any], signature: Signature, node: NodeInfo) -> None:
        self._body, self._signature = body, signature
        self._attributes = signature.attributes({name: node.attribute(name) for name in signature.kinds})
        self._keywords = signature.for_body(self._attributes)
        self._output_count = len(node.output_types)
        self._wanted = frozenset(position for position, code in enumerate(node.output_types) if code)
        self.gpu = nodes.gpu_for(node)
        self._arrays = np if self.gpu is None else cupy()
        self._view = host_view if self.gpu is None else _device_view(self.gpu.ordinal)
        self._layout: _Layout | None = None  # The last one. Threads may race to replace it, so each reads it once.
        self._captured: list[Any] = []

    def compute(self, call: Call) -> None:
        layout, words = self._layout, call.words
        if layout is None or len(words) != layout.length or layout.read_key(words) != layout.key:
            layout = self._layout = self._lay_out(call)
        loans: list[Any] = []
        if self.gpu is None:
            self._run(call, layout, loans)
        elif self.gpu.is_capturing(call.stream):
            self._capture(call, layout, loans)
        else:
            streams.run_on(self.gpu.ordinal, call.stream, self._run, call, layout, loans)
        if loans and max(map(sys.getrefcount, loans)) > _UNSHARED:
            _check_returned(loans)

    def _run(self, call: Call, layout: _Layout, loans: list[Any]) -> None:
        def allocate(position: int, dtype: DType, shape: tuple[int, ...]) -> Any:
            if position not in self._wanted:
                return self._arrays.empty(shape, dtype)
            array, loan = self._view(call.output(position, dtype, shape), dtype, shape, False)
            loans.append(loan)
            return array

        inputs: list[Any] = []
        for entry in layout.inputs:
            if entry is None:
                inputs.append(None)
                continue
            view, place, dtype, shape = entry
            array, loan = view(call.words[place], dtype, shape, True)
            inputs.append(array)
            loans.append(loan)
        invoke(self._body, inputs, layout.outputs, self._keywords, allocate)

    def _capture(self, call: Call, layout: _Layout, loans: list[Any]) -> None:
        assert self.gpu is not None
        remedy = "Give it outputs of fixed size and a body that never waits for the GPU, or turn enable_cuda_graph off."
        if layout.has_late_output:
            raise InvalidInput(f"a size that depends on the data cannot be captured in a CUDA graph. {remedy}")
        try:
            with streams.holding_temporaries(self.gpu, self._captured):
                streams.run_on(self.gpu.ordinal, call.stream, self._run, call, layout, loans)
        except OperatorFailed as error:
            raise OperatorFailed(f"while a CUDA graph was captured, {error}. {remedy}") from None

    def _lay_out(self, call: Call) -> _Layout:
        inputs: list[Any] = []
        described: list[Any] = []
        place = 1
        for position, tensor in enumerate(self._signature.padded(call.inputs())):
            if tensor is None:
                inputs.append(None)
                described.append(None)
                place += 1
                continue
            place += 3 + len(tensor.shape)
            inputs.append((host_view if tensor.on_host else self._view, place, tensor.dtype, tensor.shape))
            on_host = position in self._signature.host_inputs
            described.append(tensor.numpy().copy() if on_host else Spec(tensor.shape, tensor.dtype))
            place += 1 + tensor.on_host * math.prod(tensor.shape)
        specs = self._signature.outputs(described, self._attributes)
        if self._output_count > len(specs):
            raise InvalidInput(f"the node has {self._output_count} outputs, but outputs= gives {len(specs)}.")
        outputs = [
            None if position not in self._wanted and self._signature.may_be_none(len(inputs) + position) else spec
            for position, spec in enumerate(specs)
        ]
        addresses = {entry[1] for entry in inputs if entry}
        read_key = operator.itemgetter(*(place for place in range(len(call.words)) if place not in addresses))
        has_late_output = any(spec and None in spec.shape for spec in outputs)
        return _Layout(len(call.words), read_key, read_key(call.words), inputs, outputs, has_late_output)


def _device_view(device_id: int) -> View:
    unowned, pointer, ndarray = cupy().cuda.UnownedMemory, cupy().cuda.MemoryPointer, cupy().ndarray

    def view(address: int, dtype: DType, shape: tuple[int, ...], read_only: bool) -> tuple[Any, Any]:
        memory = unowned(address, math.prod(shape) * dtype.itemsize, None, device_id)
        return ndarray(shape, dtype, pointer(memory, 0)), memory

    return view


_UNSHARED = max(map(sys.getrefcount, [object()]))


def _check_returned(loans: list[Any]) -> None:
    for generation in (0, 2):  # Garbage in a cycle may be all that holds one.
        _collect(generation)
        if max(map(sys.getrefcount, loans)) <= _UNSHARED:
            return
    raise OperatorFailed(
        "the body kept an input or output, or a view of one. Its memory is ONNX Runtime's, and is not valid after "
        "the call. Keep a copy instead."
    )


def _collect(generation: int) -> None:
    """`gc.collect` does nothing while another thread's collection is in a finalizer, so this waits up to a second."""
    for _ in range(1000):
        bait: list[Any] = []  # A collection that runs has at least this to find.
        bait.append(bait)
        del bait
        if gc.collect(generation):
            return
        time.sleep(0.001)
