import numpy as np
import pytest

from ort_ops.ops.fused import HOST_SLOTS, Program
from ort_ops.passes import cost
from tests.support.fusing import fused, random_feeds, stock_nodes
from tests.support.models import Library, nodes, parse
from tests.support.random_regions import run_stock


@pytest.fixture
def regions_of(device):
    """Fuses a model, checks it against stock on small inputs, and lists its regions and its other nodes."""

    def fuse(text, opset=18, **sizes):
        model = parse(text, opset)
        result, regions = fused(model)
        feeds = random_feeds(model, **{"b": 2, "s": 3, **sizes})
        for got, wanted in zip(Library(device).run(result, feeds), run_stock(model, feeds), strict=True):
            # Loose enough for TF32 in the stock matrix products of a CUDA session.
            np.testing.assert_allclose(got, wanted, rtol=2e-2, atol=5e-3 * np.abs(wanted).max(initial=1), strict=True)
        return sorted(" ".join(region.op_types) for region in regions), stock_nodes(result)

    return fuse


def test_a_chain_is_one_region_and_reports_its_saving():
    _, (region,) = fused(parse("g (float[1000] x) => (y) { [n] a = Neg(x)  [e] b = Exp(a)  [r] y = Relu(b) }"))
    assert region.node_names == ("n", "e", "r")
    assert region.bytes_saved == 4 * 4000


def test_a_stock_node_between_two_regions_makes_no_cycle(regions_of):
    regions, rest = regions_of("""g (float[b,s,8] x, float[8,8] w) => (y) {
        n = Neg(x)  a = Exp(n)  m = MatMul(a, w)  r = Relu(m)  y = Add(r, a)
    }""")
    assert (regions, rest) == (["Neg Exp", "Relu Add"], ["MatMul"])


def test_a_matrix_product_takes_over_the_transpose_of_its_scaled_keys(regions_of):
    regions, rest = regions_of("""g (float[b,4,s,8] q, float[b,s,4,8] k) => (y) <float scale = {0.5}> {
        t = Transpose<perm=[0,2,3,1]>(k)  scaled = Mul(t, scale)  y = MatMul(q, scaled)
    }""")
    assert (regions, rest) == (["Transpose Mul"], ["FusedMatMul"])


def test_a_transpose_that_others_read_is_left_whole(regions_of):
    _, rest = regions_of("""g (float[b,4,s,8] q, float[b,s,4,8] k) => (y, t) {
        t = Transpose<perm=[0,2,3,1]>(k)  y = MatMul(q, t)
    }""")
    assert rest == ["MatMul"]


def test_an_integer_mod_fuses_only_if_it_cannot_divide_by_zero():
    model = parse("""g (int32[b,s] x, int32[b,s] d) => (y, z) <int32 three = {3}> {
        n = Neg(x)  a = Abs(n)  y = Mod(a, three)  z = Mod(y, d)
    }""")
    result, (region,) = fused(model)
    assert (region.op_types, stock_nodes(result)) == (("Neg", "Abs", "Mod"), ["Mod"])


def test_the_parts_of_a_split_are_read_in_place_by_one_launch(regions_of):
    regions, rest = regions_of("""g (float[b,s,4,48] x) => (q, k, v) {
        a, c, d = Split<axis=3, num_outputs=3>(x)
        q = Transpose<perm=[0,2,1,3]>(a)  k = Transpose<perm=[0,2,1,3]>(c)  v = Transpose<perm=[0,2,1,3]>(d)
    }""")
    assert (regions, rest) == (["Split Transpose Transpose Transpose"], [])


def test_a_costly_table_is_written_once_at_its_small_size(regions_of):
    regions, _ = regions_of("""g (float[s,64] angles, float[b,16,s,64] x) => (y) {
        sines = Sin(angles)  table = Neg(sines)  scaled = Mul(x, table)  y = Relu(scaled)
    }""")
    assert regions == ["Mul Relu", "Sin Neg"]


def test_a_costly_small_part_of_a_concat_is_not_computed_for_the_other_parts(regions_of):
    regions, _ = regions_of("""g (float[b,4,s,64] few, float[b,60,s,64] many) => (y) {
        sines = Sin(few)  n = Neg(sines)  y = Concat<axis=1>(n, many)
    }""")
    assert regions == ["Concat", "Sin Neg"]


