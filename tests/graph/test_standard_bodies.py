"""The standard-ONNX bodies give Paddle's results in plain ONNX Runtime, at every form of opset."""

import dataclasses

import numpy as np
import onnx
import pytest

from ort_ops import dtypes, ops
from ort_ops.errors import InvalidInput
from ort_ops.runtime.execute import run_numpy
from tests.support import models
from tests.support.nodes import Call, feeds_of, model_of, paddle_calls

VECTORS = models.cases("paddle-vectors.jsonl")
OPSETS = (9, 10, 11, 13, 18, 21, 25)


def fits(call, opset):
    used = {*(x.dtype for x in call.inputs if x is not None), *map(np.dtype, call.output_dtypes)}
    needed = 19 if used & dtypes.FLOAT8S else 13 if dtypes.BFLOAT16 in used else 10 if len(call.inputs) == 3 else 9
    return opset >= needed


def run_body(call, opset):
    return models.run(models.plain_session(model_of([call], opset=opset)), feeds_of([call]))


@pytest.mark.parametrize("op", ["one_hot", "where_index", "tile", "split"])
def test_bodies_give_paddles_results_and_refusals(op):
    vectors = [vector for vector in VECTORS if vector["op"] == op]
    for position, vector in enumerate(vectors):
        for call in paddle_calls(vector):
            opsets = [opset for opset in OPSETS if fits(call, opset)]
            opset = opsets[position % len(opsets)]
            if "error" in vector:
                with pytest.raises(Exception, match=r"Gather|Range|Slice|Split|ConstantOfShape"):
                    run_body(call, opset)
            else:
                models.assert_same(run_body(call, opset), [models.tensor(each) for each in vector["expected"]])


INDICES = np.array([[0, -1, 5], [2, -7, 1]])
GRID = np.array([[0, 2, 0], [1, 0, 3]], np.float32)
ONNX_ONE_HOT = {"allow_out_of_range": 1, "wrap_negative": 1, "cast_indices": 1, "dtype": 6}
VALUES = np.array([-3, 9], np.int32)


@pytest.mark.parametrize("opset", [9, 11, 13, 25])
@pytest.mark.parametrize(
    ("op_type", "attributes", "count", "inputs"),
    [
        ("OneHot", {**ONNX_ONE_HOT, "axis": 0}, 1, [INDICES, np.array(3), VALUES]),
        ("OneHot", {**ONNX_ONE_HOT, "axis": -2}, 1, [INDICES + 0.5, np.array([3.0]), VALUES]),
        ("WhereIndex", {"transposed": 1}, 1, [GRID]),
        ("WhereIndex", {"size": 2}, 2, [GRID]),
        ("WhereIndex", {"size": 5, "fill": 7, "transposed": 1}, 2, [GRID]),
        ("Split", {"uneven": 1, "axis": -1}, 3, [np.arange(7.0)]),
        ("Tile", {"exact_rank": 1, "allow_zero": 1}, 1, [GRID, np.array([0, 2], np.int32)]),
        ("Cast", {"to": 3}, 1, [np.array([130, -129])]),
    ],
)
def test_bodies_follow_every_attribute(op_type, attributes, count, inputs, opset):
    op = ops.build(op_type, attributes, count)
    expected = run_numpy(op, inputs)
    call = Call(op, inputs, [each.dtype for each in expected])
    models.assert_same(run_body(call, opset), expected)


def test_a_body_passes_the_checker():
    model = model_of([Call(ops.build("Tile", {"repeats": (2, 1, 3)}, 1), [GRID], [np.float32])], opset=9)
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("out0_0", onnx.TensorProto.FLOAT, [2, None, None])
    )
    onnx.checker.check_model(model, full_check=True)
    assert [function.name for function in model.functions] == ["Tile_0"]


def test_an_opset_that_is_too_old_is_named():
    call = Call(ops.build("Cast", {"to": 17}, 1), [GRID], [dtypes.from_onnx(17)])
    with pytest.raises(InvalidInput, match="opset 19 or later"):
        model_of([call], opset=13)
    call = dataclasses.replace(call, op=ops.build("Split", {}, 1), inputs=[GRID, None, np.array(0)])
    with pytest.raises(InvalidInput, match="opset 10 or later"):
        model_of([call], opset=9)
