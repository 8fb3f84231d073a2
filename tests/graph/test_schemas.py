"""With the schemas, ONNX's own tools check and infer our nodes, bodies or not."""

import onnx
import pytest

import ort_ops
from ort_ops.graph.schemas import spec_of
from tests.support import models


@pytest.fixture(autouse=True)
def _schemas():
    ort_ops.register_schemas()
    ort_ops.register_schemas()
    yield
    for schema in onnx.defs.get_all_schemas():
        if schema.domain.startswith("ort_ops"):
            onnx.defs.deregister_schema(schema.name, schema.since_version, schema.domain)


def model_of(nodes):
    text = f"g (float[n, 6] x) => (float[n, 6] y) <int64[2] sizes = {{2, -1}}> {{ {nodes}  y = Neg (x) }}"
    return models.parse(text, 21, imports=', "ort_ops" : 1')


def test_shape_inference_passes_through_the_domain():
    nodes = """
        a = ort_ops.Tile <repeats = [2, 1, 2]> (x)
        b, c = ort_ops.Split <axis = -1> (a, sizes)
        d = ort_ops.Cast <to = 6> (c)
        e = ort_ops.OneHot <depth = 5, dtype = 9> (d)
        f = ort_ops.WhereIndex (e)
        h = Transpose (f)"""
    inferred = onnx.shape_inference.infer_shapes(model_of(nodes), check_type=True, strict_mode=True)
    found = {value.name: spec_of(value.type) for value in inferred.graph.value_info}
    assert found["b"] == ((2, "n", 2), "float32")
    assert found["e"] == ((2, "n", 10, 5), "bool")
    assert (found["h"].shape[0], found["h"].dtype) == (4, "int64")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("a = ort_ops.Cast (x)", "Required attribute 'to'"),
        ("a = ort_ops.Tile <repeat = [1]> (x)", "Unrecognized attribute: repeat"),
        ("a = ort_ops.Tile <repeats = 2> (x)", "Mismatched attribute type"),
        ("a = ort_ops.WhereIndex (x, x)", "input size 2"),
        ("a, b = ort_ops.Split <axis = 1, sections = [1, 1]> (x)", "add up to 2"),
    ],
)
def test_the_checker_refuses_a_wrong_node(node, message):
    with pytest.raises((onnx.checker.ValidationError, onnx.shape_inference.InferenceError), match=message):
        onnx.checker.check_model(model_of(node), full_check=True)


@pytest.mark.parametrize(("route", "select"), [("native", "profitable"), ("native", "all"), ("extensions", "all")])
def test_rewritten_models_pass(request, route, select):
    model = ort_ops.rewrite(request.config.rootpath / "models/moe_router.onnx", route, select).model
    assert models.ours(model)
    onnx.checker.check_model(model, full_check=True)