def test_a_region_with_a_split_pays_for_the_parts_that_are_written_too(regions_of):
    regions, _ = regions_of("""g (float16[b,128,s,64] x) => (y, second) {
        e = Erf(x)  first, second = Split<axis=1, num_outputs=2>(e)
        n = Neg(second)  y = Concat<axis=1>(first, second, n)
    }""")
    assert not any("Erf" in region and "Concat" in region for region in regions)


def test_a_mask_is_stored_as_booleans_and_widened_by_its_reader(regions_of):
    regions, rest = regions_of("""g (int64[s,1] rows, int64[1,s] columns, float[b,12,s,s] x) => (y)
        <float keep = {0}, float drop = {-1000}> {
        seen = LessOrEqual(columns, rows)  bias = Where(seen, keep, drop)  masked = Add(x, bias)  y = Softmax(masked)
    }""")
    assert (regions, rest) == (["LessOrEqual", "Where Add Softmax"], [])


def test_a_broadcast_is_inlined_even_where_it_must_also_be_written(regions_of):
    regions, rest = regions_of("""g (float[b,s,64] x, float[1,1,64] w) => (e, y) {
        shape = Shape(x)  e = Expand(w, shape)  t = Transpose<perm=[1,0,2]>(e)  y = Neg(t)
    }""")
    assert any("Expand Transpose Neg" in region for region in regions)
    assert rest == ["Shape"]


def test_a_residual_sum_is_a_second_output_of_its_norm(regions_of):
    regions, rest = regions_of("""g (float[b,s,256] x, float[b,s,256] r, float[256] scale, float[256,256] w) => (y) {
        sum = Add(x, r)  normal = LayerNormalization(sum, scale)  m = MatMul(normal, w)  y = Add(sum, m)
    }""")
    assert (regions, rest) == (["Add", "Add LayerNormalization"], ["MatMul"])


def test_a_spelled_out_norm_is_one_region(regions_of):
    regions, rest = regions_of("""g (float[b,s,256] x) => (y) <int64[1] last = {-1}, float two = {2}> {
        square = Pow(x, two)  mean = ReduceMean(square, last)  root = Sqrt(mean)  inverse = Reciprocal(root)
        y = Mul(x, inverse)
    }""")
    assert (regions, rest) == (["Pow ReduceMean Sqrt Reciprocal Mul"], [])


@pytest.mark.parametrize(
    "after", ["y = Transpose<perm=[0,1,3,2]>(p)", "y = Mul(p, wide)", "y = Concat<axis=3>(p, x)"], ids=lambda t: t[4:7]
)
def test_a_reduction_is_written_before_its_rows_are_moved_or_repeated(regions_of, after):
    regions, _ = regions_of(f"""g (float[b,1,s,64] x, float[1,4,1,64] wide) => (y) {{
        n = Neg(x)  p = Softmax(n)  {after}
    }}""")
    assert "Neg Softmax" in regions


def test_a_transpose_of_the_last_axis_stays_out_of_a_reduction(regions_of):
    text = "g (float[b,64,s] x) => (y) { t = Transpose<perm=[0,2,1]>(x)  n = Neg(t)  y = Softmax(n) }"
    assert regions_of(text)[0] == ["Neg Softmax", "Transpose"]


@pytest.mark.parametrize(("opset", "expected"), [(13, (["Neg Softmax"], [])), (11, ([], ["Neg", "Softmax"]))])
def test_a_softmax_over_another_axis_fuses_only_in_its_newer_meaning(regions_of, opset, expected):
    assert regions_of("g (float[b,s,8] x) => (y) { n = Neg(x)  y = Softmax<axis=1>(n) }", opset) == expected


def test_a_mask_goes_with_the_search_for_its_coordinates(regions_of):
    regions, rest = regions_of("""g (float[b,s] x) => (y) <float zero = {0}> {
        mask = Greater(x, zero)  found = NonZero(mask)  y = Transpose(found)
    }""")
    assert (regions, rest) == (["Greater NonZero Transpose"], [])


