"""The graph form of the extensions route: valid, portable and reversible."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import ort_ops
from ort_ops.errors import InvalidModel
from ort_ops.rewrite import extensions
from ort_ops.runtime.extensions import register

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

    assert (node.name, node.op_type, node.doc_string) == ("tile", "Tile", "Doubles x.")
    assert {entry.key: entry.value for entry in node.metadata_props}["layer"] == "3"


def test_both_routes_restore_to_the_same_model():
    assert ort_ops.restore(rewritten("extensions")) == ort_ops.restore(rewritten("native"))


def test_a_node_cut_from_its_feeders_is_refused():
    model = ir.from_proto(rewritten("extensions"))
    model.graph.node("tile/unpack").replace_input_with(0, model.graph.inputs[0])

    with pytest.raises(InvalidModel, match="'tile/unpack' has lost"):
        extensions.to_native(model)
