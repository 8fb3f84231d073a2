"""Real paddle2onnx exports give Paddle's outputs, the invalid ones after `repair`."""

import numpy as np
import onnx
import pytest

import ort_ops
from tests.support import models

FOLDER = models.DATA / "paddle2onnx"
EXPORTS = sorted(FOLDER.glob("*.onnx"))
BROKEN = [path for path in EXPORTS if ".broken." in path.name]


def recordings(path):
    """Each (feeds, Paddle's outputs) of an export."""
    stem = path.name.split(".")[0]
    files = [FOLDER / f"{stem}.npz", *FOLDER.glob(f"{stem}.*.npz")]
    for arrays in (dict(np.load(file)) for file in files):
        feeds = {name: array for name, array in arrays.items() if name.startswith("x")}
        yield feeds, [arrays[f"out{index}"] for index in range(len(arrays) - len(feeds))]


def check(session, path):
    for feeds, expected in recordings(path):
        outputs = session.run(None, feeds)
        assert len(outputs) == len(expected)
        for got, wanted in zip(outputs, expected, strict=True):
            # The detection models also do float arithmetic, which ONNX Runtime rounds differently from Paddle.
            if path.name.startswith("detect") and wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, strict=True)
            else:
                models.assert_same([got], [wanted])


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_exports_give_paddles_outputs(path, route, device):
    result = ort_ops.rewrite(path, target=route, select="all", repair=path in BROKEN)
    assert not result.report.declined
    assert bool(result.report.repaired) == (path in BROKEN)
    check(models.Library(device).session(result.model), path)


@pytest.mark.parametrize("path", BROKEN, ids=lambda path: path.stem)
def test_a_repaired_model_is_valid_and_runs_without_the_library(path, route):
    repaired = ort_ops.rewrite(path, target=route, repair=True).model
    for model in (repaired, ort_ops.restore(repaired)):
        onnx.checker.check_model(model, full_check=True)
        check(models.plain_session(model), path)


@pytest.mark.parametrize("path", BROKEN, ids=lambda path: path.stem)
def test_without_repair_the_error_points_to_it(path, route):
    result = ort_ops.rewrite(path, target=route, select="all")
    assert "--repair" in str(result.report)
    with pytest.raises(Exception, match="repair"):
        check(models.Library("cpu").session(result.model), path)


@pytest.mark.parametrize("path", BROKEN, ids=lambda path: path.stem)
def test_the_session_repairs_or_points_to_it(path, providers):
    check(ort_ops.InferenceSession(path, models.quiet_options(), providers, repair=True), path)
    with pytest.raises(Exception, match="repair"):
        check(ort_ops.InferenceSession(path, models.quiet_options(), providers), path)


def test_repair_leaves_valid_nodes_and_other_faults_alone():
    text = """g (float[2,3] x) => (float[A,B] y, float[C,D] z) <int64[2] fits = {2, 1}, int64[1] short = {2}> {
        y = Tile(x, fits)
        z = Tile(x, short)
    }"""
    assert not ort_ops.rewrite(models.parse(text), select="all", repair=True).report.repaired
