"""A workload's input and right answer, made and compared on the GPU with PyTorch."""

import math
import types
from collections.abc import Sequence

import torch

from tools.benchmark.harness.sessions import DEVICE
from tools.benchmark.nodes.workloads import Shape, Workload

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_POISON = -91  # No valid bool, coordinate or one-hot value, and a NaN in every float type.


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def random_input(workload: Workload) -> torch.Tensor:
    torch.manual_seed(0)
    shape, dtype = workload.shape, torch_dtype(workload.dtype)
    if workload.op == "one_hot":
        return torch.randint(workload.depth, shape, dtype=dtype, device=DEVICE)
    # Every type holds these values, so no cast is undefined.
    values = torch.empty(shape, device=DEVICE).uniform_(1, 127)
    if workload.op == "where_index":
        values *= torch.rand_like(values) < workload.density
    elif "bool" in (workload.dtype, workload.to):
        values *= torch.rand_like(values) < 0.5
    elif "uint8" not in (workload.dtype, workload.to):
        values -= 64
    return values.to(dtype)


def expected_outputs(workload: Workload, x: torch.Tensor) -> list[torch.Tensor]:
    match workload.op:
        case "cast":
            return [x.to(torch_dtype(workload.to))]
        case "tile":
            return [x.repeat(workload.repeats)]
        case "split":
            return list(x.split(list(workload.sections), workload.axis))
        case "one_hot":
            hot = x.unsqueeze(-1) == torch.arange(workload.depth, device=DEVICE)
            return [hot.to(torch_dtype(workload.to)).movedim(-1, workload.axis)]
    return [x.nonzero().T if workload.transposed else x.nonzero()]


def borrow(pointer: int, shape: Shape, dtype: str) -> torch.Tensor:
    """A view of contiguous device memory that another library owns."""
    size_bytes = math.prod(shape) * torch_dtype(dtype).itemsize
    if size_bytes == 0:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=DEVICE)
    interface = {"shape": (size_bytes,), "typestr": "|u1", "data": (pointer, False), "version": 2}
    memory = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=DEVICE)
    return memory.view(torch_dtype(dtype)).view(shape)


def poison(outputs: Sequence[torch.Tensor]) -> None:
    for output in outputs:
        _bits(output).fill_(_POISON)


def check(outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    """Raises unless the outputs are right bit for bit."""
    for number, (got, want) in enumerate(zip(outputs, expected, strict=True)):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise AssertionError(f"output {number} is {got.dtype}{[*got.shape]}, not {want.dtype}{[*want.shape]}")
        if not torch.equal(_bits(got), _bits(want)):
            wrong = (_bits(got) != _bits(want)).flatten()
            raise AssertionError(
                f"output {number} is wrong in {int(wrong.sum())} of {wrong.numel()} elements, first at"
                f" {int(wrong.byte().argmax())}; {int((_bits(got) == _POISON).sum())} hold the poison"
            )


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS[tensor.element_size()])
