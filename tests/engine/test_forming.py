"""Which nodes become one engine, and what it computes of their sizes."""

import json

import numpy as np
import pytest

from ort_ops import stock_ort
from tests.support import emulated, engines, models
from tests.support.engines import CHAIN, assert_like_stock, model_of, noise, session_of


def stock_types(session):
    return sorted(op_type for _, op_type in session.report.stock_nodes)


def test_the_report_lists_the_stock_nodes_of_a_model_without_engines(providers):
    session = session_of(model_of("g (double[n, n] x) => (y) { y = MatMul(x, x) }"), providers)
    assert (session.report.engines, stock_types(session)) == ([], ["MatMul"])


def test_a_model_that_we_cover_is_one_node_at_any_size(providers):
    session = session_of(model := model_of(CHAIN), providers)
    assert len(session.report.engines) == 1 and not session.report.stock_nodes
    for shape in [(5, 8), (1, 1), (33, 7), (5, 8), (5, 8), (5, 8), (0, 3)]:
        assert_like_stock(session, model, x=noise(*shape))
    assert "Engines: 1" in str(session.report)


def test_a_stock_node_cuts_only_what_depends_on_it(providers):
    model = model_of("""g (float[n, m] x) => (float[n, m] y, float[n, m] w) {
      a = Softmax<axis = 0>(x)
      b = Softmax<axis = 1>(a)
      w = Atan(a)
      early = Sinh(x)
      c = Softmax<axis = 0>(early)
      d = Add(b, c)
      e = Asinh(d)
      f = Softmax<axis = 0>(e)
      g = Softmax<axis = 1>(f)
      y = Add(g, b)
    }""")
    session = session_of(model, providers)
    assert len(session.report.engines) == 2 and stock_types(session) == ["Asinh", "Atan", "Sinh"]
    for _ in range(3):
        assert_like_stock(session, model, x=noise(5, 8))


def test_a_node_that_waits_for_the_gpu_stays_between_engines(providers):
    model = model_of("""g (float[n, m] x) => (float[2, k] y) {
      a = Softmax<axis = 0>(x)
      b = Softmax<axis = 1>(a)
      c = Softmax<axis = 0>(b)
      above = Greater(c, x)
      places = NonZero(above)
      d = Cast<to = 1>(places)
      e = Softmax<axis = 0>(d)
      y = Softmax<axis = 1>(e)
    }""")
    session = session_of(model, providers)
    assert len(session.report.engines) == 2
    for seed in range(3):
        assert_like_stock(session, model, x=noise(5, 8, seed=seed))


@pytest.mark.parametrize(
    "arithmetic",
    [
        "less = Sub(rows, seven)  part = Div(less, two)  count = Abs(part)",
        "less = Sub(rows, seven)  count = Mod(less, seven)",
        "less = Sub(rows, seven)  part = Mod<fmod = 1>(less, two)  count = Add(part, two)",
        "few = Less(rows, seven)  same = Equal(rows, two)  either = Xor(few, same)  count = Where(either, two, rows)",
        "few = LessOrEqual(rows, seven)  other = Not(few)  flag = Cast<to = 7>(other)  count = Add(flag, two)",
        "big = Mul(rows, large)  narrow = Cast<to = 6>(big)  wide = Cast<to = 7>(narrow)  count = Mod(wide, seven)",
        "sizes = Shape(a)  all = ReduceProd(sizes)  count = Min(all, seven, large)",
        "real = Cast<to = 1>(rows)  root = Sqrt(real)  count = Cast<to = 7>(root)",
    ],
)
def test_sizes_are_computed_as_stock_computes_them(providers, arithmetic):
    model = model_of(f"""g (float[n, m] x) => (float[k, m] y)
      <int64[1] zero = {{0}}, int64[1] two = {{2}}, int64[1] seven = {{7}}, int64[1] large = {{1000000007}}> {{
      a = Softmax<axis = 0>(x)
      rows = Shape<start = 0, end = 1>(a)
      {arithmetic}
      b = Softmax<axis = 1>(a)
      c = Slice(b, zero, count)
      y = Softmax<axis = 0>(c)
    }}""")
    session = session_of(model, providers)
    assert bool(session.report.stock_nodes) == ("Sqrt" in arithmetic)
    for rows in (2, 3, 4, 7, 12, 30):
        assert_like_stock(session, model, x=noise(rows, 8))


