import numpy as np
import pytest

from ort_ops.shapes import inference
from tests.support.facts import assert_facts_hold, inferred
from tests.support.fusing import random_feeds
from tests.support.models import parse
from tests.support.random_regions import random_region, run_stock


@pytest.mark.parametrize("seed", range(60))
def test_facts_hold_in_random_models(seed):
    facts, values = assert_facts_hold(*random_region(seed))
    assert all(map(facts.dtype, values.values()))


@pytest.mark.parametrize(
    "body",
    [
        "s = Constant<value_floats=[1.0,1.0,2.0,1.5]>() y = Resize(x, , s)",
        "s = Constant<value_floats=[3.0,0.7]>() y = Resize<axes=[-1,1]>(x, , s)",
        "s = Shape(w) y = Resize(x, , , s)",
        "s = Shape<start=2>(w) y = Resize<axes=[3,2]>(x, , , s)",
        "y = DepthToSpace<blocksize=2>(x)",
        "y = SpaceToDepth<blocksize=3>(x)",
        "y = GlobalMaxPool(x)",
        'y = Einsum<equation="nchw, ncij -> nwj">(x, w)',
    ],
)
def test_guesses_are_right_at_the_sizes_of_the_examples(body):
    model = parse(f"g (float[a,8,b,c] x, float[a,8,d,e] w) => (y) {{ {body} }}")
    feeds = random_feeds(model, a=2, b=6, c=9, d=5, e=11)
    assert_facts_hold(model, feeds)
    facts, values = inferred(model, feeds)
    assert facts.guess(values["y"]) == run_stock(model, feeds)[0].shape


@pytest.mark.parametrize(
    "body",
    [
        "size = Mod(n, five)",
        "f = Cast<to=1>(n)  root = Sqrt(f)  size = Cast<to=7>(root)",
        "same = Equal(n, five)  size = Where(same, five, n)",
    ],
)
def test_guesses_follow_arithmetic_that_proves_nothing(body):
    model = parse(f"g (float[n] x) => (y) <int64[1] five = {{5}}> {{ n = Shape(x) {body} y = ConstantOfShape(size) }}")
    feeds = random_feeds(model, n=13)
    facts, values = inferred(model, feeds)
    assert facts.guess(values["y"]) == run_stock(model, feeds)[0].shape
    assert facts.constant(values["size"]) is None
    assert not facts.shape(values["y"]).is_static()


@pytest.mark.parametrize("split", ["(x)", "(x, one)", "(x, lengths)", "<keepdims=0>(x)"])
def test_a_part_of_a_split_sequence_has_a_type_and_a_rank(split):
    model = parse(f"""g (float[n,4] x) => (y) <int64 one = {{1}}, int64[2] lengths = {{2,3}}> {{
        parts = SplitToSequence{split}  y = SequenceAt(parts, one)
    }}""")
    feeds = random_feeds(model, n=5)
    facts, values = inferred(model, feeds)
    (wanted,) = run_stock(model, feeds)
    assert (facts.dtype(values["y"]).numpy(), facts.guess(values["y"])) == (wanted.dtype, wanted.shape)


def test_equal_axis_names_are_not_trusted():
    facts, values = inferred(parse("g (float[n,4] x, float[n,4] w) => (y) { y = Add(x, w) }"))
    assert len({facts.shape(values[name])[0] for name in "xwy"}) == 3


def test_a_declared_shape_inside_the_graph_is_only_a_guess():
    model = parse("g (float[n] x) => (y) <float[5] t> { t = my.Op(x) y = Shape(t) }", imports=', "my" : 1')
    facts, values = inferred(model)
    assert (facts.guess(values["t"]), facts.rank(values["t"])) == ((5,), None)
    assert facts.constant(values["y"]) is None


def test_examples_set_the_guesses_of_axes_that_share_their_name():
    model = parse("g (float[n,m] x, float[n,k] w) => (y) { y = Concat<axis=1>(x, w) }")
    facts, values = inferred(model, {"x": np.zeros((3, 5))})
    assert facts.guess(values["w"]) == (3, 512)
    assert facts.guess(values["y"]) == (3, 517)


