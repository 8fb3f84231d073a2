import onnx_ir as ir
import pytest

from ort_ops import shapes
from ort_ops.graph.patterns import ABSENT, ANY, SCALAR, maybe, op
from tests.support import models

X = ANY.named("x")
SWISH = op("Mul", X, maybe("Mul", X, SCALAR) >> op("Sigmoid"))
NEGATED = op("Abs") >> maybe("Neg", times=2) >> op("Exp")


def matches(pattern, nodes, outputs="y"):
    text = f"g (float[2] x, float[2] z) => ({outputs}) <float two = {{2}}> {{ {nodes} }}"
    model = ir.from_proto(models.parse(text, imports=', "other" : 1'))
    return list(pattern.matches(model.graph[-1], shapes.infer(model)))


@pytest.mark.parametrize(
    ("pattern", "nodes", "expected"),
    [
        (SWISH, "m = Mul(x, two)  s = Sigmoid(m)  y = Mul(x, s)", ["m s y"]),
        (SWISH, "m = Mul(two, x)  s = Sigmoid(m)  y = Mul(s, x)", ["m s y"]),
        (SWISH, "m = Mul(x, z)  s = Sigmoid(m)  y = Mul(x, s)", []),
        (SWISH, "m = Mul(z, two)  s = Sigmoid(m)  y = Mul(x, s)", []),
        (op("Div", op("Abs")), "a = Abs(x)  y = Div(x, a)", []),
        (op("Add", op("Abs") | op("Neg")), "n = Neg(x)  a = Abs(x)  y = Add(n, a)", ["n y", "a y"]),
        (op("Exp", maybe("Neg")), "n = Neg(x)  y = Exp(n)", ["n y", "y"]),
        (NEGATED, "a = Abs(x)  y = Exp(a)", ["a y"]),
        (NEGATED, "a = Abs(x)  b = Neg(a)  c = Neg(b)  y = Exp(c)", ["a b c y"]),
        (NEGATED, "a = Abs(x)  b = Neg(a)  c = Neg(b)  d = Neg(c)  y = Exp(d)", []),
        (NEGATED, "a = Abs(x)  b = Neg(a)  other = Sin(b)  c = Neg(b)  y = Exp(c)", []),
        (op("Exp", op("Abs")), "a = Abs(x)  other = Sin(a)  y = Exp(a)", ["a y"]),
        (op("Sub", op("Abs"), op("Abs")), "a = Abs(x)  y = Sub(a, a)", ["a y"]),
        (op("Clip", ANY, ABSENT, ANY), 'y = Clip(x, "", two)', ["y"]),
        (op("Clip", ANY, ABSENT), "y = Clip(x, two)", []),
        (op("Clip", ANY, ANY), "y = Clip(x)", []),
        (op("Abs"), "y = other.Abs(x)", []),
        (op("Neg|other::Abs"), "y = other.Abs(x)", ["y"]),
        (op("Abs").where(lambda value, match: match.facts.rank(value) == 2), "y = Abs(x)", []),
    ],
)
def test_the_nodes_of_each_match(pattern, nodes, expected):
    assert [" ".join(node.outputs[0].name for node in match.nodes) for match in matches(pattern, nodes)] == expected


def test_a_name_gives_its_value():
    (match,) = matches(SWISH, "m = Mul(z, two)  s = Sigmoid(m)  y = Mul(s, z)")
    assert match.values["x"].name == "z"


def test_an_output_of_the_graph_is_not_private():
    assert not matches(NEGATED, "a = Abs(x)  y = Exp(a)", outputs="y, a")
