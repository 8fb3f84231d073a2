"""The element types of a node's outputs, by the constraints that ORT itself types a graph with."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from ort_ops.ops.table import entry
from ort_ops.symbolic.site import NO_ANSWER, Site

_BY_NAME = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}


def output_types(site: Site, version: int) -> list[ir.DataType | None]:
    """`version` is that of the node's domain. The operator's own rule gives the types that an attribute chooses."""
    found: list[ir.DataType | None] = []
    if rule := entry(site.node).types:
        with contextlib.suppress(*NO_ANSWER):
            found = [ir.DataType(code or 0) or None for code in rule(site)][: len(site.node.outputs)]
    inputs, outputs = _constraints(
        "" if site.node.domain == "ai.onnx" else site.node.domain, site.node.op_type, version
    )
    bound = {name: fact.dtype for name, fact in zip(inputs, site.inputs, strict=False) if name and fact.dtype}
    for position in range(len(found), len(site.node.outputs)):
        name = outputs[min(position, len(outputs) - 1)] if outputs else ""  # The last one may be variadic.
        found.append(bound.get(name) or _BY_NAME.get(name))
    return found


@functools.lru_cache(maxsize=1024)
def _constraints(domain: str, op_type: str, version: int) -> tuple[list[str], list[str]]:
    """For the inputs and the outputs: the only type that each may have, or the name that those of one type share."""

    def name(parameter: Any) -> str:
        types = parameter.types
        return next(iter(types)) if len(types) == 1 else parameter.typeStr if parameter.isHomogeneous else ""

    known = [schema for schema in _schemas().get((domain, op_type), ()) if schema.since_version <= version]
    if not known:
        return [], []
    schema = max(known, key=lambda each: each.since_version)
    return list(map(name, schema.inputs)), list(map(name, schema.outputs))


@functools.cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in get_all_operator_schema():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas
