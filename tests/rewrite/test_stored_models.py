"""Files that this release wrote, which every later one must load. Never regenerate them: add new ones."""

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.errors import NewerFormat
from tests.support import models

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


@pytest.mark.parametrize(("op_type", "route"), STORED)
def test_a_version_1_file_runs_and_restores(op_type, route, device):
    path = FOLDER / f"{op_type}.{route}.v1.onnx"
    model = onnx.load(path)
    assert models.ours(model) == [op_type]
    for plain in (model, ort_ops.restore(path)):
        models.assert_same(models.plain_session(plain).run(None, {"x": X}), EXPECTED[op_type])
    # Without the standard body, only our kernel can give the result.
    del model.functions[:]
    models.assert_same(models.Library(device).run(model, {"x": X}), EXPECTED[op_type])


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
