"""The graph form of the extensions route: valid, portable and reversible."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import ort_ops
from ort_ops.errors import InvalidModel
from ort_ops.extensions.python_ops import register
from ort_ops.passes import extensions
from ort_ops.storage import files
from tests.support import models

MODEL = """
<ir_version: 7, opset_import: ["" : 13]>
g (float16[n] x, bool flag) => (float16[a] y, int64[1, k] z) <int64[1] twice = {2}> {
    [tile] y = Tile (x, twice)
    [choose] z = If (flag) <
        then_branch = yes () => (int64[1, k] hits) { [find] hits = NonZero (y) },
        else_branch = no () => (int64[1, k] few) { [find_few] few = NonZero (x) }>
    ["tile/pack"] "tile/input_data" = Neg (x)
}
"""


def rewritten(target):
    model = onnx.parser.parse_model(MODEL)
    model.graph.node[0].doc_string = "Doubles x."
    model.graph.node[0].metadata_props.add(key="layer", value="3")
    return ort_ops.rewrite(model, target=target, select="all").model


@pytest.mark.parametrize("library", [True, False], ids=["kernels", "bodies"])
def test_the_model_is_valid_and_runs_with_or_without_the_library(library):
    model, options = rewritten("extensions"), onnxruntime.SessionOptions()
    onnx.checker.check_model(model, full_check=True)
    if library:
        register(options, "cpu")
        del model.functions[:]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])

    y, z = session.run(None, {"x": np.float16([0, 5]), "flag": np.array(True)})

    assert (y.tolist(), z.tolist()) == ([0, 5, 0, 5], [[1, 3]])


def test_the_python_op_keeps_the_nodes_name_and_notes():
    (node,) = [node for node in rewritten("extensions").graph.node if node.domain == "ort_ops.ext"]

    assert (node.name, node.op_type, node.doc_string) == ("tile", "Tile_0", "Doubles x.")
    assert {entry.key: entry.value for entry in node.metadata_props}["layer"] == "3"


def test_both_routes_restore_to_the_same_model():
    assert ort_ops.restore(rewritten("extensions")) == ort_ops.restore(rewritten("native"))


def test_a_node_cut_from_its_feeders_is_refused():
    model = files.to_ir(rewritten("extensions"))
    model.graph.node("tile/unpack").replace_input_with(0, model.graph.inputs[0])

    with pytest.raises(InvalidModel, match="'tile/unpack' has lost"):
        extensions.to_native(model)


# The products keep the GPU busy, so a copy that does not wait for them reads what was there before.
SLOWLY = "a = MatMul({0}, p)  b = MatMul(a, p)  c = MatMul(b, p)  d = MatMul(c, p)  {1} = Add(d, p)"
LAGGING = {
    "state of a Scan": f"""two = Constant<value = float[2] {{0, 0}}>()
        y = Scan(x, two) <num_scan_inputs = 1, body = step (float[N,N] s, float e) => (float[N,N] t) {{
            u = Cast<to = 1>(s)  {SLOWLY.format("u", "t")} }}>""",
    "outer value of an If": f"""{SLOWLY.format("x", "t")}
        y = If(flag) <then_branch = yes () => (float[N,N] u) {{ u = Cast<to = 1>(t) }},
                      else_branch = no () => (float[N,N] v) {{ v = Cast<to = 1>(t) }}>""",
}


def lagging(name):
    model = models.parse(f"g (float[N,N] x, float[N,N] p, bool flag) => (float[N,N] y) {{ {LAGGING[name]} }}")
    return ort_ops.rewrite(model, target="extensions", select="all").model


@pytest.mark.parametrize("name", LAGGING)
def test_only_standard_nodes_touch_the_edge_of_a_subgraph(name):
    for graph in ir.from_proto(lagging(name)).graph.subgraphs():
        ours = [node for node in graph if node.domain]
        assert ours and not any(value.is_graph_output() for node in ours for value in node.outputs)
        assert all(value.producer() and value.graph is graph for node in ours for value in node.inputs)


def test_the_fences_outlast_the_nodes_that_the_optimiser_drops(tmp_path):
    model = models.parse("""g (float[N] x, int64 count, bool flag) => (float[N] y) {
        y = Loop(count, flag, x) <body = step (int64 i, bool go, float[N] s) => (bool again, float[N] t) {
            again = Identity(go)  a = Dropout(s)  b = Cast<to = 1>(a)  t = Identity(b) }>
    }""")
    rewritten = ort_ops.rewrite(model, target="extensions", select="all").model
    library = models.Library("cpu")
    library.options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    library.session(rewritten)

    (body,) = ir.load(tmp_path / "optimised.onnx").graph.subgraphs()
    assert {node.op_type for node in body.inputs[2].consumers()} == {"Shape", "Reshape"}
    assert body.outputs[1].producer().op_type == "Reshape"
    assert [node.input for node in models.nodes(ort_ops.restore(rewritten).graph)] == [
        node.input for node in models.nodes(model.graph)
    ]


@pytest.mark.parametrize("opset", [19, 20, 21])
def test_float8_in_a_subgraph_is_taken_only_where_it_can_be_fenced(opset):
    text = """g (float[N] x, bool flag) => (float[N] y) {
        t = Cast<to = 17>(x)
        y = If(flag) <then_branch = yes () => (float[N] u) { u = Cast<to = 1>(t) },
                      else_branch = no () => (float[N] v) { v = Neg(x) }>
    }"""
    model = models.parse(text, opset)
    rewritten = ort_ops.rewrite(model, target="extensions", select="all").model
    feeds = {"x": np.float32([1, 2.1]), "flag": np.array(True)}

    for session in (models.plain_session(rewritten), models.Library("cpu").session(rewritten)):
        models.assert_same(session.run(None, feeds), [np.float32([1, 2])])
    assert models.ours(rewritten) == ["Cast"] * (2 if opset == 21 else 1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAGGING)
def test_a_node_in_a_subgraph_waits_for_the_gpu(name):
    session, identity = models.Library("cuda").session(lagging(name)), np.eye(2048, dtype=np.float32)
    for value in range(4):
        (y,) = session.run(None, {"x": np.full_like(identity, value), "p": identity, "flag": np.array(True)})
        np.testing.assert_array_equal(y, value + identity * (2 if "Scan" in name else 1))


def test_a_float16_node_runs_where_the_cpu_provider_widens_its_output():
    model = models.parse("""g (float16[1,1,n] x) => (y) <int64[3] twice = {1,1,2}> {
        p = Softmax(x)  t = Tile(p, twice)  y = Softmax(t) }""")
    feeds, rewritten = {"x": np.float16([[[1, 2]]])}, ort_ops.rewrite(model, target="extensions", select="all").model
    (got,), (wanted,) = models.Library("cpu").run(rewritten, feeds), models.plain_session(model).run(None, feeds)
    np.testing.assert_allclose(got, wanted, rtol=2e-3, strict=True)
