"""Small models that tempt a rewrite to take a guess for a proof, with the outputs of unoptimised stock ORT."""

import numpy as np
import onnx
import pytest

import ort_ops
from tests.support.models import Library, cases, plain_session, quiet_options, run, tensor

each_case = pytest.mark.parametrize("case", cases("same-as-stock.jsonl"), ids=lambda case: case["name"])


def assert_right(session, case):
    for each in case["runs"]:
        outputs = run(session, {name: tensor(record) for name, record in each["inputs"].items()})
        for got, wanted in zip(outputs, map(tensor, each["expected"]), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=case["tolerance"], atol=case["tolerance"], strict=True)


def rewritten(case, select):
    return ort_ops.rewrite(onnx.parser.parse_model(case["model"]), select=select).model


@each_case
@pytest.mark.parametrize("select", ["profitable", "all"])
def test_a_file_is_right_without_the_library_and_restored(case, select):
    model = rewritten(case, select)
    assert_right(plain_session(model), case)
    assert_right(plain_session(ort_ops.restore(model), optimise=False), case)


@each_case
@pytest.mark.parametrize("select", ["profitable", "all"])
def test_a_file_is_right_with_the_library(case, select, device):
    assert_right(Library(device).session(rewritten(case, select)), case)


@each_case
def test_a_session_is_right(case, providers):
    model = onnx.parser.parse_model(case["model"]).SerializeToString()
    assert_right(ort_ops.InferenceSession(model, quiet_options(), providers), case)
