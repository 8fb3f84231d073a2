"""Rewritten nodes keep ONNX's meaning: its own node tests, cases from public bug reports, and each refusal."""

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops import dtypes, stock_ort
from tests.support import models, onnx_cases
from tests.support.releases import since

EDGE_CASES = models.cases("onnx-edge-cases.jsonl")
FIVE = {"Cast": "Cast", "Tile": "Tile", "Split": "Split", "OneHot": "OneHot", "NonZero": "WhereIndex"}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@pytest.mark.parametrize("op_type", FIVE)
@since("1.27")
def test_onnxs_node_tests_pass(op_type, route, device):
    library = models.Library(device)
    tests = [
        test
        for test in onnx_cases.load(op_type.lower())
        if [node.op_type for node in test.model.graph.node] == [op_type]
    ]
    assert tests
    for test in tests:
        result = ort_ops.rewrite(test.model, target=route, select="all")
        ((inputs, outputs),) = [[list(map(as_array, part)) for part in data] for data in test.data_sets]
        if any(array.dtype not in dtypes.ALL for array in (*inputs, *outputs)):
            (declined,) = result.report.declined
            assert "stays with ONNX Runtime" in declined.reason
            continue
        assert models.ours(result.model) == [FIVE[op_type]], test.name
        feeds = {value.name: array for value, array in zip(test.model.graph.input, inputs, strict=True)}
        models.assert_same(library.run(result.model, feeds), outputs)


def edge_case(case):
    feeds = {name: models.tensor(record) for name, record in case["inputs"].items()}
    expected = None if "error" in case["expected"] else [models.tensor(each) for each in case["expected"].values()]
    model = onnx.parser.parse_model(case["model"])
    if model.ir_version > (onnx.IR_VERSION if stock_ort.is_at_least("1.27") else 10):
        pytest.skip("the model is newer than the installed onnx or ONNX Runtime")
    return model, feeds, expected


@pytest.mark.parametrize("case", EDGE_CASES, ids=lambda case: case["name"])
def test_edge_cases(case, route, device):
    model, feeds, expected = edge_case(case)
    rewritten = ort_ops.rewrite(model, target=route, select="all").model
    if expected is None:
        with pytest.raises(Exception, match=r"Split|Tile"):
            models.Library(device).run(rewritten, feeds)
        return
    assert not [node for node in models.nodes(rewritten.graph) if node.domain == "" and node.op_type in FIVE]
    onnx.checker.check_model(rewritten, full_check=True)
    models.assert_same(models.Library(device).run(rewritten, feeds), expected)


@pytest.mark.parametrize("case", [c for c in EDGE_CASES if "error" not in c["expected"]], ids=lambda c: c["name"])
def test_edge_cases_run_without_the_library_as_the_original_does(case, route):
    model, feeds, _ = edge_case(case)
    rewritten = ort_ops.rewrite(model, target=route, select="all").model
    restored = ort_ops.restore(rewritten)
    onnx.checker.check_model(restored, full_check=True)
    if not model.functions:
        assert [node.op_type for node in models.nodes(restored.graph)] == [n.op_type for n in models.nodes(model.graph)]
    try:
        stock = models.run(models.plain_session(model), feeds)
    except Exception as error:
        assert "NOT_IMPLEMENTED" in str(error)
        return
    for version in (rewritten, restored):
        models.assert_same(models.run(models.plain_session(version), feeds), stock)


@pytest.mark.parametrize("case", [c for c in EDGE_CASES if "error" not in c["expected"]], ids=lambda c: c["name"])
@since("1.27")  # An older optimiser merges the chains of Casts that a CPU session leaves to it.
def test_edge_cases_are_right_in_our_session(case, providers):
    model, feeds, expected = edge_case(case)
    session = ort_ops.InferenceSession(model.SerializeToString(), models.quiet_options(), providers)
    models.assert_same(models.run(session, feeds), expected)


def test_one_hot_wraps_before_opset_11_too(route, device):
    text = "g (int64[2] x) => (float[2,2] y) <int64 d = {2}, float[2] v = {0, 1}> { y = OneHot(x, d, v) }"
    rewritten = ort_ops.rewrite(models.parse(text, opset=9), target=route, select="all").model
    (y,) = models.Library(device).run(rewritten, {"x": np.array([-1, 1])})
    assert y.tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("opset", "text", "reason"),
    [
        (18, "g (float[2] x) => (string[2] y) { y = Cast<to = 8>(x) }", "type string stays"),
        (21, "g (int4[2] x) => (float[2] y) { y = Cast<to = 1>(x) }", "type int4 stays"),
        (11, "g (float[2] x) => (bfloat16[2] y) { y = Cast<to = 16>(x) }", "opset 11 does not allow bfloat16"),
        (18, "g (float[2] x) => (float[2] y) { y = Cast<to = 999>(x) }", "type 999 is not supported"),
        (18, "g (float[2] x) => (float[2] y) { y = Cast<to = 1.0>(x) }", "attribute 'to'"),
        (18, "g (float[2] x) => (float[2] y) { y = Tile(x) }", "wrong number of inputs"),
        (18, "g (float[2] x, int32[1] r) => (float[N] y) { y = Tile(x, r) }", "does not allow int32"),
        (18, "g (float[2] x) => (float[1] a, float[1] b) { a, b = Split(x) }", "either `split` or `num_outputs`"),
        (18, "g (float[2] x) => (float[2] a) { a = Split<num_outputs = 2>(x) }", "number of its outputs"),
        (18, "g (float[2] x) => (float[2] y) { t = other.Op(x) y = Cast<to = 1>(t) }", "not known"),
        (8, "g (float[2] x) => (float[2] y) { y = Cast<to = 1>(x) }", "opset 8"),
    ],
)
def test_a_node_that_we_cannot_express_is_declined_with_its_reason(opset, text, reason):
    model = models.parse(text, opset, imports=', "other" : 1')
    result = ort_ops.rewrite(model, select="all")
    assert result.model == model
    (declined,) = result.report.declined
    assert reason in declined.reason


@pytest.mark.parametrize(
    ("outputs", "transpose", "expected"),
    [
        ("int64[N,2] y", "Transpose", ["WhereIndex"]),
        ("int64[N,2] y", "Transpose<perm = [1, 0]>", ["WhereIndex"]),
        ("int64[2,N] y", "Transpose<perm = [0, 1]>", ["WhereIndex", "Transpose"]),
        ("int64[N,2] y, int64[2,N] t", "Transpose", ["WhereIndex", "Transpose"]),
    ],
)
def test_non_zero_takes_its_transpose_if_nothing_else_needs_it(outputs, transpose, expected):
    model = models.parse(f"g (float[2,3] x) => ({outputs}) {{ [find] t = NonZero(x) [turn] y = {transpose}(t) }}")
    feeds = {"x": np.array([[0, 2, 0], [1, 0, 3]], np.float32)}
    rewritten = ort_ops.rewrite(model, select="all").model
    assert [node.op_type for node in rewritten.graph.node] == expected
    models.assert_same(models.Library("cpu").run(rewritten, feeds), models.run(models.plain_session(model), feeds))
    restored = ort_ops.restore(rewritten).graph.node
    assert list(map(onnx.helper.printable_node, restored)) == list(map(onnx.helper.printable_node, model.graph.node))
