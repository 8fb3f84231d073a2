"""The CPU provider is the reference where it agrees with the CUDA provider, whose kernels define the meaning."""

import numpy as np
import onnxruntime
import pytest

import ort_ops
from tests.support import models
from tests.support.attention_operators import cases
from tests.support.attention_stages import assert_close, run_staged, staged, stages_of
from tests.support.emulated import providers_of
from tests.support.fusing import random_feeds
from tests.support.releases import OLD_ORT

pytestmark = pytest.mark.skipif(OLD_ORT, reason="older releases differ in masked rows, and lack some of the operators")

SINGLES, HALVES = cases(np.float32), cases(np.float16)

STAYS = {
    "grouped: empty window": "window is empty",
    "packed: ends and starts": "more than one length",
    "multi-head: packed, bias": "have a bias",
    "grouped: bias": "more than the 10 inputs",
    "grouped: positions": "on the CPU",
    "grouped: prompt positions": "on the CPU",
    "rotary: contrib, scale": "'scale'",
}
# The CPU provider refuses these, or differs from the CUDA provider.
CUDA_ONLY = {
    "packed: mask of twos",
    "multi-head: packed",
    "multi-head: packed keys",
    "multi-head: causal, more keys",
    "rotary: outside",
    "rotary: contrib, outside",
    "rotary: contrib, offset outside",
}
# Here the CUDA provider's kernels disagree with each other, or with the CPU's. We follow the CPU.
CPU_ONLY = {
    "standard: past, fewer queries",
    "standard: past, one query",
    "standard: NaN",
    "multi-head: causal, fewer keys",
    *(name for name in SINGLES if "length 0" in name),
}


@pytest.mark.parametrize("name", sorted(SINGLES.keys() - STAYS.keys() - CUDA_ONLY))
def test_an_operator_is_written_out_and_fused(name):
    model, feeds = SINGLES[name]
    state = staged(model)

    assert len(stages_of(state)) == (not name.startswith("rotary"))
    assert not [
        node
        for node in state.model.graph
        if node.op_identifier()[:2] == (model.graph.node[0].domain, model.graph.node[0].op_type)
    ]
    # Adding -10,000 to a whole row rounds its scores.
    assert_close(run_staged(state, feeds, 2e-3), models.plain_session(model).run(None, feeds), 2e-3)


@pytest.mark.parametrize("name", STAYS)
def test_the_report_says_why_an_operator_stays(name):
    state = staged(SINGLES[name][0])

    assert [STAYS[name] in note for note in state.report.notes] == [True]
    assert len(state.model.graph) == 1


def test_half_precision_operators_that_read_the_same_keys_all_fuse():
    inputs = ", ".join(f"float16[B, 2, {length}, 16] {name}" for length, name in zip("QQKK", "qrkv", strict=True))
    outputs = "float16[B, 2, Q, 16] y, float16[B, 2, Q, 16] z"
    model = models.parse(f"g ({inputs}) => ({outputs}) {{ y = Attention(q, k, v)  z = Attention(r, k, v) }}", 23)
    state, feeds = staged(model), random_feeds(model, B=2, Q=3, K=5)

    assert len(stages_of(state)) == 2
    assert_close(run_staged(state, feeds, 1e-2), models.plain_session(model).run(None, feeds), 1e-2)


def test_a_session_zeroes_a_row_that_is_masked_but_keeps_a_nan():
    model, feeds = HALVES["standard: row of False"]
    feeds = feeds | {"x0": feeds["x0"].copy()}
    feeds["x0"][1, 0, 0] = np.nan
    with providers_of("emulator") as providers:
        (result,) = ort_ops.InferenceSession(model.SerializeToString(), providers=providers).run(None, feeds)

    assert not result[0, :, 1].any()
    assert_close([result], models.plain_session(model).run(None, feeds), 1e-2)
    assert np.isnan(result).sum() == result.shape[-1]


def on_cuda(model, feeds, kind=onnxruntime.InferenceSession):
    return kind(model.SerializeToString(), providers=["CUDAExecutionProvider"]).run(None, feeds)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", sorted(HALVES.keys() - CPU_ONLY - {"multi-head: packed, bias", "grouped: empty window"})
)
def test_what_is_written_out_is_what_stock_computes_on_cuda(name):
    model, feeds = HALVES[name]

    assert_close(run_staged(staged(model), feeds, 2e-2), on_cuda(model, feeds), 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["standard: lengths, causal", "packed: past", "grouped: padded prompt, rotary", "grouped: window, token"]
)
def test_a_session_gives_what_stock_gives_on_cuda(name):
    assert_close(on_cuda(*HALVES[name], ort_ops.InferenceSession), on_cuda(*HALVES[name]), 2e-2)
