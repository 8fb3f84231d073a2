"""Reading and writing: external data, links, damaged input, and outputs that are whole or absent."""

import os

import onnx
import pytest

import ort_ops
from ort_ops.errors import FileError, InvalidModel
from ort_ops.storage import files
from tests.support import models, stored_weights


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_runs(path):
    onnx.checker.check_model(path, full_check=True)
    models.assert_same(models.Library("cpu").run(path, stored_weights.FEEDS), stored_weights.EXPECTED)


def test_an_output_beside_the_source_shares_its_data(tmp_path):
    source = stored_weights.write(tmp_path)
    before = contents(tmp_path)
    result = ort_ops.rewrite(source, select="all")
    assert result.model.ByteSize() < stored_weights.WEIGHTS.nbytes
    assert result.save(tmp_path / "out.onnx") == [tmp_path / "out.onnx"]
    assert contents(tmp_path).items() > before.items()
    assert_runs(tmp_path / "out.onnx")


@pytest.mark.parametrize("write", [stored_weights.write, stored_weights.write_as_hub_cache])
def test_an_output_elsewhere_gets_its_own_data_which_is_never_appended_to(tmp_path, write):
    source = write(tmp_path / "source")
    before = contents(tmp_path / "source")
    output = tmp_path / "déjà vu" / "mod èle.onnx"
    output.parent.mkdir()
    result, heard = ort_ops.rewrite(source, select="all"), []
    for _ in range(2):
        written = result.save(output, lambda *progress: heard.append(progress))
    size = stored_weights.WEIGHTS.nbytes
    assert sorted(output.parent.iterdir()) == written
    assert (written[1].stat().st_size, heard[-1]) == (size, (size, size))
    assert contents(tmp_path / "source") == before
    assert_runs(output)


def test_an_output_beside_links_gets_real_data(tmp_path):
    source = stored_weights.write_as_hub_cache(tmp_path)
    assert len(ort_ops.rewrite(source, select="all").save(source.with_name("out.onnx"))) == 2
    assert_runs(source.with_name("out.onnx"))


def test_a_restored_model_is_saved_like_a_rewritten_one(tmp_path):
    (rewritten,) = ort_ops.rewrite(stored_weights.write(tmp_path / "a"), select="all").save(tmp_path / "a" / "r.onnx")
    files.save(ort_ops.restore(rewritten), tmp_path / "back.onnx", source=rewritten)
    assert models.ours(onnx.load(tmp_path / "back.onnx")) == []


@pytest.mark.parametrize("location", ["../outside.bin", "link.bin", "{folder}/outside.bin"])
def test_data_outside_the_models_folder_is_refused(tmp_path, location):
    source = stored_weights.write(tmp_path / "source", location.format(folder=tmp_path))
    (tmp_path / "source" / "weights.bin").rename(tmp_path / "outside.bin")
    (tmp_path / "source" / "link.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(FileError, match="outside the model's folder"):
        ort_ops.rewrite(source)


def test_a_location_never_names_a_file_to_write(tmp_path):
    source = stored_weights.write(tmp_path / "source", "../source/weights.bin")
    before = contents(tmp_path)
    (tmp_path / "deep" / "out").mkdir(parents=True)
    written = ort_ops.rewrite(source).save(tmp_path / "deep" / "out" / "m.onnx")
    assert [path.name for path in written] == ["m.onnx", "m.onnx.data"]
    assert contents(tmp_path) == before | contents(tmp_path / "deep" / "out")
    assert_runs(written[0])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.onnx", None, "No such file"),
        ("model.onnx", lambda content: b"", "is empty"),
        ("model.onnx", lambda content: content[: len(content) // 2], "cut off"),
        ("model.onnx", lambda content: content[:2], "cut off"),
        ("model.onnx", lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("weights.bin", None, "'weights.bin'.* is missing"),
        ("weights.bin", lambda content: content[:-1], "'weights.bin'.* is cut off"),
        ("weights.bin", lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_source_is_named(tmp_path, name, damage, message):
    source, file = stored_weights.write(tmp_path), tmp_path / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    with pytest.raises((FileError, InvalidModel), match=message):
        ort_ops.rewrite(source)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("model.onnx", "is the input"),
        ("link.onnx", "is the input"),
        ("weights.bin", "is the input or its data"),
        ("absent/out.onnx", "Cannot write"),
        (".", "is a folder"),
    ],
)
def test_a_bad_output_is_refused_and_nothing_is_written(tmp_path, output, message):
    result = ort_ops.rewrite(stored_weights.write(tmp_path))
    (tmp_path / "link.onnx").symlink_to("model.onnx")
    before = contents(tmp_path)
    with pytest.raises(FileError, match=message):
        result.save(tmp_path / output)
    assert contents(tmp_path) == before


def test_an_output_that_is_no_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileError, match="is a device or a pipe"):
        ort_ops.rewrite(stored_weights.write(tmp_path)).save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_an_interrupted_save_leaves_the_earlier_output(tmp_path):
    result = ort_ops.rewrite(stored_weights.write(tmp_path / "source"))
    result.save(tmp_path / "out.onnx")
    before = contents(tmp_path)

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        result.save(tmp_path / "out.onnx", interrupt)
    assert contents(tmp_path) == before


def test_a_proto_without_its_external_data_is_rewritten_but_not_saved(tmp_path):
    result = ort_ops.rewrite(onnx.load(stored_weights.write(tmp_path), load_external_data=False), select="all")
    assert models.ours(result.model) == ["Tile", "Cast", "OneHot"]
    with pytest.raises(FileError, match="Pass the model's path"):
        result.save(tmp_path / "out.onnx")
