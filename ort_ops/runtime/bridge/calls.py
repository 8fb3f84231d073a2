"""What Python sees of a node while ORT creates it, and while ORT runs it."""

import ctypes
import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ort_ops import dtypes
from ort_ops.cuda.driver import Gpu
from ort_ops.cuda.launch import StreamRun
from ort_ops.dtypes import DType
from ort_ops.errors import DeviceError, InvalidInput
from ort_ops.indexmap.sizes import Routine
from ort_ops.ops import names
from ort_ops.ops.base import HostValue
from ort_ops.plan.signature import Layout, TensorSpec, words_of
from ort_ops.runtime.bridge.library import gpu_table, library
from ort_ops.runtime.host_memory import host_view

# By the attribute kinds of bridge.c.
_ATTRIBUTE_ELEMENTS: list[Any] = [ctypes.c_int64, ctypes.c_float, ctypes.c_char, ctypes.c_int64, ctypes.c_float]
_NODE_NAME = len(_ATTRIBUTE_ELEMENTS)


class Stage(NamedTuple):
    kernel: Any  # A `NodeKernel`.
    subject: str  # What an error calls it.
    output_types: Sequence[int]


class Stages(NamedTuple):
    table: Sequence[int]
    stages: Sequence[Stage]
    with_graphs: bool


class NodeInfo:
    """Valid only while the node is being created, though `name`, `device_id` and `output_types` may be kept."""

    def __init__(self, info: int, device_id: int | None) -> None:
        self._info = info
        self.device_id = device_id  # None on the CPU provider.
        self.stages: Stages | None = None  # Set by a kernel that is an engine.
        own_name = self._read(b"", _NODE_NAME, ctypes.c_char).raw[:-1].decode(errors="replace")
        self.name = str(self.attribute(names.NODE_NAME) or own_name)
        types = (library().bridge_output_type(info, position) for position in itertools.count())
        self.output_types: list[int] = list(itertools.takewhile(lambda code: code >= 0, types))

    def attribute(self, name: str) -> int | float | str | tuple[Any, ...] | None:
        """None if the node has no such attribute. A graph or a list of strings reads as an empty list."""
        if library().bridge_attribute_is_tensor(self._info, name.encode()):
            raise InvalidInput(f"the attribute {name!r} is a tensor. Give a number, text or a list of numbers.")
        for kind, element in enumerate(_ATTRIBUTE_ELEMENTS):
            found = self._read(name.encode(), kind, element)
            # ORT gives an attribute of any other type as an empty list of ints, so floats are tried too.
            if found is not None and (len(found) or element is ctypes.c_float):
                if element is ctypes.c_char:
                    return found.raw[:-1].decode(errors="replace")
                return found[0] if kind < 2 else tuple(found)
        return None

    def _read(self, name: bytes, kind: int, element: Any) -> Any:
        length = library().bridge_attribute(self._info, name, kind, None, 0)
        if length < 0:
            return None
        values = (element * length)()
        library().bridge_attribute(self._info, name, kind, values, length)
        return values


class Borrowed(NamedTuple):
    """One of ORT's tensors, which is valid until the call returns."""

    dtype: DType
    shape: tuple[int, ...]
    address: int
    on_host: bool
    computed: HostValue | None = None
    """An engine computes a stage's sizes, so they have no address."""

    def numpy(self) -> np.ndarray:
        """A view of a tensor that lies in host memory."""
        if self.computed is not None:
            return self.computed.array()
        return host_view(self.address, self.dtype, self.shape)[0]


class Call:
    """One run of a node. On CUDA, the session's device is the current one."""

    __slots__ = ("_call", "_output_types", "stream", "words")

    def __init__(self, call: int, words: Sequence[int], stream: int, output_types: Sequence[int]) -> None:
        self._call, self.words, self.stream, self._output_types = call, words, stream, output_types

    def inputs(self) -> list[Borrowed | None]:
        words, place = self.words, 1
        inputs: list[Borrowed | None] = []
        for _ in range(words[0]):
            if not words[place]:
                inputs.append(None)
                place += 1
                continue
            end = place + 3 + words[place + 2]
            shape, on_host = tuple(words[place + 3 : end]), words[place] == Layout.HOST
            dtype, computed = dtypes.from_onnx(words[place + 1]), None
            place = end + 1
            if on_host:
                HostValue.check_size(shape)
                place += math.prod(shape)
                computed = None if words[end] else HostValue(dtype, shape, tuple(words[end + 1 : place]))
            inputs.append(Borrowed(dtype, shape, words[end], on_host, computed))
        return inputs

    def sizes(self) -> tuple[int, ...]:
        """The signature, with no addresses to tell it from that of a like call."""
        inputs = (x and (x.numpy() if x.on_host else TensorSpec(x.dtype, x.shape)) for x in self.inputs())
        return tuple(words_of(list(inputs)))

    def output(self, position: int, dtype: DType, shape: tuple[int, ...]) -> int:
        """Allocates an output, and returns its address."""
        declared = self._output_types[position]
        if declared != dtypes.ONNX_CODE[dtype]:
            name = dtypes.BY_ONNX_CODE.get(declared, f"ONNX type {declared}")
            raise InvalidInput(f"output {position} is {dtype}, but the model says {name}. Correct its value_info.")
        address = library().bridge_output(self._call, position, struct.pack(f"{len(shape)}q", *shape), len(shape))
        if address == -1:
            raise InvalidInput(
                f"output {position} of shape {shape} is too large to allocate, or is bound to a buffer of another "
                "shape. Check the sizes asked for."
            )
        return address

    def scratch(self, size_bytes: int) -> int:
        address = library().bridge_scratch(self._call, size_bytes)
        if address == -1:
            raise InvalidInput(f"{size_bytes} bytes of scratch memory are too large to allocate.")
        return address


class BridgeRun(StreamRun):
    """Reaches NVIDIA's libraries through the bridge."""

    def call(self, routine: Routine, words: Sequence[int]) -> None:
        packed = struct.pack(f"{len(words)}q", *words)
        if status := library().bridge_call(gpu_table(self.gpu), routine, packed, len(words), self.stream):
            raise DeviceError(f"NVIDIA's library did not run the {routine.name.lower()} (error {status}).")


class OrtRun(BridgeRun):
    """Replays plans in Python, on a call's memory and stream."""

    def __init__(self, gpu: Gpu, call: Call) -> None:
        super().__init__(gpu, call.stream)
        self._call = call

    def output(self, position: int, dtype: DType, shape: tuple[int, ...]) -> int:
        return self._call.output(position, dtype, shape)

    def scratch(self, size_bytes: int) -> int:
        return self._call.scratch(size_bytes)
