"""Records the launches of a `cuda_op` into plans, as a stage like any of ours."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ort_ops import dtypes, ops
from ort_ops.codegen import user
from ort_ops.codegen.emit import STAGE_WRITERS, Operands, Write
from ort_ops.codegen.kernel import Device
from ort_ops.custom import sizes
from ort_ops.custom.signature import Signature, Spec, failure
from ort_ops.dtypes import DType
from ort_ops.errors import InvalidInput, NeedsPython
from ort_ops.indexmap.algebra import checked_shape
from ort_ops.indexmap.lazy import Lazy
from ort_ops.indexmap.scalar import Buffer
from ort_ops.indexmap.sizes import Shape, Size, Traced, maximum, product
from ort_ops.ops.base import INT64_RANGE, Ints
from ort_ops.schedule.choices import Chooser

_MOST_THREADS = 1024
# The body may build this name from an attribute, which is a model's text. So it can only choose among the source's.
_FUNCTION = re.compile(r"([A-Za-z_]\w*)(<(\d{1,9}|true|false)(, ?(\d{1,9}|true|false))*>)?", re.ASCII)


class Recipe(NamedTuple):
    name: str
    source: str
    signature: Signature
    body: Callable[..., Any]


recipes: dict[str, Recipe] = {}
"""By a random key, so that no model can name one. An operator that is defined again gets a new key."""


@dataclass(frozen=True)
class UserKernels(ops.Op):
    """`values` holds the attributes, as JSON. `places` gives each output's position in the node, or -1."""

    key: str
    values: str
    places: Ints

    specialises = False  # The kernels are the same at every size, and no other process has the recipe.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.key not in recipes:
            raise InvalidInput("it stands for a cuda_op of another process. Start from the original model.")

    @property
    def output_count(self) -> int:
        return max(self.places, default=-1) + 1

    @property
    def title(self) -> str:
        return recipes[self.key].name


@dataclass(frozen=True, eq=False)
class Tensor:
    """Contiguous memory on the GPU, which only a kernel can read."""

    shape: tuple[Any, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)


class _Launch(NamedTuple):
    function: str
    arguments: list[Tensor | Size | float | None]
    blocks: Size
    threads: int
    shared_bytes: Size


class Launcher:
    """The first argument of a `cuda_op`'s body."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._launches: list[_Launch] = []
        self._scratch: list[Tensor] = []

    def launch(self, kernel: str, /, *arguments: Any, blocks: Any, threads: Any, shared_bytes: Any = 0) -> None:
        """Queues a kernel of the source, on a one-dimensional grid. With no blocks it does nothing."""
        parts = _FUNCTION.fullmatch(kernel) if isinstance(kernel, str) else None
        if parts is None or parts[1] not in re.findall(r"\w+", self._source):
            raise InvalidInput(f"the source has no kernel {kernel!r:.80}")
        threads, blocks, shared_bytes = sizes.fixed(_word(threads)), _word(blocks), _word(shared_bytes)
        if not 1 <= threads <= _MOST_THREADS:
            raise InvalidInput(f"threads is {threads}. Give 1 to {_MOST_THREADS}")
        if blocks < 0 or shared_bytes < 0:
            raise InvalidInput(f"blocks is {blocks} and shared_bytes is {shared_bytes}. Neither may be negative")
        self._launches.append(_Launch(kernel, list(map(_argument, arguments)), blocks, threads, shared_bytes))

    def scratch(self, shape: Sequence[Any], dtype: Any) -> Tensor:
        """A tensor that lasts until the operator's last kernel has run. It is not zeroed."""
        self._scratch.append(_tensor(checked_shape(list(map(_word, shape))), dtypes.resolve(dtype)))
        return self._scratch[-1]


def _word(number: Any) -> Size:
    word = sizes.plain(number)
    if isinstance(word, int) and word not in INT64_RANGE:
        raise InvalidInput(f"{word} is too large for int64")
    return word


