"""The sizes of generated inputs: of named axes, of names that are sums, and of a decoder's mask and cache."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx

Dimension = onnx.TensorShapeProto.Dimension

_FORMULA = re.compile(r"\s*\w+(\s*[+*]\s*\w+)+\s*", re.ASCII)


def is_fixed(dim: Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0  # Some exporters write -1 for a dynamic axis.


def symbols(inputs: Iterable[onnx.ValueInfoProto]) -> list[str]:
    """The names of the dynamic axes, and those within formulas such as `past_length + 1`."""
    names = {str(dim.dim_param) for value in inputs for dim in _dims(value) if dim.dim_param}
    within = {factor for name in names for term in _terms(name) for factor in term if not factor.isdecimal()}
    return sorted(names | within)


class Sizes:
    """`given` sizes go by the name of an axis, and `shapes` by that of an input. `free` chooses the others."""

    def __init__(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        given: Mapping[str, int],
        shapes: Mapping[str, tuple[int, ...]],
        free: Callable[[str], int],
    ) -> None:
        self._shapes, self._free = dict(shapes), free
        self._known: dict[str, int] = {}
        for value in inputs:
            pairs = zip(_dims(value), shapes.get(value.name, ()), strict=False)
            self._known.update((str(dim.dim_param), size) for dim, size in pairs if dim.dim_param)
        self._known.update(given)
        self.past: int | None = None
        """How many tokens a decoder's cache holds; None if the model has none."""
        caches = [v for v in inputs if v.name.startswith("past") and "encoder" not in v.name and len(_dims(v)) > 2]
        if caches:
            self._fit_decoder({value.name: value for value in inputs}, caches[0])

    def shape(self, value: onnx.ValueInfoProto) -> tuple[int, ...]:
        if value.name in self._shapes:
            return self._shapes[value.name]
        return tuple(dim.dim_value if is_fixed(dim) else self._size(str(dim.dim_param)) for dim in _dims(value))

    def _size(self, name: str) -> int:
        if name in self._known:
            return self._known[name]
        if not (terms := _terms(name)):
            return self._free(name)
        return sum(math.prod(int(each) if each.isdecimal() else self._size(each) for each in term) for term in terms)

    def _fit_decoder(self, inputs: Mapping[str, onnx.ValueInfoProto], cache: onnx.ValueInfoProto) -> None:
        """The mask covers the cache and the new tokens, whatever its axis is called."""
        axis = next((number for number, dim in enumerate(_dims(cache)) if "past" in str(dim.dim_param)), -2)
        self.past = self.shape(cache)[axis]
        tokens, mask = inputs.get("input_ids") or inputs.get("inputs_embeds"), inputs.get("attention_mask")
        if not tokens or not mask or len(_dims(tokens)) < 2 or len(_dims(mask)) != 2 or is_fixed(_dims(mask)[1]):
            return
        new, total = str(_dims(tokens)[1].dim_param), str(_dims(mask)[1].dim_param)
        if new and ["1"] in _terms(total):
            self._known.setdefault(new, 1)
        if not total or (total not in self._known and total not in (new, _dims(cache)[axis].dim_param)):
            self._shapes.setdefault(mask.name, (self.shape(mask)[0], self.past + self.shape(tokens)[1]))
            self._known.update({total: self._shapes[mask.name][1]} if total else {})


def _dims(value: onnx.ValueInfoProto) -> Sequence[Dimension]:
    return value.type.tensor_type.shape.dim


def _terms(name: str) -> list[list[str]]:
    """The factors of each term of a formula. Empty for a plain name."""
    if len(name) > 200 or not _FORMULA.fullmatch(name):
        return []
    return [[factor.strip() for factor in term.split("*")] for term in name.split("+")]
