"""Small models that tempt a rewrite to take a guess for a proof, with the outputs of unoptimised stock ORT."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ort_ops
from tests.support.models import Library, cases, parse, plain_session, quiet_options, run, tensor
from tests.support.releases import OLD_ORT, since

LEVELS = onnxruntime.GraphOptimizationLevel

CASES = [
    pytest.param(case, marks=[since("1.27")] * (case["name"] in ("attention_scores", "pad_crops_past_axis")))
    for case in cases("same-as-stock.jsonl")
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


def assert_right(session, case):
    if OLD_ORT and case["name"] == "reshape_allowzero_empty":
        pytest.skip("stock refuses the original")
    stock = None
    if (provider := session.get_providers()[0]) == "CUDAExecutionProvider":
        # Stock's CUDA kernels multiply in TF32, compute float16 as it is, and lack a mode of Attention.
        stock = onnxruntime.InferenceSession(serialised(case), quiet_options(), [provider], enable_fallback=False)
    for each in case["runs"]:
        feeds = {name: tensor(record) for name, record in each["inputs"].items()}
        if stock and case["name"] == "attention_scores":
            for refusing in (stock, session):
                with pytest.raises(Exception, match="output modes are supported"):
                    run(refusing, feeds)
            continue
        # A session takes the Einsum, and does not round so small a product to TF32.
        rounds = case["name"] == "einsum_ellipsis" and not isinstance(session, ort_ops.InferenceSession)
        differs = stock and (rounds or case["name"] == "float16_region_on_cpu")
        expected = run(stock, feeds) if differs else map(tensor, each["expected"])
        for got, wanted in zip(run(session, feeds), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=case["tolerance"], atol=case["tolerance"], strict=True)


def serialised(case):
    return onnx.parser.parse_model(case["model"]).SerializeToString()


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
    assert_right(ort_ops.InferenceSession(serialised(case), quiet_options(), providers), case)


@pytest.mark.parametrize("select", ["profitable", "all"])
@pytest.mark.parametrize("opset", [13, 18])
def test_a_split_that_is_fed_no_sections_gives_equal_parts(select, opset, device):
    text = "g (float[n] x, int64[k] s) => (float[?] y, float[?] z) { a = Neg(x)  y, z = Split(a, s) }"
    model, feeds = parse(text, opset), {"x": np.float32([1, 2, 3, 4]), "s": np.zeros(0, np.int64)}
    result = ort_ops.rewrite(model, select=select)
    assert result.report.taken
    for session in (plain_session(model), Library(device).session(result.model)):
        assert [part.tolist() for part in session.run(None, feeds)] == [[-1, -2], [-3, -4]]


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_an_input_that_is_declared_a_scalar_may_be_fed_any_rank(shape, device):
    model = parse(
        """g (float k, float[n] x) => (y, sizes) <int64[1] flat = {-1}> {
            a = Mul(x, k)  b = Neg(a)  h = Reshape(b, flat)  y = Hardmax(h)  sizes = Shape(b)
        }"""
    )
    result, feeds = ort_ops.rewrite(model), {"k": np.full(shape, 2, np.float32), "x": np.float32([3, 1])}
    assert result.report.regions
    # With its optimiser on, stock believes the declaration too.
    library = Library(device)
    library.options.graph_optimization_level = LEVELS.ORT_DISABLE_ALL
    for session in (plain_session(model, False), plain_session(result.model, False), library.session(result.model)):
        assert [each.tolist() for each in session.run(None, feeds)] == [[0, 1], [*shape[1:], 2]]