@pytest.mark.parametrize(
    ("body", "taken"),
    [
        ("y = Transpose<perm=[0,2,1]>(x)", True),
        ("y = Concat<axis=2>(x, x)", True),
        ("y = Add(x, row)", True),
        ("y = Add(x, x)", False),
        ("y = Softmax(x)", True),
        ("y = LayerNormalization(x, row)", True),
        ("y = Softmax(row)", False),
        ("y = Sigmoid(x)", False),
        ("y = Sigmoid(half)", True),
        ("y = Cast<to=10>(x)", False),
        ("f = Flatten(x)  y = Flatten<axis=2>(f)", False),
        ("y = Concat<axis=0>(row, row)", False),
    ],
)
def test_a_lone_node_is_taken_only_where_the_stock_kernel_is_slow(body, taken):
    _, regions = fused(parse(f"g (float[b,s,1024] x, float16[b,s,99] half, float[1024] row) => (y) {{ {body} }}"))
    assert bool(regions) == taken


@pytest.mark.parametrize(
    ("opset", "body", "members"),
    [
        (9, "a = Slice<starts=[1], ends=[9], axes=[2]>(x)  y = Clip<min=-0.5, max=0.5>(a)", "Slice Clip"),
        (10, "a = Pad<pads=[0,0,1,0,0,2], value=3.0>(x)  y = Softmax<axis=2>(a)", "Pad Softmax"),
        (11, "a = Unsqueeze<axes=[0]>(x)  n = Neg(a)  y = ReduceSum<axes=[-1]>(n)", "Unsqueeze Neg ReduceSum"),
        (11, "a, c = Split<axis=2, split=[1,7]>(x)  y = Mul(a, c)", "Split Mul"),
        (11, "n = Neg(x)  a = Abs(n)  y = Softmax(a)", "Neg Abs"),
    ],
)
def test_older_opsets_keep_their_meaning(regions_of, opset, body, members):
    assert regions_of(f"g (float[b,s,8] x) => (y) {{ {body} }}", opset)[0] == [members]


def test_regions_are_found_in_loop_bodies_and_branches(regions_of):
    regions, _ = regions_of("""g (float[b,s] x, bool c) => (y) <int64 trips = {3}, bool go = {1}> {
        n = Neg(x)  outer = Exp(n)
        y = Loop(trips, go, x) <body = loop (int64 i, bool on, float[?,?] state) => (bool next_on, float[?,?] next) {
            next_on = Identity(on)  sum = Add(state, outer)  squashed = Tanh(sum)
            next = If(c) <
                then_branch = t () => (float[?,?] p) { m = Mul(squashed, x)  p = Sin(m) },
                else_branch = e () => (float[?,?] q) { d = Sub(squashed, x)  q = Cos(d) }>
        }>
    }""")
    assert regions == ["Add Tanh", "Mul Sin", "Neg Exp", "Sub Cos"]


def test_a_long_chain_is_cut_into_regions_of_bounded_size():
    body = " ".join(f"v{n + 1} = {'Sin' if n % 2 else 'Neg'}(v{n})" for n in range(2000))
    result, regions = fused(parse(f"g (float[n] v0) => (v2000) {{ {body} }}"))
    assert stock_nodes(result) == []
    assert max(len(region.op_types) for region in regions) == cost.MAX_STEPS


def test_a_region_takes_no_more_host_inputs_than_the_node_has_slots():
    inputs = ", ".join(f"int64[1] t{n}" for n in range(12))
    body = " ".join(f"v{n + 1} = Tile(v{n}, t{n})" for n in range(12))
    result, _ = fused(parse(f"g (float[n] v0, {inputs}) => (v12) {{ {body} }}"))
    programs = [Program.decode(node.attribute[0].s.decode()) for node in nodes(result.graph)]
    assert [program.host_inputs for program in programs] == [12 - HOST_SLOTS, HOST_SLOTS]


def test_a_value_is_not_computed_at_exponentially_many_indices():
    body = " ".join(f"t{n} = Transpose<perm=[1,0,2]>(v{n})  v{n + 1} = Add(v{n}, t{n})" for n in range(12))
    _, regions = fused(parse(f"g (float[4,4,4] v0) => (v12) {{ {body} }}"))
    assert max(region.op_types.count("Add") for region in regions) <= cost.MAX_PATHS


