"""The native route: the domain's nodes, on ORT's own buffers and stream."""

import functools
from typing import Any

from ort_ops import ops
from ort_ops.errors import Unavailable
from ort_ops.ops import names
from ort_ops.ops.fused import HOST_SLOTS
from ort_ops.runtime import engines, nodes
from ort_ops.runtime.bridge import operators
from ort_ops.runtime.bridge.calls import NodeInfo
from ort_ops.runtime.bridge.library import library
from ort_ops.runtime.bridge.operators import Definition, Input


def why_unavailable() -> str | None:
    """Why the native route cannot be used, with the remedy; None if it can."""
    try:
        library()
    except Unavailable as error:
        return str(error)
    return None


def register(options: Any) -> None:
    """Lets sessions with these options run the native nodes, and users' operators."""
    operators.attach(options)


def _create(kind: type[ops.Op], node: NodeInfo) -> nodes.Node:
    given = {name: value for name in kind.attribute_types() if (value := node.attribute(name)) is not None}
    op = ops.build(kind.__name__, given, len(node.output_types))
    return nodes.Node(node.name, op, node.output_types, nodes.gpu_for(node))


def inputs_of(kind: type[ops.Op]) -> tuple[Input, ...]:
    if kind is ops.Fused:
        return (*[Input.OPTIONAL | Input.ON_HOST] * HOST_SLOTS, Input.VARIADIC)
    optional = [Input.OPTIONAL | Input.ON_HOST * (n in kind.host_inputs) for n in range(1, kind.max_inputs)]
    return (Input.REQUIRED, *optional)


for _name, _kind in ops.OPS.items():
    _maker = functools.partial(_create, _kind)
    operators.define(Definition(ops.DOMAIN, _name, inputs_of(_kind), _maker, aliases=names.aliases(_name)))
operators.define(Definition(ops.DOMAIN, names.ENGINE, engines.INPUTS, engines.EngineNode))
