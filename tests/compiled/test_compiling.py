"""`compile` and its command: what they write, what they leave to stock kernels, and what they refuse."""

import json
import os
from unittest import mock

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.compiled import archive, building
from ort_ops.compiled.guesses import fits
from ort_ops.cuda import cache, compiler, contests, driver
from ort_ops.errors import CompileError, FileError, InvalidInput, InvalidModel
from ort_ops.ops.fused import HOST_SLOTS
from ort_ops.passes.state import Target
from ort_ops.plan.recording import record
from ort_ops.plan.signature import TensorSpec
from ort_ops.rewrite.engines import for_engine
from ort_ops.schedule.card import H100
from tests.support import compiled, cuda_ops, engines, models, user_ops  # noqa: F401 (they define operators)
from tests.support.command import ort_ops_command
from tests.support.kernels import words_of

NEGATE = "g (float[4] x) => (float[4] y) { a = Neg(x)  y = Abs(a) }"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_command_writes_the_same_folder_as_the_function(sample_folder, tmp_path):
    source = sample_folder.with_suffix(".onnx")
    run = ort_ops_command(
        "compile", source, "-o", tmp_path / "out", "--arch", "sm_90", "--no-specialise", "--no-tf32", "--json"
    )
    assert run.json()["written"] == [str(tmp_path / "out" / name) for name in ("libort_ops.so", "model.onnx")]
    assert contents(tmp_path / "out") == contents(sample_folder)


def test_the_model_is_plain_data_whose_bodies_are_standard(sample_folder):
    onnx.checker.check_model(model := onnx.load(sample_folder / "model.onnx"))
    assert len(model.functions) == 2 and {node.domain for each in model.functions for node in each.node} == {""}
    assert not any(node.attribute for node in model.graph.node if node.domain)


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_streamed_into_a_file_of_the_folder(external, tmp_path):
    table = engines.noise(4096, 64)
    model = engines.model_of("g (int64[2] x) => (float[2, 64] y) { a = Gather(w, x)  y = Neg(a) }", w=table)
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=external, location="in.data")
    heard = []
    with compiled.noting_sources():
        ort_ops.compile(tmp_path / "in.onnx", tmp_path / "out", ["sm_90"], progress=lambda *step: heard.append(step))
    assert list(dict.fromkeys(what for what, _, _ in heard)) == ["Rewriting", "Planning", "Compiling", "Writing"]
    assert (tmp_path / "out/model.onnx").stat().st_size < 4096
    for path in tmp_path.glob("in.*"):
        path.unlink()
    session = compiled.session_on("emulator", tmp_path / "out")
    models.assert_same(session.run(None, {"x": np.int64([4095, 7])}), [-table[[4095, 7]]])


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError(28, "No space left on device")])
def test_a_failure_leaves_the_old_folder_and_nothing_else(failure, tmp_path):
    compiled.compiled(models.parse(NEGATE), tmp_path / "out")
    before, changed = contents(tmp_path / "out"), models.parse(NEGATE.replace("4", "8"))
    raised = FileError if isinstance(failure, OSError) else failure
    with mock.patch("ort_ops.compiled.archive.sealed", side_effect=failure), pytest.raises(raised):
        compiled.compiled(changed, tmp_path / "out")
    assert contents(tmp_path / "out") == before and sorted(os.listdir(tmp_path)) == ["out", "out.onnx"]
    compiled.compiled(changed, tmp_path / "out")
    assert contents(tmp_path / "out") != before and sorted(os.listdir(tmp_path)) == ["out", "out.onnx"]


@pytest.mark.parametrize(
    ("output", "message"),
    [(".", "holds the input"), ("in.onnx", "is a file"), ("mine", "holds other files"), ("a/b", "Cannot write")],
)
def test_an_output_that_is_not_ours_to_replace_is_refused(output, message, tmp_path):
    onnx.save(models.parse(NEGATE), tmp_path / "in.onnx")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/model.onnx").write_text("precious")
    run = ort_ops_command("compile", tmp_path / "in.onnx", "-o", tmp_path / output, "--arch", "sm_90")
    assert run.status == 2 and message in run.err
    assert (tmp_path / "mine/model.onnx").read_text() == "precious" and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("architectures", [["sm_50"], ["90"], ["sm_90 --x"], [""], "sm_90", []])
def test_an_unknown_architecture_is_refused(architectures, tmp_path):
    with pytest.raises(InvalidInput, match="sm_80"):
        ort_ops.compile(tmp_path / "in.onnx", tmp_path / "out", architectures)


@pytest.mark.parametrize(
    ("node", "shape", "message"),
    [
        ("test.Shift", "[n]", "test::Shift node 'mine' needs Python"),
        ("test.Scaled", "[n]", "test::Scaled node 'mine' cannot be compiled: in the body, a size that varies"),
        (
            "test.Affine",
            "[]",
            "test::Affine node 'mine' cannot be compiled: it is malformed, or its inputs' types or ranks",
        ),
        ("test.LessSums", "[n]", "test::LessSums node 'mine' cannot be compiled: .*not enough values to unpack"),
    ],
)
def test_an_operator_that_needs_python_is_refused_by_name(node, shape, message, tmp_path):
    model = user_ops.model_of(f"g (float{shape} x) => (float{shape} y) {{ [mine] y = {node}(x) }}")
    with pytest.raises(InvalidModel, match=message):
        compiled.compiled(model, tmp_path / "out")
    assert os.listdir(tmp_path) == ["out.onnx"]