def test_a_chosen_limit_of_int64_is_no_overflow(providers):
    model = model_of(f"""g (float[n, m] x) => (float[k, m] y)
      <int64[1] zero = {{0}}, int64[1] four = {{4}}, int64[1] less = {{-2}}, int64[1] most = {{{2**63 - 1}}}> {{
      a = Softmax<axis = 0>(x)
      rows = Shape<start = 0, end = 1>(a)
      few = Less(rows, four)  end = Where(few, most, rows)  same = Equal(end, less)  count = Where(same, four, end)
      b = Softmax<axis = 1>(a)
      c = Slice(b, zero, count)
      y = Softmax<axis = 0>(c)
    }}""")
    session = session_of(model, providers)
    for rows in (3, 7):
        assert_like_stock(session, model, x=noise(rows, 8))


@pytest.mark.parametrize("declared", ["y", "float[p, q] y", "float[?, ?] y"])
def test_the_outputs_have_the_sizes_that_stock_infers(providers, declared):
    model = model_of(f"""g (float[n, 8] x) => ({declared}) {{
      a = Softmax<axis = 0>(x)  b = Softmax<axis = 1>(a)  y = Softmax<axis = 0>(b)
    }}""")
    session = session_of(model, providers)
    assert session.report.engines
    assert str(session.get_outputs()[0]) == str(models.plain_session(model).get_outputs()[0])


def test_a_fed_size_is_read_anew_in_each_run(providers):
    model = model_of("""g (float[n, m] x, int64[1] count) => (float[k, m] y) <int64[1] zero = {0}> {
      a = Softmax<axis = 0>(x)
      b = Softmax<axis = 1>(a)
      c = Slice(b, zero, count)
      y = Softmax<axis = 0>(c)
    }""")
    session, x, count = session_of(model, providers), noise(9, 8), np.zeros(1, np.int64)
    assert len(session.report.engines) == 1
    for count[0] in (3, 3, 3, 3, 5, 3):
        assert_like_stock(session, model, x=x, count=count)


def test_branches_have_engines_of_their_own(providers):
    model = model_of("""g (float[n, m] x, bool flag) => (float[p, q] y) {
      a = Softmax<axis = 0>(x)
      b = Softmax<axis = 1>(a)
      rows = Shape<start = 0, end = 1>(a)
      columns = Shape<start = 1, end = 2>(a)
      turned = Concat<axis = 0>(columns, rows)
      y = If(flag) <
        then_branch = t () => (float[p, q] e) {
          c = Reshape(b, turned)  d = Softmax<axis = 0>(c)  e = Softmax<axis = 1>(d)
        },
        else_branch = f () => (float[p, q] g) { g = Atan(b) }>
    }""")
    session = session_of(model, providers)
    assert len(session.report.engines) == 2
    for flag in (True, False, True, True):
        assert_like_stock(session, model, x=noise(5, 8), flag=np.array(flag))


def test_an_error_names_the_node_and_the_session_runs_on(providers):
    model = model_of("""g (float[n, m] x, float[k] z) => (float[n, m] y) {
      a = Softmax<axis = 0>(x)
      b = Softmax<axis = 1>(a)
      c = Softmax<axis = 0>(b)
      y = Add(c, z)
    }""")
    model.graph.node[-1].name = "the_sum"
    session = session_of(model, providers)
    assert len(session.report.engines) == 1
    for _ in range(3):
        assert_like_stock(session, model, x=noise(5, 8), z=noise(8))
        with pytest.raises(stock_ort.ERRORS, match=r"INVALID_ARGUMENT.*Fused node 'the_sum.*Add.*do not broadcast"):
            session.run(None, {"x": noise(5, 8), "z": noise(7)})


def test_a_profile_shows_each_stage(providers, tmp_path):
    stages = session_of(model := model_of(CHAIN), providers).report.engines[0].stages
    options = models.quiet_options()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = session_of(model, providers, options)
    assert_like_stock(session, model, x=noise(5, 8))
    with open(session.end_profiling()) as file:
        shown = {event["name"].removesuffix("_kernel_time") for event in json.load(file)}
    assert shown >= {name for name, kind in stages if kind != "View"}


def test_the_cpu_provider_runs_an_engine_on_the_twins(monkeypatch):
    with emulated.providers_of("emulator") as providers, monkeypatch.context() as patches:
        patches.setattr("ort_ops.runtime.nodes.gpu_for", lambda node: None)
        session, before = session_of(model := model_of(CHAIN), providers), engines.counts()
        assert_like_stock(session, model, x=noise(5, 8))
    assert session.report.engines and not engines.counts(before).direct
