"""Wraps a kernel that a user wrote in an entry point like ours, which takes one structure of words."""

import dataclasses
import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ort_ops import dtypes
from ort_ops.codegen.kernel import C_TYPES, Kernel, Launch
from ort_ops.dtypes import DType
from ort_ops.indexmap.sizes import Size

_ELEMENTS = {"float16": "user::half", "bfloat16": "user::bfloat16", "bool": "bool"}
_OUR_MACROS = ("DEVICE", "UNROLL", "EACH_ITEM", "EACH_LANE", "__global__", "__launch_bounds__", "__restrict__")


class Pointer(NamedTuple):
    address: Size
    dtype: DType
    is_const: bool


Argument = Pointer | Size | float | None


def wrapped(
    source: str, function: str, arguments: Sequence[Argument], blocks: Size, threads: int, shared_bytes: Size
) -> Launch:
    """`function` is a `__global__` one of `source`. No argument's value is written into the result's source."""
    kernel = Kernel(threads)
    given = ", ".join(_expression(kernel, each) for each in arguments)
    kernel.word(0)  # A structure cannot be empty.
    kernel.add("user", blocks, [f"call_users_kernel({given});"], shared_bytes)
    entry = kernel.assemble()
    rest = "\n".join(
        [
            *(f"#undef {macro}" for macro in _OUR_MACROS),
            "#define __global__ __device__",
            "#define __launch_bounds__(...)",
            # ptxas moves a load that is known to be read-only above the wait for the launch that writes it.
            "#define __restrict__",
            "#define __ldg(address) (*(address))",
            f'namespace user {{\n#line 1 "source"\n{source}\n}}',
            '#line 1 "launch"',
            "template <class... Given_> __device__ __forceinline__ void call_users_kernel(Given_... given_) {",
            f"  user::{function}(given_...);",
            "}\n",
        ]
    )
    digest = hashlib.sha256((entry.source + rest).encode()).hexdigest()[:8]
    name = f"user_{function.partition('<')[0]}_{digest}"
    return dataclasses.replace(entry, name=name, source=entry.source.replace(entry.name, name) + rest)


def _expression(kernel: Kernel, argument: Argument) -> str:
    if argument is None:
        return "nullptr"
    if isinstance(argument, Pointer):
        dtype = argument.dtype
        element = "u8" if dtype in dtypes.FLOAT8S else _ELEMENTS.get(dtype.name, C_TYPES[dtype])
        return f"({'const ' * argument.is_const}{element}*){kernel.word(argument.address)}"
    if isinstance(argument, float):
        return f"from_bits<f64>({kernel.word(*struct.unpack('q', struct.pack('d', argument)))})"
    return kernel.word(argument)
