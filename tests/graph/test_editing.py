"""The edits that stand in for onnx-ir's own leave a graph as those would."""

import onnx_ir as ir
import pytest

from ort_ops.graph import editing
from tests.support import models


def graph_of(text):
    graph = ir.from_proto(models.parse(text)).graph
    return graph, ir.convenience.create_value_mapping(graph)


@pytest.mark.parametrize("width", [2, 100])
def test_readers_and_outputs_move_to_the_new_value(width):
    graph, values = graph_of(f"g (float[1] x) => (a, y, a) {{ a = Abs(x) b = Neg(x) y = Sum(x{', a' * width}) }}")
    editing.replace_uses(values["a"], values["b"])
    editing.remove(graph[0])
    proto = ir.to_proto(graph)
    assert [value.name for value in proto.output] == ["b", "y", "b"]
    assert [list(node.input) for node in proto.node] == [["x"], ["x", *["b"] * width]]
    assert [editing.use_count(values[name]) for name in "xab"] == [2, 0, width]


def test_outputs_are_found_after_another_edit_has_moved_them():
    graph, values = graph_of("g (float[1] x) => (a, b) { a = Abs(x) b = Neg(x) c = Exp(x) d = Sin(x) }")
    editing.replace_output(values["a"], values["c"])
    graph.outputs.pop(0)
    graph.outputs.extend([values["a"], values["b"]])
    editing.replace_output(values["b"], values["d"])
    assert [value.name for value in graph.outputs] == ["d", "a", "d"]


@pytest.mark.parametrize("position", [0, 1])
def test_a_node_that_is_read_cannot_be_removed(position):
    graph, _ = graph_of("g (float[1] x) => (y) { a = Abs(x) y = Neg(a) }")
    with pytest.raises(ValueError, match="still read"):
        editing.remove(graph[position])
