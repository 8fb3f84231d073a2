"""Rules that put a user's operator in the place of a standard node, or of a pattern of them."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_ops import dtypes, shapes
from ort_ops.custom.definition import CustomOp
from ort_ops.custom.signature import Spec
from ort_ops.errors import InvalidInput, OrtOpsError
from ort_ops.graph import editing, patterns
from ort_ops.graph.bodies import make_attributes
from ort_ops.passes.state import State
from ort_ops.shapes import user_operators
from ort_ops.symbolic.facts import Fact
from ort_ops.symbolic.site import attributes_of


@dataclasses.dataclass(frozen=True)
class _Variable:
    name: str
    is_attribute: bool


@dataclasses.dataclass(frozen=True, eq=False)
class _Term:
    op_type: str
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]


class _Terms:
    """The `g` of a pattern."""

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
        self.root = pattern(_Terms(), *self.inputs, **self.attributes)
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


def _structure(part: Any, place: Hashable = None) -> patterns.Pattern:
    """The nodes and inputs of a rule. A constant is named by its `place`, and left to `_attributes`."""
    if isinstance(part, _Term):
        operands = (_structure(inner, (part, position)) for position, inner in enumerate(part.inputs))
        return patterns.op(part.op_type, *operands).named(part)
    if part is None:
        return patterns.ABSENT
    return patterns.ANY.named(part if isinstance(part, _Variable) and not part.is_attribute else place)


def _attributes(match: patterns.Match, opset: int) -> dict[str, Any] | None:
    """The values of the rule's keyword parameters, or None if an attribute or a constant departs from the rule."""
    pairs: list[tuple[Any, Any]] = []
    for term, value in match.values.items():
        if not isinstance(term, _Term) or (node := value.producer()) is None:
            continue
        if value.index() or any(node.inputs[len(term.inputs) :]) or not onnx.defs.has(node.op_type, opset):
            return None
        declared = (each.default_value for each in onnx.defs.get_schema(node.op_type, opset).attributes.values())
        defaults = {each.name: ir.serde.deserialize_attribute(each).value for each in declared if each.type}
        given = defaults | attributes_of(node)
        for name in {*given, *term.attributes}:
            wanted = term.attributes.get(name, defaults.get(name))
            pairs.append((float(np.float32(wanted)) if isinstance(wanted, float) else wanted, given.get(name)))
        for position, wanted in enumerate(term.inputs):
            if (term, position) not in match.values:
                continue
            if (constant := match.facts.constant(match.values[term, position])) is None:
                return None
            if constant.dtype in dtypes.FLOATS:
                if not isinstance(wanted, _Variable):
                    wanted = np.array(wanted, constant.dtype).astype(np.float64).tolist()
                constant = constant.astype(np.float64)
            pairs.append((wanted, constant.tolist()))
    bound: dict[str, Any] = {}
    for pair in pairs:
        wanted, found = (list(each) if isinstance(each, tuple) else each for each in pair)
        if (bound.setdefault(wanted.name, found) if isinstance(wanted, _Variable) else wanted) != found:
            return None
    return bound


def apply(state: State) -> None:
    """Takes each match of the user's rules, and declines the near misses."""
    for rule in state.settings.user_rules:
        structure = _structure(rule.root)
        for root in list(editing.all_nodes(state.model.graph)):
            for match in structure.matches(root, state.facts) if root.graph is not None else ():
                if (bound := _attributes(match, state.opset)) is None:
                    continue
                if (reason := _try(state, rule, root, match, bound)) is None:
                    break
                state.decline(root, f"it fits the pattern for {rule.op.name}, but {reason}")
    if state.settings.user_rules:
        shapes.refresh(state.model, state.facts)


def _try(state: State, rule: Rule, root: ir.Node, match: patterns.Match, bound: dict[str, Any]) -> str | None:
    """Replaces the match, or says why not."""
    members, facts = match.nodes, state.facts
    inputs, result = [match.values[variable] for variable in rule.inputs], root.outputs[0]
    for value in (value for member in members for value in member.outputs if value is not result):
        inside = sum(member.inputs.count(value) for member in members)
        if value.is_graph_output() or value in inputs or editing.use_count(value) > inside:
            return f"{value.name!r} is also needed elsewhere"
    if any(member.graph is not root.graph for member in members):
        return "it crosses into a subgraph"
    if reasons := [state.sealed[member] for member in members if member in state.sealed]:
        return reasons[0]
    name = root.name or state.bodies.names.node(editing.label(root))
    # A node counts as a use of its inputs, so it gets them only when the match is taken.
    stand_ins = [ir.Value() for _ in inputs]
    for stand_in, value in zip(stand_ins, inputs, strict=True):
        facts[stand_in] = facts[value]
    try:
        attributes = rule.op.signature.attributes(bound)
        stored = make_attributes({key: attributes[key] for key in rule.attributes})
        node = ir.Node(rule.op.domain, rule.op.op_type, stand_ins, stored, name=name)
        outputs = user_operators.output_facts(rule.op, node, facts)
    except OrtOpsError as error:
        return f"the operator refuses it: {error}"
    if reason := _mismatch(outputs, facts[result]):
        return reason
    specs = [Spec(_shape(facts[value]), dtypes.from_onnx(facts.dtype(value) or 0)) for value in inputs]
    if rule.when is not None and not rule.when(*specs, **{key: attributes[key] for key in rule.attributes}):
        return "the rule's condition is false"

    editing.set_inputs(node, inputs)
    embedded = state.bodies.attach(node, members, inputs, [result], constant=facts.constant)
    for member in members:
        state.take(member, f"a rule replaced it by {rule.op.name}")
    facts[node.outputs[0]] = dataclasses.replace(facts[result], contents=None, fixed=False, host=False)
    editing.splice(members, [node], [result], node.outputs, after=root)
    editing.remove_if_unused(embedded)
    return None


def _mismatch(outputs: Sequence[Fact], old: Fact) -> str | None:
    if not outputs or outputs[0].dtype is None or old.dtype is None:
        return "its types are not known"
    if outputs[0].dtype != old.dtype:
        return f"the operator gives {outputs[0].dtype.name.lower()}, not {old.dtype.name.lower()}"
    before, after = _shape(old), _shape(outputs[0])
    pairs = (pair for pair in zip(before or (), after or (), strict=False) if None not in pair)
    if None not in (before, after) and (len(before) != len(after) or any(a != b for a, b in pairs)):
        return "the operator gives another shape"
    return None


def _shape(fact: Fact) -> Any:
    return None if fact.dims is None else tuple(dim if isinstance(dim, int) else None for dim in fact.dims)
