"""What `rewrite` and `restore` keep, and what they refuse."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.errors import InvalidInput, InvalidModel
from tests.support import models

TEXT = """g (float[batch,2] "in/x:0") => (int64[batch,4] "out/y:0", float[batch,2] z) <int64[2] r = {1, 2}> {
    ["head/tile"] t = Tile("in/x:0", r)
    ["head/cast"] "out/y:0" = Cast<to = 7>(t)
    [foreign] z = other.Cast("in/x:0")
}"""


def annotated(ir_version=6, opset=11):
    model = models.parse(TEXT, opset, ir_version, imports=', "other" : 3')
    model.producer_name, model.model_version, model.doc_string = "demo", 7, "keep me"
    model.graph.doc_string, model.graph.node[0].doc_string = "the graph", "the node"
    model.metadata_props.add(key="labels", value="cat,dog")
    model.graph.node[0].metadata_props.add(key="layer", value="3")
    return model


@pytest.mark.parametrize(("ir_version", "opset"), [(4, 9), (6, 11), (10, 21)])
def test_everything_else_is_kept(route, ir_version, opset):
    model = annotated(ir_version, opset)
    rewritten = ort_ops.rewrite(model, target=route, select="all").model

    assert model == annotated(ir_version, opset)
    assert models.ours(rewritten) == ["Tile", "Cast"]
    for field in ("ir_version", "producer_name", "model_version", "doc_string", "metadata_props"):
        assert getattr(rewritten, field) == getattr(model, field)
    for field in ("name", "doc_string", "input", "output", "initializer"):
        assert getattr(rewritten.graph, field) == getattr(model.graph, field)
    assert rewritten.opset_import[:2] == model.opset_import[:]
    by_name = {node.name: node for node in rewritten.graph.node}
    assert by_name["foreign"].SerializeToString() == model.graph.node[2].SerializeToString()
    assert by_name["head/tile"].doc_string == "the node"
    assert ("layer", "3") in [(entry.key, entry.value) for entry in by_name["head/tile"].metadata_props]
    described = {value.name for value in (*rewritten.graph.value_info, *rewritten.graph.output)}
    assert described >= {name for node in rewritten.graph.node for name in node.output}


def test_restore_gives_back_the_original(route):
    restored = ort_ops.restore(ort_ops.rewrite(annotated(), target=route, select="all").model)
    del restored.graph.value_info[:]
    assert onnx.printer.to_text(restored) == onnx.printer.to_text(annotated())
    assert restored.graph.node[0].doc_string == "the node"
    assert restored.graph.node[0].metadata_props == annotated().graph.node[0].metadata_props


def test_shapes_are_still_known_behind_our_nodes(route):
    text = "g (float[1,2] x) => (float[A,B] y) <int64[2] r = {2, 2}> { t = Tile(x, r) u = Neg(t) y = Abs(u) }"
    rewritten = ort_ops.rewrite(models.parse(text), target=route, select="all").model
    assert models.Library("cpu").session(rewritten).get_outputs()[0].shape == [2, 4]


def test_equal_bodies_are_one_function():
    text = """g (float[2] x) => (int32[2] a, int32[2] b, bool[2] c) {
        a = Cast<to = 6>(x) b = Cast<to = 6>(x) c = Cast<to = 9>(x)
    }"""
    rewritten = ort_ops.rewrite(models.parse(text), select="all").model
    a, b, c = (node.op_type for node in rewritten.graph.node)
    assert a == b != c
    assert sorted(function.name for function in rewritten.functions) == [a, c]


def test_another_process_writes_the_same_bytes_whichever_way_it_imports(tmp_path):
    source = models.DATA / "paddle2onnx" / "detect_post.op11.onnx"
    code = (
        "import sys; from ort_ops.rewrite.files import save; import ort_ops; from ort_ops.rewrite import files;"
        "ort_ops.rewrite(sys.argv[1]).save(sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", code, source, tmp_path / "out.onnx"], check=True, cwd=models.DATA.parents[1])
    assert (tmp_path / "out.onnx").read_bytes() == ort_ops.rewrite(source).model.SerializeToString()


def test_unsorted_nodes_and_sparse_initializers_are_kept():
    model = models.parse("g (float[3] x) => (int32[3] y) { y = Cast<to = 6>(t) t = Add(x, w) }")
    values = onnx.numpy_helper.from_array(np.array([5], np.float32), "w")
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.array([1])), [3])
    model.graph.sparse_initializer.append(sparse)
    rewritten = ort_ops.rewrite(model, select="all").model
    assert (models.ours(rewritten), list(rewritten.graph.sparse_initializer)) == (["Cast"], [sparse])
    assert rewritten.graph.input == model.graph.input
    assert models.Library("cpu").run(rewritten, {"x": np.ones(3, np.float32)})[0].tolist() == [1, 6, 1]


def test_the_report_lists_each_node_and_is_json():
    report = ort_ops.rewrite(annotated(), select="all").report
    assert [(each["name"], each["op_type"]) for each in json.loads(json.dumps(report.to_dict()))["taken"]] == [
        ("head/tile", "Tile"),
        ("head/cast", "Cast"),
    ]
    assert "1 Tile: select='all' takes" in str(report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "gpu"}, "'native' or 'extensions'"),
        ({"select": "some"}, "'profitable' or 'all'"),
        ({"example_inputs": {"x": np.zeros(2)}}, "no input 'x'.*in/x:0"),
    ],
)
def test_a_bad_argument_names_the_choices(arguments, message):
    with pytest.raises(InvalidInput, match=message):
        ort_ops.rewrite(annotated(), **arguments)


def test_restore_refuses_a_node_without_a_body():
    rewritten = ort_ops.rewrite(annotated(), select="all").model
    del rewritten.functions[:]
    with pytest.raises(InvalidModel, match="'head/tile' has no standard body"):
        ort_ops.restore(rewritten)


@pytest.mark.parametrize("record", ["", "{", "7", '[{"name": 3}]', '[{"outputs": [null]}]', '[{"metadata": []}]'])
def test_restore_survives_a_damaged_record_of_names(record):
    rewritten = ort_ops.rewrite(annotated(), select="all").model
    (entry,) = (entry for entry in rewritten.graph.node[0].metadata_props if entry.key == "ort_ops.origin")
    entry.value = record
    assert [node.op_type for node in ort_ops.restore(rewritten).graph.node] == ["Tile", "Cast", "Cast"]


@pytest.mark.parametrize(
    ("node", "fault"),
    [("Constant<value = 1.5>()", "attribute 'value'"), ("Shape()", "it has the wrong number of inputs")],
)
def test_an_invalid_node_that_stops_the_rewrite_is_named(node, fault):
    model = models.parse(f"g (float[2,2] x) => (float[2,2] y) {{ [odd] a = {node} b = Neg(a) y = Cast<to = 1>(b) }}")
    with pytest.raises(InvalidModel, match=f"node 'odd' is invalid: {fault}"):
        ort_ops.rewrite(model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: ort_ops.rewrite(model, example_inputs=[np.ones(2)]), "a dict of arrays"),
        (lambda model: ort_ops.rewrite(model, select=["all"]), "Use 'profitable' or 'all'"),
        (lambda model: ort_ops.InferenceSession(model, models.CPU), "providers by keyword"),
        (ort_ops.register, "takes an onnxruntime.SessionOptions"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, message):
    with pytest.raises((InvalidInput, TypeError), match=message):
        call(models.parse("g (float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString())


def test_a_size_past_int64_is_left_to_fail_at_run_time():
    text = f"g (float[4] x) => (float[] y) <int64[1] r = {{{2**62}}}> {{ t = Tile(x, r) y = Neg(t) }}"
    model = ort_ops.rewrite(models.parse(text), select="all").model
    with pytest.raises(Exception, match=r"Tile node .* too large"):
        models.Library("cpu").run(model, {"x": np.ones(4, np.float32)})


BRANCHES = """<then_branch = a () => (float[?,?] r) <float w = {3}> { e = Mul(x, w)  r = Neg(e) },
    else_branch = b () => (float[?,?] q) { q = Abs(x) }>"""


@pytest.mark.parametrize(
    "body",
    [
        f"{{ c = Constant<value = bool {{1}}>()  y = If(c) {BRANCHES} }}",
        f"""{{ y = local.F(x, flag) }} <domain: "local", opset_import: ["" : 18]>
        F (x, c) => (y) {{ t = If(c) {BRANCHES}  d = Cast<to = 11>(t)  y = Cast<to = 1>(d) }}""",
    ],
    ids=["a decided If", "an inlined function"],
)
def test_the_given_model_keeps_the_names_of_a_subgraphs_initializers(body):
    text = f"g (float[n,m] x, bool flag) => (float[?,?] y) {body}"
    model = models.parse(text, imports=', "local" : 1')
    result = ort_ops.rewrite(model)
    assert result.report.regions
    assert model == models.parse(text, imports=', "local" : 1')
    feeds = {"x": np.float32([[1, 2]]), "flag": np.array(True)}
    assert models.plain_session(result.model).run(None, feeds)[0].tolist() == [[-3, -6]]


@pytest.mark.parametrize("select", ["profitable", "all"])
def test_the_body_of_a_sequence_map_stays_standard(stock, route, select):
    model = models.parse(
        """g (float[n,m] x) => (int32[n,m] y) {
            rows = SplitToSequence(x)
            mapped = SequenceMap(rows) <body = b (float[1,m] v) => (double[1,m] r) {
                a = Abs(v)  e = Neg(a)  r = Cast<to = 11>(e)
            }>
            joined = ConcatFromSequence<axis = 0>(mapped)  twice = Add(joined, joined)  y = Cast<to = 6>(twice)
        }"""
    )
    result, feeds = ort_ops.rewrite(model, route, select), {"x": np.float32([[1, -2], [3, 4]])}
    assert "SequenceMap" in result.report.declined[0].reason
    assert stock(result.model, feeds)[0].tolist() == [[-2, -4], [-6, -8]]
    assert models.Library("cpu").run(result.model, feeds)[0].tolist() == [[-2, -4], [-6, -8]]
