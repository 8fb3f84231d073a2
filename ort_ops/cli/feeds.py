"""A model's inputs: read from an .npz file, or generated."""

import contextlib
import dataclasses
import itertools
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from ort_ops.cli import input_sizes
from ort_ops.cli.terminal import listed
from ort_ops.errors import FileError, InvalidInput, InvalidModel

Feeds = dict[str, np.ndarray]

DEFAULT_SIZE = 4  # Not 1, which broadcasts, and so hides mistakes.
MAX_ELEMENTS = 1 << 31
_QUICK_ELEMENTS = 1 << 24
_NUMPY_MAX_RANK = 64


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to generate inputs."""

    dims: Mapping[str, int] = dataclasses.field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    seed: int = 0

    @classmethod
    def parse(cls, dims: Iterable[str], shapes: Iterable[str], ranges: Iterable[str] = (), seed: int = 0) -> "Recipe":
        """From the values of `--dim`, `--shape` and `--range`."""
        return cls(dict(map(_dim, dims)), dict(map(_shape, shapes)), dict(map(_range, ranges)), seed)

    def within(self, sizes: Mapping[str, int]) -> "Recipe":
        """For a model that has these sizes fixed."""
        return dataclasses.replace(self, dims={**sizes, **self.dims})

    def __bool__(self) -> bool:
        return bool(self.dims or self.shapes or self.ranges)


def fixed_sizes(options: Iterable[str] | None) -> dict[str, int]:
    """From the values of `--fix`."""
    return dict(_dim(option, "--fix") for option in options or ())


def _dim(option: str, flag: str = "--dim") -> tuple[str, int]:
    name, _, size = option.rpartition("=")
    if not name or not size.isdecimal():
        raise InvalidInput(f"{flag} {option!r} is not NAME=SIZE. Write, say, {flag} batch=8.")
    return name, int(size)


def _shape(option: str) -> tuple[str, tuple[int, ...]]:
    name, _, text = option.rpartition("=")
    sizes = text.split(",") if text else []
    if not name or not all(size.isdecimal() for size in sizes):
        raise InvalidInput(f"--shape {option!r} is not INPUT=SIZE,SIZE. Write, say, --shape image=1,3,224,224.")
    return name, tuple(map(int, sizes))


def _range(option: str) -> tuple[str, tuple[float, float]]:
    name, _, text = option.rpartition("=")
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        low = high = math.nan
    if not (name and low <= high and math.isfinite(high - low)):
        raise InvalidInput(f"--range {option!r} is not INPUT=LOW:HIGH. Write, say, --range input_ids=0:999.")
    return name, (low, high)


def required_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The graph's inputs, less those that an initializer gives a default."""
    graph = model.graph
    if damaged := [value.name for value in graph.input if not isinstance(value.name, str)]:
        raise InvalidModel(f"The name of input {listed(damaged)} is not UTF-8. Export the model again.")
    defaults = {tensor.name for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))}
    return [value for value in graph.input if value.name not in defaults]


def obtain(model: onnx.ModelProto, file: Path | None, recipe: Recipe) -> Feeds:
    if file is not None and recipe:
        raise InvalidInput("--dim, --shape and --range describe generated inputs. Use them or --inputs, not both.")
    return generate(model, recipe) if file is None else read(model, file)


def read(model: onnx.ModelProto, file: Path) -> Feeds:
    """The arrays that are named after inputs. Others, such as expected outputs, are passed over."""
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            found = list(archive)
            arrays = {value.name: archive[value.name] for value in model.graph.input if value.name in found}
    except OSError as error:
        raise FileError(f"Cannot read {str(file)!r}: {error.strerror or error}. Check the path.") from None
    except (ValueError, OverflowError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"{str(file)!r} is not a sound .npz file ({error}). Write it with numpy.savez.") from None
    if missing := [value.name for value in required_inputs(model) if value.name not in arrays]:
        raise InvalidInput(
            f"{str(file)!r} has no array for input {listed(missing)}. It holds {listed(found)}. "
            "Name each array after an input of the model."
        )
    return {value.name: _fitted(value, arrays[value.name]) for value in model.graph.input if value.name in arrays}


def _fitted(value: onnx.ValueInfoProto, array: np.ndarray) -> np.ndarray:
    dtype, array = _dtype(value), np.asarray(array)
    if array.dtype.kind == "V" and array.dtype.itemsize == dtype.itemsize and dtype.isbuiltin != 1:
        array = array.view(dtype)  # An .npz file keeps the bytes of bfloat16 and float8, but not the type.
    elif array.dtype.kind == "U" and dtype.kind == "O":
        array = array.astype(object)
    if array.dtype != dtype:
        raise InvalidInput(f"Input {value.name!r} is {dtype}, but its array is {array.dtype}. Save it as {dtype}.")
    _check_shape(value, array.shape)
    return array


