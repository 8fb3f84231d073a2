"""Files that a release wrote, which every later one must load. Never regenerate them: add new ones."""

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops import stock_ort
from ort_ops.errors import NewerFormat
from tests.support import emulated, models

FOLDER = models.DATA / "stored"
X = np.array([[0, 2, 0], [1, 0, 2]], np.float32)
EXPECTED = {
    "Cast": [np.array([[0, 2, 0], [1, 0, 2]], np.int8)],
    "Tile": [np.array([[0, 2, 0, 0, 2, 0], [1, 0, 2, 1, 0, 2]], np.float32)],
    "Split": [np.array([[0, 2], [1, 0]], np.float32), np.array([[0], [2]], np.float32)],
    "OneHot": [np.array([[[5, 4], [4, 4], [5, 4]], [[4, 5], [5, 4], [4, 4]]], np.float32)],
    "WhereIndex": [np.array([[0, 1], [1, 0], [1, 2]])],
    "Fused": [np.array([[0, 2], [4, 0], [0, 4], [0, 2], [4, 0], [0, 4]], np.float16)],
}
STORED = [(op, "native") for op in EXPECTED] + [(op, "extensions") for op in EXPECTED if op != "Fused"]


def versions(model):
    return {opset.domain: opset.version for opset in model.opset_import if opset.domain.startswith("ort_ops")}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("op_type", "route"), STORED)
def test_a_stored_file_runs_and_restores(op_type, route, version, device, providers):
    path = FOLDER / f"{op_type}.{route}.v{version}.onnx"
    model = onnx.load(path)
    assert (models.ours(model), set(versions(model).values())) == ([op_type], {version})
    sessions = [
        *map(models.plain_session, (model, ort_ops.restore(path))),
        ort_ops.InferenceSession(path, None, providers),
    ]
    for session in sessions:
        models.assert_same(session.run(None, {"x": X}), EXPECTED[op_type])
    # Without the standard body, only our kernel can give the result.
    del model.functions[:]
    models.assert_same(models.Library(device).run(model, {"x": X}), EXPECTED[op_type])


@pytest.mark.parametrize(("op_type", "route"), STORED)
def test_a_rewrite_migrates_a_version_1_file_on_its_own_route(stock, op_type, route):
    result = ort_ops.rewrite(FOLDER / f"{op_type}.{route}.v1.onnx")
    assert "format version 1" in str(result.report)
    assert versions(result.model) == {"ort_ops" if route == "native" else "ort_ops.ext": 2}
    assert models.ours(result.model) == [op_type]
    assert ort_ops.rewrite(result.model).model == result.model
    for model in (result.model, FOLDER / f"{op_type}.{route}.v2.onnx"):
        models.assert_same(stock(model, {"x": X}), EXPECTED[op_type])


@pytest.mark.parametrize(
    ("name", "expected", "custom_nodes"),
    [
        ("regions", [X + 3], 3),
        ("rule", [X + 1, X + 2], 2),
        ("built", [np.tile(X, 2), np.tile(X, (2, 1)), X.astype(np.uint8)], 4),
    ],
)
def test_a_migration_keeps_every_node_and_tells_their_bodies_apart(stock, name, expected, custom_nodes):
    path = FOLDER / f"{name}.native.v1.onnx"
    migrated = ort_ops.rewrite(path).model
    assert sum(bool(node.domain) for node in migrated.graph.node) == custom_nodes
    models.assert_same(stock(migrated, {"x": X}), expected)
    for model in (path, migrated) if stock_ort.is_at_least("1.27") else (migrated,):
        models.assert_same(models.Library("cpu").run(model, {"x": X}), expected)


@pytest.mark.parametrize("machine", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_session_fuses_the_bodies_of_a_rule_whose_operator_is_not_defined(machine):
    path = FOLDER / "rule.native.v1.onnx"
    for model in (path, ort_ops.rewrite(path).model.SerializeToString()):
        with emulated.providers_of(machine) as providers:
            session = ort_ops.InferenceSession(model, providers=providers)
            models.assert_same(session.run(None, {"x": X}), [X + 1, X + 2])
        assert session.report.regions


def test_a_chain_of_casts_of_version_1_still_wraps(providers):
    path = FOLDER / "built.native.v1.onnx"
    for model in (path, ort_ops.rewrite(path).model.SerializeToString()):
        session = ort_ops.InferenceSession(model, providers=providers)
        assert session.run(["c"], {"x": np.float32([[300, -1, 2.5]])})[0].tolist() == [[44, 255, 2]]


def test_a_migration_mends_a_node_that_differed_from_its_body(route):
    migrated = ort_ops.rewrite(FOLDER / f"one_hot_opset_9.{route}.v1.onnx").model
    assert models.ours(migrated) == ["OneHot"]
    assert models.Library("cpu").run(migrated, {"x": np.array([-1, 1])})[0].tolist() == [[0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("machine", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cuda_session_migrates_a_version_1_file(route, machine):
    with emulated.providers_of(machine) as providers:
        session = ort_ops.InferenceSession(FOLDER / f"one_hot_opset_9.{route}.v1.onnx", providers=providers)
        assert session.run(None, {"x": np.array([-1, 1])})[0].tolist() == [[0, 0, 1], [0, 1, 0]]


def test_a_stored_file_with_detours_runs_and_restores(stock):
    path, expected = FOLDER / "regions.native.v2.onnx", [X + sum(range(34))]
    for model in (path, ort_ops.restore(path)):
        models.assert_same(stock(model, {"x": X}), expected)
    # Of the functions, only the two detours are left to lead to our kernel.
    model = onnx.load(path)
    detours = [function for function in model.functions if "detour" in function.overload]
    del model.functions[:]
    model.functions.extend(detours)
    assert len(detours) == 2
    models.assert_same(models.Library("cpu").run(model, {"x": X}), expected)


def test_a_newer_version_is_refused_with_the_remedy(route, providers):
    model = onnx.load(FOLDER / f"Tile.{route}.v1.onnx")
    for opset in model.opset_import:
        opset.version += 2 * opset.domain.startswith("ort_ops")
    content = model.SerializeToString()
    for load in (ort_ops.rewrite, ort_ops.restore, lambda given: ort_ops.InferenceSession(given, None, providers)):
        with pytest.raises(NewerFormat, match=r"version 3 .*Upgrade"):
            load(content)


def test_an_import_that_onnx_runtime_added_is_no_newer_version():
    model = models.parse("g (float[2] x) => (int8[2] y) { y = Cast<to = 3>(x) }", imports=', "ort_ops" : 1000')
    rewritten = ort_ops.rewrite(model, select="all").model
    assert {opset.domain: opset.version for opset in rewritten.opset_import} == {"": 18, "ort_ops": 2}


@pytest.mark.parametrize("machine", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_stored_file_gets_the_engine_of_its_original(machine):
    model = models.parse("""g (float[n,3] x, float[3,3] w) => (float[n,3] y) {
        a = Abs(x) b = Neg(a) p = MatMul(b, w) r = Relu(p) y = Floor(r)
    }""")
    stored, feeds = ort_ops.rewrite(model).model, {"x": X, "w": -np.eye(3, dtype=np.float32)}
    with emulated.providers_of(machine) as providers:
        sessions = [ort_ops.InferenceSession(each.SerializeToString(), providers=providers) for each in (model, stored)]
        models.assert_same(sessions[1].run(None, feeds), [np.floor(abs(X))])
    assert models.ours(stored) == ["Fused"] * 2 and not sessions[1].report.stock_nodes
    assert sessions[1].report.engines == sessions[0].report.engines != []
