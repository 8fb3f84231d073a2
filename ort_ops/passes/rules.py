"""Rules that put a user's operator in the place of a standard node, or of a pattern of them."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops import dtypes, shapes
from ort_ops.custom.definition import CustomOp
from ort_ops.custom.signature import Spec
from ort_ops.errors import InvalidInput, OrtOpsError
from ort_ops.graph import editing
from ort_ops.graph.bodies import Bodies, make_attributes
from ort_ops.passes.report import Decision
from ort_ops.shapes import user_operators

_COMMUTATIVE = frozenset(["Add", "Mul", "And", "Or", "Xor", "Equal"])


@dataclasses.dataclass(frozen=True)
class _Variable:
    name: str
    is_attribute: bool


@dataclasses.dataclass(frozen=True, eq=False)
class _Term:
    op_type: str
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]


# From a variable to its value or attribute, and from a term to its node.
_Match = dict[Any, Any]


class _Pattern:
    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> _Term:
        if not isinstance(op_type, str) or not onnx.defs.has(op_type):
            raise InvalidInput(f"the pattern uses {op_type!r}, which is not a standard ONNX operator.")
        return _Term(op_type, inputs, attributes)


class Rule:
    """Replaces what `pattern` matches by one node of `op`, whose function body is the matched nodes.

    `pattern(g, *inputs, **attributes)` returns `g.op(op_type, *inputs, **attributes)`, nested to any depth. Its
    positional parameters become the node's inputs. Its keyword-only ones become the node's attributes, and match
    an attribute or a constant input. A number or list matches an equal constant, and an attribute that is not
    mentioned must have its default. `when` is called like `outputs=`, and may refuse a match by returning False.
    """

    def __init__(self, pattern: Callable[..., Any], op: CustomOp, when: Callable[..., bool] | None = None) -> None:
        if not isinstance(op, CustomOp):
            raise InvalidInput(f"a rule needs a function that custom_op decorated, not {op!r:.80}.")
        parameters = list(inspect.signature(pattern).parameters.values())[1:]
        variables = [_Variable(each.name, each.kind is each.KEYWORD_ONLY) for each in parameters]
        self.op, self.when = op, when
        self.inputs = [variable for variable in variables if not variable.is_attribute]
        self.attributes = {variable.name: variable for variable in variables if variable.is_attribute}
        self.root = pattern(_Pattern(), *self.inputs, **self.attributes)
        if not isinstance(self.root, _Term):
            raise InvalidInput(f"the pattern for {op.name} must return g.op(...).")
        if unused := [variable.name for variable in variables if variable not in set(_variables(self.root))]:
            raise InvalidInput(f"the pattern for {op.name} does not use {unused}.")
        try:
            op.signature.padded(self.inputs)
            op.signature.check_attribute_names(self.attributes)
        except InvalidInput as error:
            raise InvalidInput(f"the pattern does not fit {op.name}: {error}") from None


def _variables(part: Any) -> Iterator[_Variable]:
    if isinstance(part, _Variable):
        yield part
    elif isinstance(part, _Term):
        for inner in (*part.inputs, *part.attributes.values()):
            yield from _variables(inner)


class Applier:
    """Applies rules to one model. `taken` has every node that was replaced, and `declined` the near misses."""

    def __init__(self, model: ir.Model, facts: shapes.Facts, bodies: Bodies) -> None:
        self.model, self.facts, self.bodies = model, facts, bodies
        self.taken: dict[ir.Node, Decision] = {}
        self.declined: dict[ir.Node, Decision] = {}

    def apply(self, rules: Sequence[Rule]) -> None:
        for rule in rules:
            for root in list(self.model.graph.all_nodes()):
                for match in self._match(rule.root, root.outputs[0], {}) if root.graph is not None else ():
                    reason = self._try(rule, root, match)
                    if reason is None:
                        break
                    reason = f"it fits the pattern for {rule.op.name}, but {reason}"
                    self.declined[root] = Decision(editing.label(root), root.op_type, reason)
        self.declined = {node: decision for node, decision in self.declined.items() if node not in self.taken}

    def _match(self, part: Any, value: ir.Value | None, match: _Match) -> Iterator[_Match]:
        if part is None or value is None:
            yield from [match] * (part is value)
        elif isinstance(part, _Term):
            node = value.producer()
            if node is not None and value is node.outputs[0] and match.get(part, node) is node:
                yield from self._match_node(part, node, {**match, part: node})
        elif isinstance(part, _Variable) and not part.is_attribute:
            yield from [{**match, part: value}] * (match.get(part, value) is value)
        elif (constant := self.facts.constant(value)) is not None:
            is_float = constant.dtype in dtypes.FLOATS
            given = (constant.astype(np.float64) if is_float else constant).tolist()
            wanted = (
                np.array(part, constant.dtype).astype(np.float64).tolist() if is_float and _is_literal(part) else part
            )
            yield from _bind(wanted, given, match)

    def _match_node(self, term: _Term, node: ir.Node, match: _Match) -> Iterator[_Match]:
        if node.op_identifier() != ("", term.op_type, ""):
            return
        try:
            schema = onnx.defs.get_schema(node.op_type, self.model.opset_imports[""])
        except onnx.defs.SchemaError:
            return
        defaults = {
            name: ir.serde.deserialize_attribute(attribute.default_value).value
            for name, attribute in schema.attributes.items()
            if attribute.default_value.type
        }
        given = {**defaults, **user_operators.attributes_of(node)}
        matches = [match]
        for name in {*given, *term.attributes}:
            wanted = term.attributes.get(name, defaults.get(name))
            wanted = np.array(wanted, np.float32).tolist() if isinstance(wanted, float) else wanted
            matches = [bound for each in matches for bound in _bind(wanted, given.get(name), each)]
        for order in [node.inputs, *[node.inputs[::-1]] * (node.op_type in _COMMUTATIVE)]:
            partial = matches
            for part, value in itertools.zip_longest(term.inputs, order):
                partial = [bound for each in partial for bound in self._match(part, value, each)]
            yield from partial

    def _try(self, rule: Rule, root: ir.Node, match: _Match) -> str | None:
        """Replaces the match, or says why not."""
        members = _in_order(rule.root, match)
        inputs, result = [match[variable] for variable in rule.inputs], root.outputs[0]
        for value in (value for member in members for value in member.outputs if value is not result):
            if value.is_graph_output() or value in inputs or any(user not in members for user in value.consumers()):
                return f"{value.name!r} is also needed elsewhere"
        if any(member.graph is not root.graph for member in members):
            return "it crosses into a subgraph"
        name = root.name or self.bodies.names.node(editing.label(root))
        # A node counts as a use of its inputs, so it gets them only when the match is taken.
        stand_ins = [ir.Value() for _ in inputs]
        for stand_in, value in zip(stand_ins, inputs, strict=True):
            self.facts[stand_in] = self.facts[value]
        try:
            attributes = rule.op.signature.attributes({key: match[each] for key, each in rule.attributes.items()})
            stored = make_attributes({key: attributes[key] for key in rule.attributes})
            node = ir.Node(rule.op.domain, rule.op.op_type, stand_ins, stored, name=name)
            outputs = user_operators.output_facts(rule.op, node, self.facts)
        except OrtOpsError as error:
            return f"the operator refuses it: {error}"
        if reason := self._mismatch(outputs, result):
            return reason
        specs = [Spec(self._shape(value), dtypes.from_onnx(self.facts.dtype(value) or 0)) for value in inputs]
        if rule.when is not None and not rule.when(*specs, **{key: attributes[key] for key in rule.attributes}):
            return "the rule's condition is false"

        for position, value in enumerate(inputs):
            node.replace_input_with(position, value)
        embedded = self.bodies.attach(node, members, inputs, [result], constant=self.facts.constant)
        for member in members:
            self.taken[member] = Decision(editing.label(member), member.op_type, f"it is part of a {rule.op.name}")
        self.facts[node.outputs[0]] = dataclasses.replace(self.facts[result], contents=None, fixed=False, host=False)
        editing.splice(members, [node], [result], node.outputs, after=root)
        editing.remove_if_unused(embedded)
        return None

    def _mismatch(self, outputs: Sequence[Any], result: ir.Value) -> str | None:
        old = self.facts[result]
        if not outputs or old.dtype is None:
            return "its types are not known"
        if outputs[0].dtype != old.dtype:
            return f"the operator gives {outputs[0].dtype.name.lower()}, not {old.dtype.name.lower()}"
        if old.dims is not None and outputs[0].dims is not None:
            pairs = zip(old.dims, outputs[0].dims, strict=False)
            if len(old.dims) != len(outputs[0].dims) or any(a != b for a, b in pairs if type(a) is type(b) is int):
                return "the operator gives another shape"
        return None

    def _shape(self, value: ir.Value) -> Any:
        dims = self.facts[value].dims
        return None if dims is None else tuple(dim if isinstance(dim, int) else None for dim in dims)


def _is_literal(part: Any) -> bool:
    return not isinstance(part, _Variable)


def _bind(wanted: Any, given: Any, match: _Match) -> list[_Match]:
    """`match`, if an attribute or a constant agrees with a literal or a variable of the pattern."""
    given = list(given) if isinstance(given, tuple) else given
    if isinstance(wanted, _Variable):
        return [{**match, wanted: given}] * (match.get(wanted, given) == given)
    return [match] * ((list(wanted) if isinstance(wanted, tuple) else wanted) == given)


def _in_order(term: _Term, match: _Match) -> list[ir.Node]:
    earlier = [node for part in term.inputs if isinstance(part, _Term) for node in _in_order(part, match)]
    return list(dict.fromkeys([*earlier, match[term]]))
