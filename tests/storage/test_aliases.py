"""Each node runs its own body on every stock ONNX Runtime, and its kernel under `register`, however many there are."""

import collections
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import ort_ops
from ort_ops import registration
from ort_ops.extensions import carriers
from ort_ops.ops import names
from tests.rewrite.test_random_graphs import case
from tests.support import models
from tests.support.releases import since

X = np.full((2, 4), 4, np.float32)

follows_detours = since("1.27")


@pytest.fixture(params=["numbered", "detours"])
def naming(request, monkeypatch):
    """With "detours", every body but an operator's first is past the names that have kernels."""
    if request.param == "detours":
        registration.register(onnxruntime.SessionOptions(), "cpu")
        numbered, kept = names.numbered, {carriers.PACK: names.registered_count(carriers.PACK)}
        monkeypatch.setattr(names, "numbered", lambda op, n: numbered(op, n + 100 if n and op not in kept else n))
        monkeypatch.setattr(names, "registered_count", lambda op: kept.get(op, 1))
    return request.param


def profiled(model, feeds, device, folder, optimise=True):
    """The outputs under `register`, and how often each operator ran, with a "*" on those that were ours."""
    library = models.Library(device)
    library.options.enable_profiling, library.options.profile_file_prefix = True, str(folder / "profile")
    if not optimise:
        library.options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = library.session(model)
    outputs = session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_text())
    ran = [event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time")]
    ran = [name if onnx.defs.has(name) else f"{names.operator_of(name)}*" for name in ran if "Memcpy" not in name]
    return outputs, collections.Counter(ran)


def regions(count, **header):
    """A chain of products, with a region of its own constant behind each. It adds 0 + 1 + 2 + ... to a positive x."""
    steps = " ".join(
        f"k{n} = Constant<value = float {{{n}}}>() a{n} = Abs(t{n}) b{n} = Add(a{n}, k{n}) c{n} = Neg(b{n})"
        f" t{n + 1} = MatMul(c{n}, w)"
        for n in range(count)
    )
    text = f"g (float[n,4] t0, float[4,4] w) => (float[n,4] t{count}) {{ {steps} }}"
    return models.parse(text, **header), {"t0": X, "w": -np.eye(4, dtype=np.float32)}, [X + sum(range(count))]


@pytest.mark.parametrize(("ir_version", "opset"), [(3, 9), (6, 11), (7, 13), (8, 18), (10, 21)])
def test_each_region_runs_its_own_body(stock, ir_version, opset):
    model, feeds, expected = regions(35, opset=opset, ir_version=ir_version)
    rewritten = ort_ops.rewrite(model).model
    assert len({node.op_type for node in rewritten.graph.node if node.domain == "ort_ops"}) == 35
    for optimise in (True, False):
        models.assert_same(stock(rewritten, feeds, optimise), expected)


@pytest.mark.parametrize("optimise", [True, False])
@follows_detours
def test_each_of_many_regions_runs_as_a_kernel(device, tmp_path, optimise):
    model, feeds, expected = regions(40)
    rewritten = ort_ops.rewrite(model).model
    onnx.checker.check_model(rewritten, full_check=True)

    outputs, ran = profiled(rewritten, feeds, device, tmp_path, optimise)

    models.assert_same(outputs, expected)
    assert (ran.pop("Fused*"), ran.pop("MatMul")) == (40, 40)
    assert not ran if optimise else ran["If"] == 8


def test_our_session_and_restore_read_detours(providers):
    model, feeds, expected = regions(35)
    rewritten = ort_ops.rewrite(model).model
    session = ort_ops.InferenceSession(rewritten.SerializeToString(), providers=providers)
    models.assert_same(session.run(None, feeds), expected)
    restored = ort_ops.restore(rewritten)
    assert not restored.functions and not models.ours(restored)
    models.assert_same(models.plain_session(restored).run(None, feeds), expected)


def test_the_most_used_bodies_get_the_names_with_kernels():
    g = ort_ops.GraphBuilder()
    x = g.input("x", "float32", (2, 4))
    model = g.build({f"y{n}": g.cast(x, to) for n, to in enumerate(["int8", "bool", "int32", "int32"])})
    assert [node.op_type for node in model.graph.node] == ["Cast_1", "Cast_2", "Cast_0", "Cast_0"]


def test_built_nodes_that_differ_only_in_their_sizes_share_a_body(stock):
    g, ids = ort_ops.GraphBuilder(), np.arange(12) % 2
    x, outputs, expected = g.input("ids", "int64", ("n",)), [], []
    for n in range(2, 12):
        outputs += [g.tile(x, [n]), g.one_hot(x, n), *g.split(x, [n, -1])]
        expected += [np.tile(ids, n), np.eye(n, dtype=np.float32)[ids], ids[:n], ids[n:]]
    model = g.build({f"y{n}": value for n, value in enumerate(outputs)})
    assert len(model.functions) == 3
    for version in (model, ort_ops.restore(model)):
        models.assert_same(stock(version, {"ids": ids}), expected)


@pytest.mark.parametrize(("target", "select"), [("native", "all"), ("extensions", "all"), ("native", "profitable")])
@pytest.mark.parametrize("seed", range(2))
def test_nodes_in_subgraphs_and_functions_run_their_own_bodies(stock, naming, seed, target, select):
    model, feeds, expected = case(seed)
    rewritten = ort_ops.rewrite(model, target=target, select=select).model
    assert not any(onnx.defs.has(node.op_type) for node in models.nodes(rewritten.graph) if node.domain)
    models.assert_same(stock(rewritten, feeds, optimise=False), expected)
    models.assert_same(stock(rewritten, feeds), stock(model, feeds))


@pytest.mark.parametrize("seed", range(2))
def test_nodes_in_subgraphs_and_functions_run_as_kernels(naming, seed, route, device, tmp_path):
    model, feeds, expected = case(seed)
    rewritten = ort_ops.rewrite(model, target=route, select="all").model
    onnx.checker.check_model(rewritten, full_check=True)
    outputs, ran = profiled(rewritten, feeds, device, tmp_path)
    models.assert_same(outputs, expected)
    assert naming == "detours" or ran.keys().isdisjoint(["Tile", "Split", "OneHot", "NonZero"])
    assert device == "cuda" or "Cast*" in ran
    models.assert_same(models.plain_session(ort_ops.restore(rewritten), optimise=False).run(None, feeds), expected)


def built(route, opset=21):
    g = ort_ops.GraphBuilder(opset=opset)
    x, ids = g.input("x", "float32", ("n", 4)), g.input("ids", "int64", ("n",))
    outputs = [g.cast(x, "int8"), g.cast(x, "bool"), g.tile(x, [2]), g.tile(x, [2, 1, 1]), g.tile(ids, [2])]
    outputs += [*g.split(x, 2, 1), *g.split(x, [1, -1], 1), *g.split(x, 2, g.constant(0))]
    outputs += [g.one_hot(ids, 3), g.one_hot(ids, 4, "int32"), g.where_index(ids), *g.where_index(ids, size=2)]
    x, ids = np.arange(8, dtype=np.float32).reshape(2, 4), np.array([0, 2])
    expected = [x.astype(np.int8), x != 0, np.tile(x, 2), np.tile(x, (2, 1, 1)), np.tile(ids, 2)]
    expected += [x[:, :2], x[:, 2:], x[:, :1], x[:, 1:], x[:1], x[1:]]
    expected += [np.eye(3, dtype=np.float32)[ids], np.eye(4, dtype=np.int32)[ids], [[1]], [[1], [-1]], 1]
    return g.build({f"y{n}": value for n, value in enumerate(outputs)}, route), {"x": x, "ids": ids}, expected


@pytest.mark.parametrize("opset", [13, 21])
def test_built_nodes_run_their_own_bodies(stock, naming, route, opset):
    model, feeds, expected = built(route, opset)
    models.assert_same(stock(model, feeds), expected)


def test_built_nodes_run_as_kernels(route, device, tmp_path):
    model, feeds, expected = built(route)
    outputs, ran = profiled(model, feeds, device, tmp_path)
    models.assert_same(outputs, expected)
    ours = {name: count for name, count in ran.items() if not name.startswith("OrtOps")}
    assert ours == {"Cast*": 2, "Tile*": 3, "Split*": 3, "OneHot*": 2, "WhereIndex*": 2}


@follows_detours
def test_the_error_of_a_kernel_names_its_node(naming, route, device):
    text = """g (float[n,4] x, int64[2] s) => (float[a,4] p, float[b,4] q, float[n,c] r, float[n,d] t) {
        [rows] p, q = Split<num_outputs = 2>(x)  [columns] r, t = Split<axis = 1>(x, s)
    }"""
    model = ort_ops.rewrite(models.parse(text), target=route, select="all").model
    with pytest.raises(Exception, match="Split node 'columns': sections"):
        models.Library(device).session(model).run(None, {"x": X, "s": np.array([1, 1])})


@follows_detours
def test_a_detour_survives_the_folding_of_a_shape_beside_it(stock, naming, tmp_path):
    """ONNX Runtime would delete the Neg, whose other reader it has lost sight of."""
    for readers in ("s = Shape(p)  b = Cast<to = 6>(p)", "b = Cast<to = 6>(p)  s = Shape(p)"):
        text = f"""g (float[2,4] x) => (bool[2,4] a, int32[2,4] y) {{
            a = Cast<to = 9>(x)  p = Neg(x)  {readers}  y = Reshape(b, s)
        }}"""
        model = ort_ops.rewrite(models.parse(text), select="all").model
        outputs, ran = profiled(model, {"x": X}, "cpu", tmp_path)
        for got in (outputs, stock(model, {"x": X})):
            models.assert_same(got, [X != 0, -X.astype(np.int32)])
        assert ran["Cast*"] == 2 and "If" not in ran


def test_a_body_that_could_fold_into_a_large_constant_takes_no_detour(naming):
    text = f"""g (float[2,4] x) => (bool[2,4] a, int32[2,4] b, int64[40] c, double[40] d)
        <float[40] w = {{{", ".join("1" * 40)}}}> {{
        a = Cast<to = 9>(x)  b = Cast<to = 6>(x)  v = Neg(w)  c = Cast<to = 7>(v)  d = Cast<to = 11>(w)
    }}"""
    model = ort_ops.rewrite(models.parse(text), select="all").model
    on_detours = [node.output[0] for node in model.graph.node if "detour" in node.overload]
    assert on_detours == (["a", "b"] if naming == "detours" else [])
    assert len({node.op_type for node in model.graph.node if node.domain}) == 4


@follows_detours
def test_a_node_that_no_if_could_hold_gets_a_name_with_a_kernel(stock, naming, tmp_path):
    g = ort_ops.GraphBuilder(opset=13)
    x = g.input("x", "float32", (2, 4))
    model = g.build({"a": g.cast(x, "int8"), "b": g.op("Cast", g.cast(x, "bfloat16"), to=onnx.TensorProto.DOUBLE)})
    expected = [X.astype(np.int8), X.astype(np.float64)]
    models.assert_same(stock(model, {"x": X}), expected)
    outputs, ran = profiled(model, {"x": X}, "cpu", tmp_path)
    models.assert_same(outputs, expected)
    assert ran["Cast*"] == 2


def test_a_built_tile_of_a_scalar_runs(stock):
    g = ort_ops.GraphBuilder()
    x = g.input("x", "float32", ())
    model = g.build({"same": g.tile(x, []), "more": g.tile(x, [2, 1])})
    models.assert_same(stock(model, {"x": np.array(3, np.float32)}), [np.float32(3), np.float32([[3], [3]])])


def test_repaired_nodes_run_their_own_bodies(stock, naming, route):
    text = """g (float[2,4] x) => (float[2,1] a, float[2,3] b, float[1,4] c, float[1,4] d) {
        a, b = Split<axis = 1, split = [1, -1]>(x)  c, d = Split<axis = 0, split = [0, -1]>(x)
    }"""
    repaired = ort_ops.rewrite(models.parse(text, 11, 6), target=route, repair=True).model
    models.assert_same(stock(repaired, {"x": X}), [X[:, :1], X[:, 1:], X[:1], X[1:]])


@ort_ops.custom_op("aliases::Shift", outputs=lambda x: [(x.shape, x.dtype)])
def shift(x, out, *, by: float):
    out[...] = x + by


def shifted(route, more=""):
    text = f"""g (float[2,4] x) => (float[2,4] a, float[2,4] b) <float one = {{1}}, float two = {{2}}> {{
        a = Add(x, one)  {more or "b = Add(x, two)"}
    }}"""
    rule = ort_ops.Rule(lambda g, x, *, by: g.op("Add", x, by), shift)
    return ort_ops.rewrite(models.parse(text, imports=', "aliases" : 1'), target=route, rules=[rule]).model


def test_the_nodes_of_a_rule_run_their_own_bodies(stock, route):
    model = shifted(route)
    for version in (model, ort_ops.restore(model)):
        models.assert_same(stock(version, {"x": X}), [X + 1, X + 2])
    assert [node.op_type for node in version.graph.node if node.op_type != "Constant"] == ["Add", "Add"]


@follows_detours
def test_the_nodes_of_a_rule_run_as_kernels(route, device, tmp_path):
    outputs, ran = profiled(shifted(route), {"x": X}, device, tmp_path)
    models.assert_same(outputs, [X + 1, X + 2])
    assert ran["Shift*" if route == "native" else "Custom*"] == 2 and "Add" not in ran


def test_a_node_without_a_body_is_lent_none(stock, route):
    model = shifted(route, "b = aliases.Shift<by = 2.0>(x)")
    with pytest.raises(Exception, match="is not a registered function/op"):
        stock(model, {"x": X})
    models.assert_same(models.Library("cpu").run(model, {"x": X}), [X + 1, X + 2])
