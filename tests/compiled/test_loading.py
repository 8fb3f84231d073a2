"""Where a compiled folder loads, and where it is refused."""

import shutil

import numpy as np
import pytest

import ort_ops
from ort_ops.compiled.archive import VERSION, sealed
from tests.support import compiled, engines, models, old_runtime, user_ops


@pytest.fixture
def folder(sample_folder, tmp_path):
    return compiled.for_emulator(sample_folder, tmp_path / "copy")


@pytest.fixture(scope="module")
def other_folder(tmp_path_factory):
    """Of the same graph, with other weights."""
    compiled.compiled(compiled.sample(seed=1), folder := tmp_path_factory.mktemp("compiled") / "other")
    return compiled.for_emulator(folder, folder.with_name("emulated"))


def assert_runs_kernels(session, seed=0):
    before = engines.counts()
    compiled.assert_runs_the_sample(session.run, seed)
    assert engines.counts(before).direct


def test_without_the_library_the_bodies_give_the_results(stock, sample_folder):
    compiled.assert_runs_the_sample(lambda _, feeds: stock(sample_folder / "model.onnx", feeds))


@pytest.mark.parametrize("names", [{b"libcuda.so.1\0": b"libnone.so.1\0"}, compiled.NAMES])
def test_with_no_driver_or_no_gpu_the_bodies_do_too(names, sample_folder, tmp_path):
    with compiled.card(devices=0) as card:
        session = compiled.session_of(compiled.for_emulator(sample_folder, tmp_path / "copy", names))
        compiled.assert_runs_the_sample(session.run)
        assert not card.cubins


def test_the_cpu_provider_beside_a_gpu_is_refused_with_the_remedy(sample_folder, tmp_path):
    folder = compiled.for_emulator(sample_folder, tmp_path / "copy", dict([next(iter(compiled.NAMES.items()))]))
    with pytest.raises(Exception, match=r"compiled for CUDA.*or load the model without libort_ops\.so"):
        compiled.session_of(folder)


def test_the_library_runs_on_an_old_onnx_runtime(folder):
    if not (old_runtime.FOLDER / "onnxruntime").is_dir():
        pytest.skip(f"{old_runtime.FOLDER} holds no old ONNX Runtime: run `make old-ort`")
    assert_runs_kernels(compiled.session_of(folder))  # It builds those that run.
    with old_runtime.started(compiled.environment()) as run:
        model, library = folder / "model.onnx", folder / "libort_ops.so"
        compiled.assert_runs_the_sample(lambda _, feeds: run(model, feeds, library=library))
        with pytest.raises(RuntimeError, match=r"in its Add step, shapes \(3, 8\) and \(5, 8\)"):
            run(model, compiled.sample_feeds(3, 5), library=library)


def test_folders_and_pythons_own_library_share_a_process_and_its_options(folder, other_folder):
    options = models.quiet_options()
    ort_ops.register(options)
    sessions = [compiled.session_of(each, options=options) for each in (folder, other_folder)]
    for seed, session in enumerate(sessions):
        assert_runs_kernels(session, seed)


def test_a_folder_can_be_moved_and_replaced_under_a_process_that_has_loaded_it(folder, other_folder, tmp_path):
    first = compiled.session_of(folder)
    moved = folder.rename(tmp_path / "moved")
    assert_runs_kernels(compiled.session_of(moved))
    shutil.copytree(other_folder, folder)
    assert_runs_kernels(compiled.session_of(folder), seed=1)
    assert_runs_kernels(compiled.session_of(moved))
    assert_runs_kernels(first)


@pytest.mark.parametrize(
    ("properties", "kind"),
    [
        ({"architecture": 90, "version": 13000}, "cubins"),
        ({"architecture": 120, "shared_bytes": 99 << 10}, "ptxs"),
        ({"architecture": 100}, "ptxs"),
    ],
)
def test_a_card_gets_cubins_or_else_ptx(properties, kind, folder):
    with compiled.card(**properties) as card:
        compiled.session_of(folder)
        assert getattr(card, kind) == card.cubins + card.ptxs > 0


def test_ptx_for_an_older_card_runs_with_no_launch_overlapping_another(tmp_path):
    model = user_ops.model_of("g (float[3] x) => (float[3] y) { a = test.Affine(x)  y = test.Affine(a) }")
    for architecture, overlaps in [("sm_80", False), ("sm_90", True)]:
        compiled.compiled(model, tmp_path / architecture, architectures=[architecture])
        with compiled.card(architecture=100) as card:
            session = compiled.session_on("emulator", tmp_path / architecture)
            assert session.run(None, {"x": np.float32([1, 2, 3])})[0].tolist() == [4, 8, 12]
            assert card.ptxs and bool(card.overlapping) == overlaps


