import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ort_ops.shapes import infer
from ort_ops.symbolic import dims
from tests.support.fusing import random_feeds
from tests.support.models import parse
from tests.support.random_regions import random_region, run_stock

CONTRIB = ', "com.microsoft" : 1'


def inferred(model, example_inputs=None):
    model = ir.from_proto(model)
    values = [*model.graph.inputs, *(value for node in model.graph.all_nodes() for value in node.outputs)]
    return infer(model, example_inputs), {value.name: value for value in values}


def assert_facts_hold(model, feeds):
    """Runs the model with every value as an output, and holds each fact against the real tensor."""
    facts, values = inferred(model)
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:]
    names = [name for node in model.graph.node for name in node.output if name]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    arrays = {**feeds, **dict(zip(names, run_stock(exposed, feeds), strict=True))}

    claims = []
    for name, array in arrays.items():
        fact = facts[values[name]]
        assert fact.dtype.numpy() == array.dtype, name
        if fact.dims is not None:
            claims += [(name, *pair) for pair in zip(fact.dims, array.shape, strict=True)]
        if fact.constant is not None:
            np.testing.assert_array_equal(fact.constant, array, name, strict=True)
        elif fact.contents is not None:
            claims += [(name, *pair) for pair in zip(fact.contents.ravel(), array.ravel().tolist(), strict=True)]
    sizes = {dim: size for _, dim, size in claims if not isinstance(dim, int)}
    for name, dim, size in claims:
        assert sizes.get(dim, dim) == size, name
        if all(dims.dim_of(symbol) in sizes for symbol in dims.symbols_in(dim)):
            terms = dims.terms_of(dim)
            assert sum(factor * math.prod(sizes[dims.dim_of(s)] for s in each) for each, factor in terms) == size, name
    return facts, values


@pytest.mark.parametrize("seed", range(60))
def test_facts_hold_in_random_models(seed):
    assert_facts_hold(*random_region(seed))


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[a,1,b,4] x, float[3,4,c] w", "y = MatMul(x, w)"),
        ("float[b] x, float[a,b,c] w", "y = MatMul(x, w)"),
        ("float[a,b] x, float[c,a] w", "y = Gemm<transA=1, transB=1>(x, w)"),
        ("float[a,b,4] x, float[a,c,4] w", "y = com.microsoft.FusedMatMul<transB=1>(x, w)"),
        ("float[b,a,4] x, float[a,4,c] w", "y = com.microsoft.FusedMatMul<transBatchA=1>(x, w)"),
        ("float[a,2,b,c] x, float[4,2,3,3] w", "y = Conv<strides=[2,1], pads=[1,0,0,2], dilations=[1,2]>(x, w)"),
        ("float[a,2,b,c] x, float[4,2,3,3] w", 'y = Conv<strides=[2,3], auto_pad="SAME_UPPER">(x, w)'),
        ("float[a,2,b,c] x, float[2,3,2,2] w", "y = ConvTranspose<strides=[2,2], output_padding=[1,0]>(x, w)"),
        ("float[a,2,b,c] x", "y, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)"),
        ("float[a,2,b,c] x", "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)"),
        ("float[a,2,b,c] x", "y = GlobalAveragePool(x)"),
        ("float[a,b] x", "k = Constant<value_ints=[2]>() y, i = TopK(x, k)"),
        ("float[a,b] x", "y = ArgMax<axis=1, keepdims=0>(x)"),
        ("float[a,b] x", "y, u, v = Split<axis=1, num_outputs=3>(x)"),
        ("float[a,b] x", "i = NonZero(x) t = Transpose(i) y = GatherND(x, t)"),
        ("float[a,b,4] x, float[4] w", 'y, "", "", s = com.microsoft.SkipLayerNormalization(x, x, w)'),
        ("float[a,b,4] x, float[4,12] w, float[12] c", "y = com.microsoft.Attention<num_heads=2>(x, w, c)"),
        (
            "float[a,b,4] x, float[a,c,4] k, float[a,c,6] v",
            "y = com.microsoft.MultiHeadAttention<num_heads=2>(x, k, v)",
        ),
    ],
)
def test_operators_get_their_real_shapes(inputs, body):
    model = parse(f"g ({inputs}) => (y) {{ {body} }}", imports=CONTRIB)
    facts, values = assert_facts_hold(model, random_feeds(model, a=2, b=7, c=9))
    assert facts.rank(values["y"]) is not None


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


def test_declared_sizes_inside_the_graph_are_only_guesses():
    model = parse("g (float[n] x) => (y) <float[5] t> { t = my.Op(x) y = Shape(t) }", imports=', "my" : 1')
    facts, values = inferred(model)
    assert facts.guess(values["t"]) == (5,)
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
