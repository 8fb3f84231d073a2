"""A damaged file gets one of our errors or an answer, and never a traceback."""

import contextlib
import io
import random
import zipfile

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.errors import InvalidModel, OrtOpsError
from tests.support import models
from tests.support.command import ort_ops_command

STORED = sorted((models.DATA / "stored").glob("*.onnx"))
TEXT = "g (float[2] xxxx) => (int32[4] y) <int64[1] r = {2}> { [tile] t = Tile(xxxx, r) y = Cast<to = 6>(t) }"


def with_an_entry_dropped_or_repeated(seed):
    chance = random.Random(seed)
    model = onnx.load(chance.choice(STORED))
    holders = [*model.graph.node, *model.functions, *(node for each in model.functions for node in each.node)]
    lists = [model.opset_import, *(field for each in holders for field in (each.input, each.output, each.attribute))]
    entries = chance.choice([each for each in lists if each])
    if chance.random() < 0.5:
        del entries[chance.randrange(len(entries)) :]
    else:
        entries.append(chance.choice(entries))
    return model


def test_a_damaged_stored_file_is_read_or_refused():
    refused = 0
    for seed in range(200):
        model = with_an_entry_dropped_or_repeated(seed)
        with contextlib.suppress(OrtOpsError):
            ort_ops.rewrite(model, "extensions", "all")
        try:
            ort_ops.restore(model)
        except OrtOpsError:
            refused += 1
    assert 0 < refused < 200


@pytest.mark.parametrize("fault", [KeyError, TypeError, ValueError])
def test_a_fault_of_ours_is_not_called_damage(monkeypatch, fault):
    def broken(*given):
        raise fault("ours")

    # ONNX's checker would refuse the order of these nodes and the output's lack of a shape. ONNX Runtime does not.
    model = models.parse("g (float[2] x) => (int32[] y) { y = Cast<to = 6>(t)  t = Neg(x) }")
    rewritten = ort_ops.rewrite(model, select="all").model
    monkeypatch.setattr("ort_ops.graph.editing.splice", broken)
    for call in (lambda: ort_ops.rewrite(model, select="all"), lambda: ort_ops.restore(rewritten)):
        with pytest.raises(fault, match="ours") as raised:
            call()
        assert not isinstance(raised.value, OrtOpsError)


def test_a_value_that_nothing_defines_is_named():
    function = '<domain: "local", opset_import: ["" : 18]> F (a) => (b) { c = Neg(a) }'
    model = models.parse("g (float[2] x) => (float[2] y) { y = local.F(x) }" + function, imports=', "local" : 1')
    with pytest.raises(InvalidModel, match="'b'"):
        ort_ops.rewrite(model)


def with_too_few_values():
    model = models.parse(TEXT)
    model.graph.initializer[0].dims[:] = [5]
    return model.SerializeToString()


def with_a_size_past_any_float():
    model = models.parse(TEXT)
    tensor = model.graph.initializer[0]
    tensor.dims[:], tensor.data_location = [2**62] * 20, onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights")
    return model.SerializeToString()


def with_no_utf8(name):
    return models.parse(TEXT).SerializeToString().replace(name, b"\xff\xfe\xfd\xfc")


@pytest.mark.parametrize(
    "content",
    [with_too_few_values(), with_a_size_past_any_float(), with_no_utf8(b"tile"), with_no_utf8(b"xxxx")],
    ids=["values", "size", "node name", "input name"],
)
def test_damage_is_an_invalid_model(content, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InvalidModel):
        ort_ops.rewrite(tmp_path / "model.onnx", select="all")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_no_utf8(b"xxxx"), "is not UTF-8"),
        (models.parse(TEXT.replace("float[2]", f"float[{'1,' * 70}2]")).SerializeToString(), "too large to generate"),
    ],
    ids=["name", "rank"],
)
def test_an_input_that_cannot_be_fed_is_named(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    run = ort_ops_command("bench", tmp_path / "model.onnx", "--json")
    assert run.status == 2 and message in run.err


def test_an_array_whose_size_overflows_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**70,)})
    with zipfile.ZipFile(tmp_path / "inputs.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    run = ort_ops_command("inspect", STORED[0], "--inputs", tmp_path / "inputs.npz")
    assert run.status == 2 and "is not a sound .npz file" in run.err