@pytest.mark.parametrize(("stride", "example", "samples"), [(2, None, 512), (320, None, 80_000), (320, 700, 700)])
def test_a_signal_is_guessed_long_enough_for_its_convolutions(stride, example, samples):
    model = parse(f"g (float[b,1,n] x, float[4,1,9] w) => (y) {{ y = Conv<strides=[{stride}]>(x, w) }}")
    facts, values = inferred(model, example and {"x": np.zeros((8, 1, example))})
    assert facts.guess(values["x"]) == (8, 1, samples)


def test_symbol_names_avoid_those_of_the_model():
    facts, values = inferred(parse("g (float[size_2,size_2,own] x) => (y) { y = Neg(x) }"))
    first, second, third = map(str, facts.shape(values["y"]))
    assert len({first, second, "size_2"}) == 3
    assert third == "own"


def test_a_head_size_folds_through_floats():
    model = parse("""g (float[b,s,768] x) => (y) <int64[4] heads = {0,0,12,-1}, int64 last = {-1}, float half = {0.3}> {
        r = Reshape(x, heads)  shape = Shape(r)  size = Gather(shape, last)  f = Cast<to=1>(size)  y = Pow(f, half)
    }""")
    facts, values = assert_facts_hold(model, random_feeds(model, b=2, s=3))
    assert facts.constant(values["y"]) == pytest.approx(64**0.3)
    assert facts.on_host(values["y"])
    assert not facts.on_host(values["r"])


def test_an_initializer_that_a_feed_can_replace_is_no_constant():
    facts, values = inferred(parse("g (float[6] x, int64[2] t = {2,3}) => (y) { y = Reshape(x, t) }"))
    assert facts.constant(values["t"]) is None
    assert not facts.shape(values["y"]).is_static()


def test_a_count_of_zero_in_a_reshape_target_copies_the_input_size():
    model = parse("""g (float[n] mask, float[3,4] x) => (y) <int64[1] rest = {-1}> {
        found = NonZero(mask)  count = Shape<start=1>(found)  target = Concat<axis=0>(count, rest)
        y = Reshape(x, target)
    }""")
    assert_facts_hold(model, {"mask": np.zeros(5, np.float32), "x": np.zeros((3, 4), np.float32)})


@pytest.mark.parametrize("rows", [0, 2])
def test_an_empty_input_axis_in_a_reshape_target_copies_the_input_size(rows):
    model = parse("""g (float[n] other, float[3,4] x) => (y) <int64[1] rest = {-1}> {
        size = Shape(other)  target = Concat<axis=0>(size, rest)  r = Reshape(x, target)  y = Shape(r)
    }""")
    assert_facts_hold(model, random_feeds(model, n=rows))


def test_branches_agree_on_the_sizes_that_they_share():
    model = parse("""g (bool c, float[n,4] x) => (y) {
        y = If(c) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Concat<axis=1>(x, x) }>
    }""")
    facts, values = inferred(model)
    assert facts.shape(values["y"])[0] == facts.shape(values["x"])[0]
    assert facts.shape(values["y"])[1] not in (4, 8)


@pytest.mark.parametrize("body", ["y = Transpose<perm=[0,5]>(x)", "y = Reshape(x, t)", "y = Gather<axis=9>(x, t)"])
def test_an_invalid_node_gets_no_shape(body):
    facts, values = inferred(parse(f"g (float[2,3] x) => (y) <int64[3] t = {{-1,-1,2}}> {{ {body} }}"))
    assert facts.rank(values["y"]) is None


def test_a_rank_that_keeps_doubling_is_given_up():
    chain = " ".join(f"v{n + 1} = Gather(v{n}, v{n})" for n in range(20))
    facts, values = inferred(parse(f"g (int64[2,2] v0) => (v20) {{ {chain} }}"))
    assert [facts.rank(values[f"v{n}"]) for n in (1, 5, 6, 20)] == [3, 33, None, None]


