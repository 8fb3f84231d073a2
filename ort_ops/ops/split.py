"""Split: cuts a tensor into consecutive parts along one axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ort_ops.errors import InvalidInput
from ort_ops.indexmap.algebra import Algebra, Tensor, checked_axis
from ort_ops.indexmap.sizes import Shape, Size, ceiling_divide, choose, total
from ort_ops.ops.base import MAX_OUTPUTS, HostValue, Ints, Op
from ort_ops.ops.table import Form, Kind, Trait, define, meaning_of
from ort_ops.symbolic.dims import Dim, Dims, exact_quotient, non_negative, replaced
from ort_ops.symbolic.site import Site, Unknown, or_same_rank, same_rank


@dataclass(frozen=True)
class Split(Op):
    """Gives `count` parts: of the sizes in `sections`, or else equal ones.

    `allow_inferred` lets one section be -1. `uneven` is ONNX's `num_outputs`: the last part may be shorter.
    """

    count: int = field(metadata={"attribute": False})
    axis: int = 0
    sections: Ints | None = None
    allow_inferred: bool = True
    uneven: bool = False

    host_inputs = (1, 2)
    max_inputs = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.count <= MAX_OUTPUTS:
            raise InvalidInput(f"the number of parts (num, or of sections) is {self.count}. Use 1 to {MAX_OUTPUTS}.")

    @property
    def output_count(self) -> int:
        return self.count

    @classmethod
    def from_node(cls, attributes: Mapping[str, Any], output_count: int) -> "Split":
        return cls(output_count, **attributes)

    def apply(
        self, t: Algebra, x: Tensor, sections: HostValue | None = None, axis: HostValue | None = None
    ) -> list[Tensor]:
        along = checked_axis(self.axis if axis is None else axis.one_int("axis"), len(x.shape))
        given = self.sections if sections is None else sections.ints("sections")
        if given == () and not self.allow_inferred:  # Stock reads an empty list as none.
            given = None
        parts = []
        start: Size = 0
        for length in self._lengths(given, along, x.shape[along]):
            parts.append(t.slice(x, along, start, length))
            start = start + length
        return parts

    def output_shapes(self, site: Site) -> Sequence[Dims]:
        dims = site.dims()
        try:
            (axis,) = site.numbers(2) or [self.axis]
        except Unknown:
            return same_rank(site)
        axis = checked_axis(axis, len(dims))
        given: Any = _given_sections(site, self.count) if site.has(1) else self.sections
        size: Any = dims[axis]
        if all(isinstance(each, int) for each in (size, *(given or ()))):
            lengths: Any = self._lengths(given, axis, size)
        elif given is None:
            lengths = _equal_dims(site, size, self.count, self.uneven)
        elif len(given) == self.count:
            lengths = [length if non_negative(length) else site.some_size(size) for length in given]
        else:
            raise InvalidInput(f"there are {len(given)} sections, but {self.count} outputs.")
        return [replaced(dims, axis, site.size(length)) for length in lengths]

    def _lengths(self, sections: Shape | None, axis: int, size: Size) -> Shape:
        return self._equal_parts(axis, size) if sections is None else self._sections(sections, axis, size)

    def _equal_parts(self, axis: int, size: Size) -> Shape:
        if not self.uneven and size % self.count:
            raise InvalidInput(
                f"axis {axis} has size {size}, which is not divisible into {self.count} equal parts. Give sections."
            )
        part = ceiling_divide(size, self.count)
        last = size - part * (self.count - 1) if self.uneven else part
        if last < 0:
            raise InvalidInput(
                f"axis {axis} has size {size}, which cannot be cut into {self.count - 1} parts of {part} and a "
                "shorter last one. Give sections."
            )
        return (*[part] * (self.count - 1), last)

    def _sections(self, sections: Shape, axis: int, size: Size) -> Shape:
        if len(sections) != self.count:
            raise InvalidInput(f"there are {len(sections)} sections {sections}, but {self.count} outputs.")
        negative = total(choose(length < 0, 1, 0) for length in sections)
        if not self.allow_inferred and negative:
            raise InvalidInput(
                f"sections {sections} has a negative size, which ONNX forbids. For a paddle2onnx export, rewrite "
                "with the repair option."
            )
        if negative > 1 or any(length < -1 for length in sections):
            raise InvalidInput(f"sections {sections} has a negative size other than a single -1. Use 0 or more.")
        known = total(sections) + negative
        if (1 - negative) * (known - size) != 0:
            raise InvalidInput(
                f"sections {sections} add up to {known}, but axis {axis} has size {size}. Make them add up to {size}."
            )
        if negative * (known - size + 1) > 0:
            raise InvalidInput(
                f"sections {sections} leave nothing for the -1 section: axis {axis} has size {size}. "
                "Make the others add up to less."
            )
        return tuple(choose(length < 0, size - known, length) for length in sections)


def _given_sections(site: Site, count: int) -> Sequence[Any]:
    if (constant := site.inputs[1].constant) is not None:
        return HostValue.of(constant).ints("sections")
    try:
        return site.required(1)
    except Unknown:
        return [site.some_size() for _ in range(count)]


def _equal_dims(site: Site, size: Dim, count: int, uneven: bool) -> list[Dim]:
    if not uneven or exact_quotient(size, count) is not None:
        return [site.symbols.divide(size, count)] * count
    part = site.symbols.divide(size + (count - 1), count)
    return [*[part] * (count - 1), size - part * (count - 1)]


@or_same_rank
def _shapes(site: Site) -> list[Dims]:
    dims, axis, count = site.dims(), site.axis(), len(site.node.outputs)
    size, sections = dims[axis], site.sizes(1, "split")
    if not sections:
        if site.attribute("num_outputs", count) != count:
            raise Unknown
        sections = _equal_dims(site, size, count, uneven="num_outputs" in site.node.attributes)
    excess = sum(sections) - size
    if len(sections) != count or (isinstance(excess, int) and excess):
        raise Unknown
    return [replaced(dims, axis, site.size(section)) for section in sections]


def _contents(site: Site, shapes: Sequence[Ints]) -> list[np.ndarray]:
    stops = np.cumsum([shape[site.axis()] for shape in shapes])
    return np.split(site.contents(0), stops[:-1], site.axis())


def _translate(site: Site, form: Form) -> None:
    parts, given = site.attribute("num_outputs"), site.inputs[1].constant if site.has(1) else None
    if site.opset >= 18 and (parts is None) != site.has(1):
        raise InvalidInput("from opset 18, Split needs either `split` or `num_outputs`")
    if parts not in (None, len(site.node.outputs)):
        raise InvalidInput("`num_outputs` is not the number of its outputs")
    if given is not None and given.size == 0:
        raise InvalidInput("`split` is empty")
    sections = tuple(site.attribute("split", ())) or None
    op = Split(len(site.node.outputs), site.attribute("axis", 0), sections, False, uneven=parts is not None)
    form.attributes = op.attributes()


define(
    "Split",
    Kind.MOVEMENT,
    1,
    meaning=meaning_of(Split),
    shapes=_shapes,
    contents=_contents,
    translate=_translate,
    traits=Trait.OWN_NODE | Trait.VIEW | Trait.SLOW_STOCK,
)
