"""Engines in the bodies of Loop and Scan, behind weights that a feed replaces, and at sizes that no memory holds."""

import numpy as np
import pytest

from ort_ops import stock_ort
from tests.support.engines import assert_like_stock, model_of, noise, session_of

CUDA = ["CUDAExecutionProvider"]
SOFTMAXES = "a = Softmax<axis = 0>({})  b = Softmax<axis = 1>(a)  c = Softmax<axis = 0>(b)"


@pytest.mark.gpu
def test_a_loop_whose_state_grows_ends_when_its_engine_says_so():
    model = model_of(f"""g (float[n, m] x) => (float[k, m] y)
      <int64 most = {{30}}, bool go = {{1}}, float low = {{0.03}}> {{
      y = Loop(most, go, x) <body = turn (int64 i, bool given, float[j, m] state) => (bool more, float[l, m] c) {{
        longer = Concat<axis = 0>(state, x)
        {SOFTMAXES.format("longer")}
        peak = ReduceMax<keepdims = 0>(c)
        more = Greater(peak, low)
      }}>
    }}""")
    session = session_of(model, CUDA)
    assert session.report.engines
    for rows in (3, 3, 5):
        assert_like_stock(session, model, x=noise(rows, 8))


@pytest.mark.gpu
def test_a_scan_gives_its_engine_slices_at_any_alignment():
    model = model_of(f"""g (float[n, m] first, float[t, n, m] x) => (float[n, m] last, float[t, n, m] y) {{
      last, y = Scan(first, x) <num_scan_inputs = 1,
        body = turn (float[n, m] state, float[n, m] slice) => (float[n, m] c, float[n, m] b) {{
          both = Add(state, slice)
          {SOFTMAXES.format("both")}
        }}>
    }}""")
    session = session_of(model, CUDA)
    assert session.report.engines
    for turns in (12, 12, 2):
        assert_like_stock(session, model, first=noise(3, 3), x=noise(turns, 3, 3))


def test_a_feed_replaces_a_weight_for_its_own_run_only(providers):
    text = f"g (float[n, m] x, float[5, 8] w) => (float[n, m] y) {{ {SOFTMAXES.format('x')}  y = Add(c, w) }}"
    session = session_of(model := model_of(text, w=noise(5, 8, seed=1)), providers)
    assert session.report.engines
    for seed in range(8):
        assert_like_stock(session, model, x=noise(5, 8), **({"w": noise(5, 8, seed=seed)} if seed % 4 == 3 else {}))


def test_a_tensor_between_stages_may_be_too_large(providers):
    model = model_of(f"""g (float[1, m] x, int64[2] sizes) => (float[1, m] y) <int64[1] zero = {{0}}> {{
      spread = Expand(x, sizes)
      {SOFTMAXES.format("spread")}
      y = ReduceSum(c, zero)
    }}""")
    session = session_of(model, providers)
    assert session.report.engines
    for rows in (2**62, 2**50, 2**42):
        with pytest.raises(stock_ort.ERRORS, match="too large to allocate"):
            session.run(None, {"x": noise(1, 8), "sizes": np.array([rows, 8])})
        assert_like_stock(session, model, x=noise(1, 8), sizes=np.array([5, 8]))