def assorted(model: onnx.ModelProto) -> list[Feeds]:
    """Inputs of several sizes, of which a model that ties its sizes together, or needs large ones, may take a few."""
    # Unlike sizes show a mix-up of axes, 1 shows broadcasts, and 32 outlasts the strides of most image models.
    inputs = required_inputs(model)
    unlike = dict(zip(input_sizes.symbols(inputs), itertools.cycle((3, 5, 2, 7, 6))))
    shapes = [value.type.tensor_type.shape.dim for value in inputs]
    batches = {dims[0].dim_param for dims in shapes if len(dims) > 1} - {""}
    choices = [
        lambda name: unlike.get(name, DEFAULT_SIZE),
        lambda name: DEFAULT_SIZE,
        lambda name: 2 if name in batches else 32,
    ]
    smallest, found = generate(model, Recipe(), lambda name: 1, _QUICK_ELEMENTS), []
    for seed, free in enumerate(choices, 1):
        with contextlib.suppress(InvalidInput):  # It is too large.
            found.append(generate(model, Recipe(seed=seed), free, _QUICK_ELEMENTS))
    return [*found[:1], smallest, *found[1:]]


def generate(
    model: onnx.ModelProto,
    recipe: Recipe,
    free: Callable[[str], int] = lambda name: DEFAULT_SIZE,
    most_elements: int = MAX_ELEMENTS,
) -> Feeds:
    """Seeded inputs. Floats lie in [-1, 1], and integers, which often are indices or masks, are 0 or 1."""
    inputs = required_inputs(model)
    names = [value.name for value in inputs]
    check_known("--dim", recipe.dims, "dynamic axis", input_sizes.symbols(inputs))
    check_known("--shape", recipe.shapes, "input", names)
    check_known("--range", recipe.ranges, "input", names)
    dtypes = [_dtype(value) for value in inputs]
    for value in inputs:
        if value.name in recipe.shapes:
            _check_shape(value, recipe.shapes[value.name])
        elif not value.type.tensor_type.HasField("shape"):
            raise InvalidInput(f"Input {value.name!r} has no declared rank. Give it one with --shape, or use --inputs.")

    sizes = input_sizes.Sizes(inputs, recipe.dims, recipe.shapes, free)
    random = np.random.default_rng(recipe.seed)
    feeds = {}
    for value, dtype in zip(inputs, dtypes, strict=True):
        name, shape = value.name, sizes.shape(value)
        if len(shape) > _NUMPY_MAX_RANK or math.prod(max(size, 1) for size in shape) > most_elements:
            raise InvalidInput(f"Input {name!r} of shape {list(shape)} is too large to generate. Use --inputs.")
        feeds[name] = _values(random, name, dtype, shape, recipe.ranges.get(name))
        if name not in recipe.ranges and (meant := _meant_values(name, shape, sizes.past)) is not None:
            feeds[name][...] = meant
    return feeds


def _meant_values(name: str, shape: tuple[int, ...], past: int | None) -> np.ndarray | int | None:
    """For the inputs of a language model that must fit its cache, by the names that exporters give them."""
    if name in ("position_ids", "cache_position") and shape:
        return np.arange(shape[-1]) + (past or 0)
    return None if past is None else {"attention_mask": 1, "use_cache_branch": past > 0}.get(name)


def describe(feeds: Feeds) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in feeds.items()}


def check_known(option: str, given: Iterable[str], kind: str, known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise InvalidInput(f"{option}: the model has no {kind} {name!r}. It has {listed(known, 20)}.")


def _dtype(value: onnx.ValueInfoProto) -> np.dtype:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    except KeyError:
        raise InvalidInput(f"Input {value.name!r} is not a tensor, so only Python code can feed this model.") from None


def _check_shape(value: onnx.ValueInfoProto, shape: tuple[int, ...]) -> None:
    dims = value.type.tensor_type.shape.dim
    if not value.type.tensor_type.HasField("shape"):
        return
    if len(dims) != len(shape) or any(
        input_sizes.is_fixed(d) and d.dim_value != n for d, n in zip(dims, shape, strict=True)
    ):
        declared = [dim.dim_value if input_sizes.is_fixed(dim) else dim.dim_param or "?" for dim in dims]
        raise InvalidInput(f"Input {value.name!r} has shape {declared}, which {list(shape)} does not fit.")


def _values(
    random: np.random.Generator, name: str, dtype: np.dtype, shape: tuple[int, ...], bounds: tuple[float, float] | None
) -> np.ndarray:
    if "float" in dtype.name:
        low, high = bounds or (-1, 1)
        return np.asarray(random.uniform(low, high, shape)).astype(dtype)
    low, high = bounds or (0, 1)
    try:
        numbers = np.asarray(random.integers(math.ceil(low), math.floor(high), shape, endpoint=True))
    except ValueError:
        raise InvalidInput(f"--range of input {name!r} holds no 64-bit integer. Widen or narrow it.") from None
    if bounds is None and numbers.ndim > 1:
        # A padding mask that starts with 0 leaves a causal model nothing to attend to, and its result is then noise.
        numbers[..., :1] = 1
    return numbers.astype(str).astype(object) if dtype.kind == "O" else numbers.astype(dtype)