def test_a_guess_follows_the_rules_until_a_node_proves_the_rank_again():
    model = parse(
        """g (float[n] x) => (y) <float[5,6] t, int64[1] first = {0}> {
            t = my.Op(x)  u = Unsqueeze(t, first)  y = Transpose<perm=[2,1,0]>(u)
        }""",
        imports=', "my" : 1',
    )
    facts, values = inferred(model)
    assert [(facts.rank(values[name]), facts.guess(values[name])) for name in "uy"] == [
        (None, (1, 5, 6)),
        (3, (6, 5, 1)),
    ]
    assert not any(isinstance(dim, int) for dim in facts.shape(values["y"]))


@pytest.mark.parametrize("trips", [0, 1, 3])
@pytest.mark.parametrize(
    ("step", "rank", "keeps_shape"),
    [("Neg(s)", 2, True), ("Concat<axis=0>(s, s)", 2, False), ("Unsqueeze(s, first)", None, False)],
)
def test_a_loop_state_keeps_only_what_its_body_keeps(step, rank, keeps_shape, trips):
    model = parse(f"""g (float[n,4] x, int64 trips) => (y) <int64[1] first = {{0}}> {{
        y, follower, stacked = Loop(trips, , x, x) <body = b (int64 i, bool go, float[] s, float[] f) =>
            (bool more, float[] next, float[] after, int64 seen) {{
            more = Identity(go)  next = {step}  after = Identity(s)  seen = Identity(i)
        }}>
    }}""")
    feeds = {"x": np.zeros((2, 4), "f"), "trips": np.array(trips)}
    facts, values = assert_facts_hold(model, feeds)
    assert [facts.rank(values[name]) for name in ("y", "follower", "next", "seen")] == [rank, rank, rank, 0]
    assert (facts.shape(values["y"]) == facts.shape(values["x"])) == keeps_shape


def test_a_scan_body_gets_slices_of_its_inputs():
    model = parse("""g (float[4] start, float[4,n] x) => (y) {
        y, stacked = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[-1], body = b (float[] s, float[] row) =>
            (float[] next, float[] seen) { next = Add(s, row)  seen = Neg(row) }>
    }""")
    facts, values = assert_facts_hold(model, random_feeds(model, n=3))
    assert facts.shape(values["y"]) == facts.shape(values["seen"]) == (4,)


def test_nested_loops_are_not_inferred_exponentially_often(monkeypatch):
    text = "s0 = Concat<axis=0>(in0, in0)"
    for n in range(1, 13):
        text = f"""s{n} = Loop(trips, , in{n}) <body = b{n} (int64 i{n}, bool go{n}, float[] in{n - 1}) =>
            (bool more{n}, float[] s{n - 1}) {{ more{n} = Identity(go{n})  {text} }}>"""
    visits, table_facts = [], inference.table_facts
    monkeypatch.setattr(
        inference, "table_facts", lambda site, *rest: visits.append(site.op) or table_facts(site, *rest)
    )
    facts, values = inferred(parse(f"g (float[n] in12, int64 trips) => (s12) {{ {text} }}"))
    assert facts.rank(values["s12"]) == 1
    assert visits.count("Concat") <= 13


def test_each_call_of_a_function_gets_its_own_shapes():
    model = parse(
        """g (float[n,3] x, int64[5,1,2] w) => (y, z) <float[9] y> { y = my.Twice<axis=1>(x)  z = my.Twice<axis=0>(w) }
        <domain: "my", opset_import: ["" : 18]> Twice <axis> (a) => (b) { b = Concat<axis: int = @axis>(a, a) }""",
        imports=', "my" : 1',
    )
    facts, values = assert_facts_hold(model, random_feeds(model, n=2))
    assert [facts.shape(values[name]) for name in "yz"] == [("n", 6), (10, 1, 2)]


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("y = ort_ops.Tile<repeats=[2,1,3]>(x)", (2, "n", 12)),
        ("y, z = ort_ops.Split<axis=1, sections=[-1,1]>(x)", ("n", 3)),
        ("y = ort_ops.OneHot<depth=5>(x)", ("n", 4, 5)),
        ("y, count = ort_ops.WhereIndex<size=7>(x)", (7, 2)),
    ],
)
def test_our_own_nodes_have_shapes(node, shape):
    facts, values = inferred(parse(f"g (int64[n,4] x) => (y) {{ {node} }}", imports=', "ort_ops" : 1'))
    assert facts.shape(values["y"]) == shape