def test_each_kernel_of_a_node_but_its_first_overlaps_the_one_before(tmp_path):
    model = models.parse("g (bool[n, m] x) => (int64[2, k] y) { y = NonZero(x) }")
    compiled.compiled(model, tmp_path / "folder")
    session = compiled.session_on("emulator", tmp_path / "folder")
    for rows, launches in [(3, 2), (300, 3)]:  # Only a large mask needs a scan.
        x = np.arange(rows * 100).reshape(rows, 100) % 7 == 0
        with compiled.card() as card:
            before = engines.counts()
            models.assert_same(session.run(None, {"x": x}), [np.array(x.nonzero())])
            assert (engines.counts(before).direct, card.overlapping) == (launches, launches - 1)


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"architecture": 86}, "no code for GPU 0, which is sm_86. Run `ort-ops compile` with --arch sm_86"),
        ({"version": 11080}, r"compiled by CUDA 1\d\.\d+, and the NVIDIA driver supports 11\.8"),
    ],
)
def test_a_card_or_a_driver_that_it_has_no_code_for_is_refused(properties, message, folder):
    with compiled.card(**properties), pytest.raises(Exception, match=message):
        compiled.session_of(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda runtime, content: runtime, "holds no compiled model"),
        (lambda runtime, content: sealed(runtime, content)[:-100], "holds no compiled model"),
        (lambda runtime, content: sealed(runtime, content).replace(b"Engine_0", b"Engine_9"), "it is damaged"),
        (lambda runtime, content: sealed(runtime, content).replace(b"nvidia-smi", b"nvidia-sma"), "it is damaged"),
        (lambda runtime, content: sealed(runtime, content, VERSION + 1), "its format is newer"),
        (lambda runtime, content: sealed(runtime, content[:-64]), "ends early|out of range"),
        (lambda runtime, content: sealed(runtime, content + bytes(8)), "goes on after its end"),
    ],
)
def test_a_damaged_or_newer_library_is_refused(damage, message, folder):
    runtime, content, _ = compiled.split_library(folder)
    (folder / "libort_ops.so").write_bytes(damage(runtime, content))
    with pytest.raises(Exception, match=rf"cannot use .*libort_ops\.so'.*({message})"):
        compiled.session_of(folder)


def test_a_model_that_the_library_was_not_compiled_with_is_refused(folder, other_folder):
    shutil.copy(other_folder / "model.onnx", folder)
    with pytest.raises(Exception, match="is not the one that it was compiled with"):
        compiled.session_of(folder)


def test_a_norm_that_was_spelled_out_runs_from_its_body(stock, tmp_path):
    text = """g (float[2, 4] x, float[4] gain) => (float[2, 4] y) <float two = {2}, float tiny = {1e-6}> {
      squares = Pow(x, two)
      mean = ReduceMean<axes = [-1]>(squares)
      spread = Add(mean, tiny)
      root = Sqrt(spread)
      unit = Div(x, root)
      scaled = Mul(unit, gain)
      y = Neg(scaled) }"""
    model, feeds = models.parse(text, opset=14), {"x": engines.noise(2, 4), "gain": engines.noise(4)}
    compiled.compiled(model, tmp_path / "out")
    assert b"SimplifiedLayerNormalization" in (tmp_path / "out/model.onnx").read_bytes()
    engines.assert_close(stock(tmp_path / "out/model.onnx", feeds), stock(model, feeds))


@pytest.mark.parametrize("rows", [4096, 70_000])
def test_other_weights_are_refused_whether_they_are_read_whole_or_sampled(rows, tmp_path):
    table = np.zeros((rows, 64), np.float32)
    model = engines.model_of("g (int64[2] x) => (float[2, 64] y) { a = Gather(w, x)  y = Neg(a) }", w=table)
    compiled.compiled(model, tmp_path / "out")
    folder = compiled.for_emulator(tmp_path / "out", tmp_path / "copy")
    compiled.session_of(folder)
    changed = table.copy()
    changed[rows // 2 :: 50, 0] = 1
    for weights in (changed, table[:-1]):
        weights.tofile(folder / "model.onnx.data")
        with pytest.raises(Exception, match="the weights beside it are damaged"):
            compiled.session_of(folder)
