"""Paddle's own results, through nodes of both routes on both devices."""

import numpy as np
import pytest

from ort_ops import ops
from tests.support import models
from tests.support.nodes import Call, model_of, paddle_calls

VECTORS = models.cases("paddle-vectors.jsonl")


@pytest.mark.parametrize("op", ["one_hot", "where_index", "cast", "tile", "split"])
def test_nodes_give_paddles_results_and_refusals(op, route, device):
    library = models.Library(device)
    for vector in (vector for vector in VECTORS if vector["op"] == op):
        for call in paddle_calls(vector):
            try:
                if "error" in vector:
                    with pytest.raises(Exception, match="node 'the/node': "):
                        library.run(model_of(call, route), call.feeds)
                else:
                    expected = [models.tensor(each) for each in vector["expected"]]
                    models.assert_same(library.run(model_of(call, route), call.feeds), expected)
            except BaseException as error:
                error.add_note(f"In vector {vector['name']}, with {len(call.inputs)} inputs")
                raise


X = np.arange(6, dtype=np.float32)


@pytest.mark.parametrize(
    ("op_type", "good", "expected", "bad", "cause"),
    [
        ("OneHot", [[1, 0], 2], [[[0, 1], [1, 0]]], [[1, 7], 2], "7"),
        ("OneHot", [[1, 0], 2], [[[0, 1], [1, 0]]], [[1, 0], -2], "-2"),
        ("Split", [X, [2, 4]], [[0, 1], [2, 3, 4, 5]], [X, [2, 5]], "add up to 7"),
        ("Tile", [X[:2], [2]], [[0, 1, 0, 1]], [X[:2], [-3]], "negative"),
        ("Tile", [X[:2], [2]], [[0, 1, 0, 1]], [X[:2], [2**62]], ""),
        ("Tile", [X[:2], [2]], [[0, 1, 0, 1]], [X[:2], [2**42]], ""),
    ],
    ids=["index", "depth", "sections", "negative repeat", "overflowing repeat", "enormous repeat"],
)
def test_a_bad_value_names_its_node_and_the_session_runs_on(op_type, good, expected, bad, cause, route, device):
    op = ops.build(op_type, {}, len(expected))
    good, bad = (Call(op, list(map(np.asarray, inputs)), [np.float32] * len(expected)) for inputs in (good, bad))
    session = models.Library(device).session(model_of(good, route, name="head/node"))
    for _ in range(2):
        with pytest.raises(Exception, match=f"{op_type} node 'head/node': .*{cause}"):
            session.run(None, bad.feeds)
        models.assert_same(session.run(None, good.feeds), [np.array(each, np.float32) for each in expected])