def test_a_small_slice_is_written_rather_than_its_source_kept_for_long():
    products = " ".join(f"m{n + 1} = MatMul(m{n}, w)" for n in range(12))
    _, regions = fused(
        parse(f"""g (float[b,s,256] x, float[256,256] w) => (y) <int64 first = {{0}}> {{
            m0 = MatMul(x, w)  early = Gather<axis=1>(m0, first)  {products}
            late = Gather<axis=1>(m12, first)  y = Add(early, late)
        }}""")
    )
    assert [region.op_types for region in regions] == [("Gather",), ("Gather", "Add")]


def reads_state_only_before(model, output):
    """Whether every node that reads the memory of the input `state` writes `output`, or has to run before it."""
    needed, earlier, memory = {output}, [], {"state"}
    for node in reversed(model.graph.node):
        if needed & set(node.output):
            needed.update(node.input)
            earlier.append(node)
    for node in model.graph.node:
        if memory & set(node.input) and node.op_type in ("Unsqueeze", "Identity"):
            memory.update(node.output)
        elif memory & set(node.input) and node not in earlier:
            return False
    return True


@pytest.mark.parametrize(
    "first",
    [
        "kept = Slice(state, zero, four, zero)  copy = Identity(kept)",
        "kept = Neg(state)  copy = Abs(kept)",
        "same = Identity(state)  kept = Neg(same)  copy = Abs(kept)",
        "kept = Cast<to=1>(state)  copy = Abs(kept)",
        "kept = Expand(state, wide)  copy = MatMul(kept, w)",
        "twice = Concat<axis=0>(state, state)  kept, copy = Split<num_outputs=2>(twice)",
        "twice = Neg(state)  kept = Expand(twice, wide)  copy = MatMul(kept, w)",
    ],
)
def test_an_input_is_not_read_after_an_output_that_may_share_its_buffer(first):
    model = parse(f"""g (float[b,8] state, float[8,8] w) => (float[] out, float[] y)
        <int64[1] zero = {{0}}, int64[1] four = {{4}}, int64[3] wide = {{2,1,1}}> {{
        {first}  bent = Tanh(copy)  out = Add(bent, kept)  late = MatMul(out, w)  sum = Add(late, kept)  y = Relu(sum)
    }}""")
    assert reads_state_only_before(model, "out")
    result, regions = fused(model)
    assert len(regions) >= 2
    assert reads_state_only_before(result, "out")


def test_an_input_that_no_output_can_overwrite_is_still_read_by_each_region(regions_of):
    regions, _ = regions_of("""g (int8[b,8] mask, float[8,8] w) => (out, y) {
        kept = Cast<to=1>(mask)  out = Tanh(kept)  late = MatMul(out, w)  y = Add(late, kept)
    }""")
    assert regions == ["Cast Add", "Cast Tanh"]


def test_positions_are_counted_within_the_region_that_reads_them(regions_of):
    regions, rest = regions_of("""g (bool[b,s] real, int64[b,s] ids, float[9,8] table) => (y, lengths)
        <int64 one = {1}, int64[1] last = {1}> {
        mask = Cast<to=7>(real)  counts = CumSum(mask, one)  places = Mul(counts, mask)
        y = Gather(table, places)  both = Add(mask, ids)  lengths = ReduceSum(both, last)
    }""")
    assert any("CumSum Mul Gather" in region for region in regions)
    assert any("Add ReduceSum" in region for region in regions)
    assert rest == []


def test_a_running_sum_that_two_regions_read_is_computed_once(regions_of):
    regions, rest = regions_of("""g (float[b,8] x, float[8,8] w) => (y) <int64 one = {1}> {
        p = Softmax(x)  c = CumSum(p, one)  n = Neg(c)  m = MatMul(n, w)  a = Add(m, c)  y = Relu(a)
    }""")
    assert " ".join(regions + rest).count("CumSum") == 1


def test_the_position_of_a_maximum_fuses_with_what_it_reads(regions_of):
    text = "g (float[b,s,64] x, float[64] bias) => (y) { a = Add(x, bias)  y = ArgMax<axis=-1, keepdims=0>(a) }"
    assert regions_of(text) == (["Add ArgMax"], [])


def test_a_small_node_is_taken_alone_if_stock_would_move_it_to_the_cpu(regions_of):
    assert regions_of("g (int32[2,3] x) => (y) { y = ArgMax(x) }") == (["ArgMax"], [])
    assert regions_of("g (float[2,3] x) => (y) { y = ArgMax(x) }") == ([], ["ArgMax"])