def _argument(given: Any) -> Tensor | Size | float | None:
    if given is None or isinstance(given, Tensor):
        return given
    if isinstance(given, float | np.floating):
        return float(given)
    if isinstance(given, sizes.Varying | int | np.integer | np.bool_):
        return _word(given.item() if isinstance(given, np.generic) else given)
    raise InvalidInput(f"a kernel's argument is {given!r:.80}. Give a tensor, a number or None")


def _tensor(shape: Shape, dtype: DType) -> Tensor:
    return Tensor(tuple(map(sizes.lent, shape)), dtype)


def _shape(tensor: Tensor) -> Shape:
    return tuple(map(sizes.plain, tensor.shape))


def _called(function: Callable[..., Any], subject: str, call: Callable[[], Any]) -> Any:
    shown: list[Traced] = []
    token = sizes.shown.set(shown)
    try:
        result = call()
        for size in shown:
            sizes.fixed(size)
        return result
    except NeedsPython as error:
        raise NeedsPython(f"in {subject}, {error}") from None
    except Exception as error:
        raise InvalidInput(str(failure(error, function, subject))) from error
    finally:
        sizes.shown.reset(token)


def _declared(recipe: Recipe, inputs: Sequence[Tensor | None], attributes: dict[str, Any]) -> list[Tensor]:
    specs = [each and Spec(each.shape, each.dtype) for each in inputs]
    declared = _called(recipe.body, "outputs=", lambda: recipe.signature.declared(specs, attributes))
    try:
        return [_tensor(checked_shape(list(map(_word, shape))), dtypes.resolve(dtype)) for shape, dtype in declared]
    except InvalidInput:
        raise
    except (TypeError, ValueError):
        raise InvalidInput(
            f"outputs= gave {declared!r:.200}. It must give a list of (shape, dtype) pairs, with every size known."
        ) from None


def _prepared(op: UserKernels, operands: Operands) -> Write:
    recipe = recipes[op.key]
    attributes = recipe.signature.attributes(json.loads(op.values))
    inputs: list[Tensor | None] = []
    given: dict[Tensor, user.Pointer] = {}
    for operand in recipe.signature.padded(operands):
        inputs.append(tensor := operand and _tensor(operand.shape, operand.dtype))
        if tensor:
            assert isinstance(operand, Lazy) and isinstance(operand.form, Buffer)
            given[tensor] = user.Pointer(operand.form.address, tensor.dtype, True)
    outputs = _declared(recipe, inputs, attributes)
    if len(op.places) > len(outputs):
        raise InvalidInput(f"the node has {len(op.places)} outputs, but outputs= gives {len(outputs)}.")
    gpu, keywords = Launcher(recipe.source), recipe.signature.for_body(attributes)
    _called(recipe.body, "the body", lambda: recipe.body(gpu, *inputs, *outputs, **keywords))
    own = {*given, *outputs, *gpu._scratch}
    if any(isinstance(each, Tensor) and each not in own for launch in gpu._launches for each in launch.arguments):
        raise InvalidInput("the body launched a kernel on a tensor of an earlier call. Keep none.")

    def write(device: Device, chooser: Chooser) -> None:
        pointers, places = dict(given), dict(zip(outputs, op.places, strict=False))
        for tensor in (*outputs, *gpu._scratch):
            if places.get(tensor, -1) >= 0:
                address = device.output(places[tensor], tensor.dtype, _shape(tensor))
            else:
                address = device.scratch(maximum(product(_shape(tensor)) * tensor.dtype.itemsize, 1))
            pointers[tensor] = user.Pointer(address, tensor.dtype, False)
        for function, arguments, *grid in gpu._launches:
            words = [pointers[each] if isinstance(each, Tensor) else each for each in arguments]
            device.launch(user.wrapped(recipe.source, function, words, *grid))  # type: ignore[arg-type]

    return write


ops.STAGES[UserKernels.__name__] = UserKernels
STAGE_WRITERS[UserKernels] = _prepared
