"""The subcommands, as a user runs them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import models
from tests.support.command import ort_ops_command as run

ROOT = Path(__file__).parents[2]
MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
g (float[batch, 4] x, int64[2] repeats) => (float[a, b] y, bfloat16[batch, 4] z) {
    sum = Add (x, weights)
    [tile] y = Tile (sum, repeats)
    [cast] z = Cast <to = 16> (x)
}
"""
TWICE = "--range", "repeats=2:2"


def build(weight=1.0):
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((1, 4), weight, np.float32), "weights"))
    return model


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "mes modèles" / "été 1.onnx"
    path.parent.mkdir()
    onnx.save(build(), path)
    return path


def save_with_external_data(path):
    model = build()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1000, np.float32), "table"))
    model.graph.node.append(onnx.helper.make_node("Neg", ["table"], ["negated"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("negated", 1, [1000]))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")


def test_rewrite_verify_and_restore(model, route, device):
    out, back = model.with_name("sortie é.onnx"), model.with_name("back.onnx")

    rewrite = run("rewrite", model, "-o", out, "--select", "all", "--target", route, "--no-verify")
    verify = run("verify", model, out, *TWICE, "--dim", "batch=3", "--device", device)
    restore = run("restore", out, "-o", back)

    assert (rewrite.status, verify.status, restore.status) == (0, 0, 0), (rewrite, verify, restore)
    assert "Taken: 2 nodes" in rewrite.out and "'tile'" in rewrite.out and "sortie é.onnx" in rewrite.out
    assert "float32[3, 4]" in verify.out and f"agree on {device}: 2 outputs" in verify.out
    assert any(node.domain.startswith("ort_ops") for node in onnx.load(out).graph.node)
    restored, original = ([onnx.helper.printable_node(node) for node in onnx.load(p).graph.node] for p in (back, model))
    assert restored == original


def test_inspect_gives_rewrites_report_and_writes_nothing(model):
    inspected = run("inspect", model, "--json", "--dim", "batch=2").json()
    assert list(model.parent.iterdir()) == [model]

    out = model.with_name("out.onnx")
    rewritten = run("rewrite", model, "-o", out, "--json", "--dim", "batch=2", "--no-verify").json()
    assert rewritten == {**inspected, "check": {"status": "skipped", "detail": "--no-verify"}, "written": [str(out)]}
    assert {entry["name"] for entry in inspected["taken"] + inspected["declined"]} == {"tile", "cast"}


def test_the_report_points_to_repair_and_lists_what_it_mended():
    broken = ROOT / "tests/data/paddle2onnx/tile_long.op11.broken.onnx"

    assert "--repair" in run("inspect", broken).out
    assert "Repaired to Paddle's meaning: 'Tile.0'" in run("inspect", broken, "--repair").out


def test_verify_names_the_first_output_that_differs(model, tmp_path):
    onnx.save(build(weight=1.01), tmp_path / "other.onnx")
    np.savez(tmp_path / "x.npz", x=np.zeros((1, 4), np.float32), repeats=[1, 1])
    arguments = "verify", model, tmp_path / "other.onnx", "--inputs", tmp_path / "x.npz"

    text, report = run(*arguments), run(*arguments, "--json")

    assert (text.status, report.status, report.json()["agree"]) == (1, 1, False)
    assert "Output 'y' differs" in text.out and "first at [0, 0]: 1.0 against 1.00" in text.out
    assert run(*arguments, "--atol", "0.1").status == 0
    assert run(*arguments, "--atol", "inf").status == 2


def test_verify_does_not_pass_two_models_that_fail_alike(model):
    result = run("verify", model, model, "--range", "repeats=-1:-1")

    assert result.status == 2 and "failed to run" in result.err and "--inputs" in result.err


def test_verify_gives_random_operators_the_same_draws(tmp_path):
    text = "g (float[n, 512] x) => (float[n, 512] y) { a = Abs(x) b = Sqrt(a) r = RandomNormalLike(b) y = Add(b, r) }"
    paths = [tmp_path / f"{name}.onnx" for name in ("in", "out", "renamed")]
    onnx.save(models.parse(text), paths[0])
    onnx.save(models.parse(text.replace("r =", "s =").replace("r)", "s)")), paths[2])
    assert run("rewrite", paths[0], "-o", paths[1], "--no-verify", "--json").json()["regions"]

    assert run("verify", paths[0], paths[1]).status == 0
    renamed = run("verify", paths[0], paths[2])
    assert renamed.status == 1 and "could not be given the same draws" in renamed.err


def test_verify_says_when_there_was_nothing_to_compare(model):
    assert "no finite value to compare in 'y'" in run("verify", model, model, "--range", "repeats=0:0").err


def test_linked_external_data_is_rewritten_into_another_folder_and_verified(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    save_with_external_data(blobs / "model.onnx")
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(file)

    rewrite = run("rewrite", snapshot / "model.onnx", "-o", tmp_path / "out.onnx", "--select", "all", "--json")
    assert (rewrite.status, rewrite.json()["check"]["status"]) == (0, "agrees")
    assert run("verify", snapshot / "model.onnx", tmp_path / "out.onnx", *TWICE).status == 0


def test_a_models_text_is_neither_markup_nor_control_codes(model, tmp_path):
    hostile = "[/bold][link=x]:smile:\x1b[2J\x9b\r\u202e"
    proto = build()
    proto.graph.node[1].name = hostile
    onnx.save(proto, model)

    results = run("inspect", model, "--select", "all"), run("verify", model, model, "--range", "repeats=-1:-1")

    for text in (results[0].out, results[1].err):
        assert "[/bold][link=x]:smile:\\x1b[2J" in text
        assert text.replace("\n", "").isprintable()


def damage(path, fault):
    if fault == "missing":
        path.unlink()
    elif fault == "missing data":
        save_with_external_data(path)
        path.with_name("weights.bin").unlink()
    else:
        pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
        path.write_bytes({"empty": b"", "cut off": path.read_bytes()[:60], "pointer": pointer}[fault])


def assert_refused(arguments, words, folder):
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    result = run(*arguments)

    assert (result.status, result.out) == (2, "")
    assert words in result.err and result.err.count("\n") == 1
    assert {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize("command", ["rewrite", "inspect", "restore", "verify", "bench"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("missing", "No such file"),
        ("empty", "is empty"),
        ("cut off", "cut off"),
        ("pointer", "Git LFS"),
        ("missing data", "'weights.bin'"),
    ],
)
def test_a_bad_model_file_gets_one_line(model, tmp_path, command, fault, words):
    damage(model, fault)
    out = ["-o", tmp_path / "out.onnx"]
    rest = {"rewrite": out, "restore": out, "verify": [model]}.get(command, [])

    assert_refused([command, model, *rest], words, tmp_path)


@pytest.mark.parametrize("command", [["rewrite", "--no-verify"], ["restore"]], ids=" ".join)
def test_a_bad_output_gets_one_line(model, tmp_path, command):
    (tmp_path / "link.onnx").symlink_to(model)
    for output, words in [
        (model, "is the input"),
        (tmp_path / "link.onnx", "is the input"),
        (tmp_path, "is a folder"),
        (tmp_path / "no folder" / "out.onnx", "Cannot write"),
        (model / "out.onnx", "Cannot write"),
    ]:
        assert_refused([*command, model, "-o", output], words, tmp_path)


def test_bad_inputs_get_one_line(model, tmp_path):
    np.savez(tmp_path / "wrong.npz", X=np.zeros((1, 4), np.float32), repeats=[1, 1])
    for command in (["rewrite", model, "-o", tmp_path / "out.onnx"], ["verify", model, model], ["bench", model]):
        assert_refused([*command, "--inputs", tmp_path / "wrong.npz"], "input 'x'. It holds 'X'", tmp_path)
        assert_refused([*command, "--inputs", tmp_path / "none.npz"], "No such file", tmp_path)
        assert_refused([*command, "--inputs", model], "not a sound .npz", tmp_path)


@pytest.mark.parametrize("entry", [["-m", "ort_ops.cli", "rewrite"], ["tools/build_graph.py"]], ids=" ".join)
def test_the_entry_points_rewrite(model, entry):
    out = model.with_name("out.onnx")

    subprocess.run([sys.executable, *entry, model, "-o", out, "--select", "all", "--no-verify"], cwd=ROOT, check=True)

    assert "ort_ops" in {node.domain for node in onnx.load(out).graph.node}
