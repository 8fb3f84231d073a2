"""`--import` defines a user's operators for every command."""

import sys

import onnx
import pytest

from tests.support import models
from tests.support.command import ort_ops_command as run

SOURCE = """
import numpy as np
import ort_ops
from {domain}_neighbour import FACTOR

print("imported")


@ort_ops.custom_op("{domain}::Whole", outputs=lambda x: [(x.shape, np.dtype("int32"))])
def whole(x, out):
    out[...] = x * FACTOR
"""


@pytest.fixture
def project(tmp_path, monkeypatch, request):
    """A folder with a model and the code of its operator, in a domain that no other test has defined."""
    domain = "imported_" + "".join(filter(str.isalnum, request.node.name))
    (tmp_path / f"{domain}.py").write_text(SOURCE.format(domain=domain))
    (tmp_path / f"{domain}_neighbour.py").write_text("FACTOR = 10")
    text = f"g (float[n, 512] x) => (float[n, 512] y) {{ w = {domain}.Whole(x) f = Cast<to = 1>(w) y = Exp(f) }}"
    onnx.save(models.parse(text, imports=f', "{domain}" : 1'), tmp_path / "in.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return domain


@pytest.mark.parametrize("command", [["verify", "in.onnx"], ["bench"]], ids=" ".join)
def test_an_operator_that_is_not_defined_is_named(project, command):
    done = run(*command, "in.onnx")

    assert done.status == 2 and f"operator {project}:Whole is not defined" in done.err and "--import" in done.err


def test_a_file_serves_rewrite_its_check_verify_and_restore(project):
    imports = "--import", f"{project}.py", "--json"

    report = run("rewrite", "in.onnx", "-o", "out.onnx", *imports).json()

    assert (report["user_nodes"], report["check"]["status"]) == (["w"], "agrees")
    assert run("verify", "in.onnx", "out.onnx", *imports, "--device", "cpu").json()["agree"]
    assert run("restore", "out.onnx", "-o", "back.onnx", *imports).status == 0


def test_a_module_serves_inspect_and_bench(project):
    imports = "--import", project, "--json"

    assert run("inspect", "in.onnx", *imports).json()["user_nodes"] == ["w"]
    profile = run("bench", "in.onnx", "--rounds", 1, "--device", "cpu", *imports).json()["profile"]
    assert [(row["stock_nodes"], row["rewritten_nodes"]) for row in profile if row["operator"] == "Whole"] == [(1, 1)]


@pytest.mark.parametrize(
    ("name", "words"),
    [("none.py", "no file 'none.py'"), ("none", "No module named 'none'"), ("bad.py", "on line 2: ZeroDivisionError")],
)
def test_a_failed_import_gets_one_line(project, tmp_path, name, words):
    (tmp_path / "bad.py").write_text("\n1 / 0")

    for _ in range(2):
        done = run("inspect", "in.onnx", "--import", name)
        assert (done.status, done.err.count("\n")) == (2, 1) and words in done.err