def test_an_operator_that_is_not_defined_is_named_in_the_report(tmp_path):
    model = user_ops.model_of("g (float[n] x) => (float[n] y) { y = test.Elsewhere(x) }")
    assert "test::Elsewhere is not defined here" in str(compiled.compiled(model, tmp_path / "out"))


@pytest.mark.parametrize(("between", "stays_stock"), [("Identity", False), ("Hardmax", True)])
def test_a_rank_that_varies_gets_a_plan_for_each_or_stays_stock(between, stays_stock, tmp_path):
    text = f"g (float[n, 3] x) => (float[] y) {{ a = Squeeze(x)  b = {between}(a)  c = Neg(b)  y = Abs(c) }}"
    report = compiled.compiled(model := models.parse(text), tmp_path / "out")
    assert ("the model does not fix the rank" in str(report)) == stays_stock and (report.regions or stays_stock)
    session = compiled.session_on("emulator", tmp_path / "out")
    for shape in [(2, 3), (1, 3)]:
        engines.assert_like_stock(session, model, x=engines.noise(*shape))


def test_a_region_whose_kernel_does_not_compile_stays_stock(tmp_path):
    with mock.patch.object(compiler, "cubin", side_effect=CompileError("too large.")):
        report = compiled.compiled(model := models.parse(NEGATE), tmp_path / "out")
    assert "was put back: too large" in str(report) and not report.regions
    engines.assert_like_stock(compiled.session_on("emulator", tmp_path / "out"), model, x=engines.noise(4))


def test_nodes_in_branches_and_loops_are_compiled(tmp_path):
    text = """g (float[4] x, bool c) => (float[4] y) {
      y = If(c) <then_branch = t () => (float[4] r) { a = Neg(x)  r = Abs(a) },
                 else_branch = e () => (float[4] s) { s = Identity(x) }> }"""
    model = models.parse(text)
    assert compiled.compiled(model, tmp_path / "out").regions
    session, before = compiled.session_on("emulator", tmp_path / "out"), engines.counts()
    for each in (session, models.plain_session(tmp_path / "out/model.onnx")):
        engines.assert_like_stock(each, model, x=engines.noise(4), c=np.array(True))
    assert engines.counts(before).direct == 1


def test_given_and_guessed_sizes_have_the_plans_that_a_session_would_make(tmp_path):
    model = models.parse("g (float[n, m] x) => (float[n, m] y) { a = Neg(x)  y = Softmax(a) }")
    with (
        mock.patch.object(compiler, "cubin", lambda *_: b""),
        mock.patch.object(building, "build", side_effect=building.build) as build,
        mock.patch.object(building.Built, "cards", autospec=True, side_effect=building.Built.cards) as cards,
    ):
        compiled.compiled(model, tmp_path / "out", example_inputs={"x": engines.noise(3, 5001)}, specialise=True)
    ((op, _),), (code, _) = build.call_args.args[:2]
    ((_, (shelf, portable)),) = cards.call_args.args[0].stages.values()
    assert not portable.specialised
    for shape in [(3, 5001), (1, 64), (32, 1024), (8, 256)]:
        words = words_of(op, [*[None] * HOST_SLOTS, TensorSpec(np.dtype(np.float32), shape)])
        assert (
            next(plan for plan in shelf.specialised if fits(plan, words)).kernels
            == record(op, words, code.card).kernels
        )


def test_tuning_takes_the_winner_of_a_sessions_contest(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_OPS_CACHE_DIR", str(tmp_path / "cache"))
    model = models.parse("g (float[n] x) => (float[n] y) { a = Neg(x)  y = Abs(a) }")
    x, card = np.zeros(1 << 24, np.float32), H100._replace(multiprocessors=114)
    with pytest.raises(InvalidInput, match="Give example inputs"):
        compiled.compiled(model, tmp_path / "out", specialise=True, tune=True)
    ((_, op, _),) = for_engine(tmp_path / "out.onnx", Target(90))[1]
    contest = contests.enter(op, words_of(op, [*[None] * HOST_SLOTS, x]), card, with_rivals=True)

    def warm(feeds):
        cache.write(f"{contest.key}.choice", json.dumps(contest.choices[-1]).encode())

    with (
        mock.patch.object(driver, "why_unusable", lambda: None),
        mock.patch.object(driver, "gpu", lambda ordinal: mock.Mock(card=card)),
        mock.patch("ort_ops.compiled.api.InferenceSession", lambda *_, **__: mock.Mock(warm=warm)),
        mock.patch.object(compiler, "cubin", lambda *_: b""),
        mock.patch.object(archive, "contents", side_effect=archive.contents) as written,
    ):
        compiled.compiled(model, tmp_path / "out", example_inputs={"x": x}, specialise=True, tune=True)
    first = written.call_args.args[-1][0].shelves[0].specialised[0]
    assert first.kernels == contest.plans[-1].kernels != contest.plans[0].kernels
