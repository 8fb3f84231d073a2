"""Paddle's own results, through nodes of both routes on both devices."""

import numpy as np
import pytest

from ort_ops import ops
from tests.support import models
from tests.support.nodes import Call, feeds_of, model_of, paddle_calls

VECTORS = models.cases("paddle-vectors.jsonl")


@pytest.mark.parametrize("op", ["one_hot", "where_index", "cast", "tile", "split"])
def test_nodes_give_paddles_results(op, route, device):
    cases = [(v, call) for v in VECTORS if v["op"] == op and "expected" in v for call in paddle_calls(v)]
    calls = [call for _, call in cases]
    outputs = iter(models.Library(device).run(model_of(calls, route, with_bodies=False), feeds_of(calls)))
    for vector, call in cases:
        expected = [models.tensor(each) for each in vector["expected"]]
        try:
            models.assert_same([next(outputs) for _ in expected], expected)
        except AssertionError as error:
            error.add_note(f"In vector {vector['name']}, with {len(call.inputs)} inputs")
            raise


def test_nodes_refuse_what_paddle_does(route, device):
    library = models.Library(device)
    for call in (call for vector in VECTORS if "error" in vector for call in paddle_calls(vector)):
        with pytest.raises(Exception, match="node 'call/0': "):
            library.run(model_of([call], route, with_bodies=False), feeds_of([call]))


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
    session = models.Library(device).session(model_of([good], route))
    for _ in range(2):
        with pytest.raises(Exception, match=f"{op_type} node 'call/0': .*{cause}"):
            session.run(None, feeds_of([bad]))
        models.assert_same(session.run(None, feeds_of([good])), [np.array(each, np.float32) for each in expected])
