import numpy as np
import onnx
import pytest

import ort_ops
from tests.support.fusing import fused, random_feeds, read_on_host, stock_nodes
from tests.support.models import Library, parse
from tests.support.random_regions import run_stock

NUMBERS = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] four = {4}, int64[1] rest = {-1}"


def simplified(text, *sizes, opset=18):
    """The model after fusion, checked against the original at each of `sizes`."""
    model = parse(text.replace("NUMBERS", NUMBERS), opset)
    result, regions = fused(model)
    for each in sizes:
        feeds = random_feeds(model, **each)
        for got, wanted in zip(run_stock(result, feeds), run_stock(model, feeds), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    return result, regions


@pytest.mark.parametrize("opset", [13, 18])
def test_a_shape_node_does_not_keep_a_value_out_of_its_region(opset):
    result, (region,) = simplified(
        """g (float[b,s,8] x) => (y) <NUMBERS> {
            t = Transpose<perm=[1,0,2]>(x)  shape = Shape(t)  s = Gather(shape, zero)  b = Gather(shape, one)
            wide = Mul(b, four)  target = Concat<axis=0>(wide, s, rest)  r = Reshape(t, target)  y = Neg(r)
        }""",
        {"b": 2, "s": 3},
        opset=opset,
    )
    assert region.op_types == ("Transpose", "Reshape", "Neg")
    assert {node.input[0] for node in result.graph.node if node.op_type == "Shape"} == {"x"}


def test_a_reshape_gets_a_constant_target_that_also_suits_empty_tensors():
    result, _ = simplified(
        """g (float[b,s,8] x) => (y) <NUMBERS, int64[2] heads = {2,4}> {
            outer = Shape<end=2>(x)  target = Concat<axis=0>(outer, heads)  y = Reshape<allowzero=1>(x, target)
        }""",
        {"b": 2, "s": 3},
        {"b": 0, "s": 3},
    )
    assert stock_nodes(result) == ["Reshape"]


def test_no_size_is_inferred_beside_one_that_may_be_zero():
    result, _ = simplified(
        """g (float[b,s,4] x) => (y) <NUMBERS> {
            b = Shape<end=1>(x)  s = Shape<start=1, end=2>(x)  wide = Mul(s, four)
            target = Concat<axis=0>(b, wide)  y = Reshape(x, target)
        }""",
        {"b": 0, "s": 3},
    )
    assert "Concat" in stock_nodes(result)


def test_a_size_behind_a_reshape_is_rebuilt_with_the_rule_for_zero():
    simplified(
        """g (float[n] other, float[3,4] x) => (y) <NUMBERS> {
            size = Shape(other)  target = Concat<axis=0>(size, rest)  r = Reshape(x, target)
            rows = Shape<end=1>(r)  y = ConstantOfShape(rows)
        }""",
        {"n": 0},
        {"n": 2},
    )


def test_equal_shape_tensors_are_built_once():
    result, _ = simplified(
        """g (float[b,s] x, float[1] w) => (y, z) {
            first = Shape(x)  y = Expand(w, first)  n = Neg(x)  second = Shape(n)  z = ConstantOfShape(second)
        }""",
        {"b": 2, "s": 3},
    )
    assert stock_nodes(result).count("Shape") == 1
    assert "Neg" not in stock_nodes(result)


def test_nodes_that_do_nothing_are_dropped():
    result, regions = simplified(
        """g (float[b,s] x) => (y) <NUMBERS, int64[2] minus = {-1,-1}, int64[2] ones = {1,1}> {
            shape = Shape(x)  unset = Equal(shape, minus)  target = Where(unset, ones, shape)  e = Expand(x, target)
            s = Shape<start=1>(e)  cut = Slice(e, zero, s, one)  same = Cast<to=1>(cut)  t = Tile(same, ones)
            y = Relu(t)
        }""",
        {"b": 2, "s": 3},
        {"b": 0, "s": 1},
    )
    assert (stock_nodes(result), regions) == (["Relu"], [])


def test_a_reversing_slice_is_not_taken_for_one_that_does_nothing():
    result, _ = simplified(
        """g (float[3] x) => (y) <NUMBERS, int64[1] far = {-9}> {
            r = Slice(x, rest, far, zero, rest)  y = Hardmax(r)
        }""",
        {},
    )
    assert "Slice" in stock_nodes(result)


def test_an_expand_to_the_size_of_another_input_stays_even_if_the_names_agree():
    model = parse("g (float[n] x, float[n] w) => (y) { shape = Shape(w)  e = Expand(x, shape)  y = Neg(e) }")
    (y,) = run_stock(fused(model)[0], {"x": np.ones(1, np.float32), "w": np.ones(3, np.float32)})
    assert y.tolist() == [-1, -1, -1]


def test_an_if_with_a_proven_condition_is_inlined_without_a_clash_of_names():
    result, (region,) = simplified(
        """g (float[b,s] x) => (y) {
            n = Neg(x)  first = Size(x)  second = Size(n)  same = Equal(first, second)
            chosen = If(same) <
                then_branch = t () => (r) <float two = {2}> { later = Mul(n, two)  r = Abs(later) },
                else_branch = e () => (r) { r = Exp(n) }>
            later = Relu(chosen)  y = Add(later, x)
        }""",
        {"b": 2, "s": 3},
    )
    assert region.op_types == ("Neg", "Mul", "Abs", "Relu", "Add")
    assert stock_nodes(result) == []


def test_copies_between_host_and_device_are_left_for_ort_to_insert_again():
    result, (region,) = fused(
        parse("""g (float[b,64] x) => (y) {
            size = Shape<start=1>(x)  f = Cast<to=1>(size)  root = Sqrt(f)  copy = MemcpyFromHost(root)
            scaled = Div(x, copy)  y = Relu(scaled)
        }""")
    )
    assert (region.op_types, stock_nodes(result)) == (("Div", "Relu"), [])


def test_a_size_that_is_used_as_data_stays_on_the_host():
    result, _ = simplified(
        """g (float[b,s] w) => (y) {
            x = Abs(w)  size = Shape<start=1>(x)  f = Cast<to=1>(size)  scaled = Mul(x, f)  r = Relu(scaled)  y = Neg(r)
        }""",
        {"b": 2, "s": 3},
    )
    assert stock_nodes(result) == ["Shape", "Cast"]
    assert read_on_host(result) == ["f"]


def test_unknown_operators_and_unread_nodes_of_the_model_survive():
    model = parse(
        """g (float[n] x) => (y) <float[n] t> {
            t = my.Log(x)  unread = Exp(x)  a = Neg(x)  y = Abs(a)
        }""",
        imports=', "my" : 1',
    )
    assert stock_nodes(fused(model)[0]) == ["Log", "Exp"]


def test_a_file_in_which_nothing_fuses_is_not_simplified():
    model = parse("""g (float[b,8] x, float[8,8] w) => (float[b,8] y) {
        shape = Shape(x)  r = Reshape(x, shape)  y = MatMul(r, w)
    }""")
    result, regions = fused(model, portable=True)
    assert (stock_nodes(result), regions) == (["Shape", "Reshape", "MatMul"], [])
    onnx.checker.check_model(result)


def test_a_subgraph_that_reuses_an_outer_name_still_reads_the_outer_value():
    simplified(
        """g (float[n] x) => (y) <int64 twice = {2}> {
            same = Identity(x)  a = Abs(x)  start = Neg(a)
            y = Loop(twice, , start) <body = b (int64 i, bool go, float[n] x) => (bool more, float[n] next) {
                more = Identity(go)  next = Sub(x, same)
            }>
        }""",
        {"n": 3},
    )


def test_a_region_runs_at_a_rank_that_is_only_declared():
    model = parse("g (float[a,b] x) => (y) <float[a,b] s> { s = Squeeze(x)  n = Neg(s)  y = Softmax(n) }")
    result, (region,) = fused(model)
    assert region.op_types == ("Squeeze", "Neg", "Softmax")
    for sizes in ({"a": 2, "b": 3}, {"a": 3, "b": 1}):
        feeds = random_feeds(model, **sizes)
        np.testing.assert_allclose(*Library("cpu").run(result, feeds), *run_stock(model, feeds), rtol=1e-5, strict=True)


@pytest.mark.parametrize("stale", ["[7,4]", "[n]", "[n,5]"])
def test_a_stale_declaration_does_not_pass_to_a_region(stale):
    model = parse(f"g (float[n,4] x) => (y) <float{stale} t> {{ a = Abs(x)  t = Neg(a)  y = Hardmax(t) }}")
    (declared,) = (each for each in fused(model, portable=True)[0].graph.value_info if each.name == "t")
    assert [dim.dim_param or dim.dim_value for dim in declared.type.tensor_type.shape.dim] == ["n", 4]


@pytest.mark.parametrize("select", ["profitable", "all"])
def test_a_range_of_vectors_still_loads_once_their_rank_is_plain(select):
    model = parse(f"""g (float[2] x) => (float[2] y) <{NUMBERS}, float low = {{0}}, float step = {{1}}> {{
        count = Shape(x)  ones = Div(count, count)  start = Mul(ones, zero)  target = Slice(ones, start, four)
        size = Reshape(count, target)  high = Cast<to=1>(size)
        steps = Range(low, high, step)  a = Add(steps, x)  y = Neg(a)
    }}""")
    (y,) = Library("cpu").run(ort_ops.rewrite(model, select=select).model, {"x": np.ones(2, np.float32)})
    assert y.tolist() == [-1, -2]


def test_a_proven_if_that_gives_a_graph_output_loses_its_other_branch():
    result, (region,) = simplified(
        """g (float[b,3] x) => (y) <NUMBERS> {
            width = Shape<start=1>(x)  single = Equal(width, one)
            y = If(single) <
                then_branch = t () => (r) { r = Neg(x) }, else_branch = e () => (r) { a = Abs(x)  r = Neg(a) }>
        }""",
        {"b": 2},
    )
    assert (region.op_types, stock_nodes(result)) == (("Abs", "Neg", "Identity"), [])
    assert [value.name for value in result.graph.output] == ["y"]
