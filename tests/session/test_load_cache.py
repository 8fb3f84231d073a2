"""A second load starts on what the first one kept, and never on anything stale."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import ort_ops
from ort_ops import release
from ort_ops.cuda import compiler, driver, nvrtc, preparation
from ort_ops.errors import InvalidInput, InvalidModel
from ort_ops.session import loading
from ort_ops.session.caching import cache_key, fingerprints, load_cache
from ort_ops.storage import raw_proto
from tests.support import emulator, models, stored_weights
from tests.support.releases import since

STEPS = "cuda's steps on the cpu"
only_steps = pytest.mark.parametrize("setting", [STEPS])
SIZE = 20_000
W = np.arange(SIZE, dtype=np.float32)
FEEDS = {"x": np.zeros((1, SIZE), np.float32)}
# The optimiser keeps `w`, and folds `u` into a new weight. `k` becomes a constant of the region.
TEXT = f"""g (float[n,{SIZE}] x) => (float[n,{SIZE}] y) <float[1] k = {{1}}> {{
    v = Neg(u) s = Add(x, w) t = Sub(s, v) a = Abs(t) y = Mul(a, k)
}}"""


def write(folder, w=W, u=W, external=True):
    """y = w + u, for x = 0."""
    model = models.parse(TEXT)
    model.graph.initializer.extend([onnx.numpy_helper.from_array(u, "u"), onnx.numpy_helper.from_array(w, "w")])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "m.data").unlink(missing_ok=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=external, location="m.data")
    return folder / "m.onnx"


def overwrite(path, offset, content):
    """In place, and with the old time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


class Loads:
    def __init__(self, folder, providers):
        self.folder, self.providers, self.rewrites = folder, providers, 0

    def __call__(self, source, options=None, providers=None, **keywords):
        """Returns whether the cache served it, and keeps the session."""
        before, threads = self.rewrites, set(threading.enumerate())
        self.session = ort_ops.InferenceSession(source, options, providers or self.providers, **keywords)
        for writer in set(threading.enumerate()) - threads:
            writer.join()
        return self.rewrites == before

    def y(self):
        return self.session.run(None, FEEDS)[0][0]

    def files(self, kind=""):
        return sorted(self.folder.glob(f"models/*{kind}"))


@pytest.fixture
def hits(tmp_path, monkeypatch, providers, setting):
    emulator.gpu()  # It is built in the cache that all tests share.
    loads, prepare = Loads(tmp_path / "cache", providers), loading.prepare

    def counted(*given):
        loads.rewrites += 1
        return prepare(*given)

    monkeypatch.setenv("ORT_OPS_CACHE_DIR", str(loads.folder))
    monkeypatch.delenv("ORT_OPS_LOAD_CACHE_BYTES", raising=False)
    monkeypatch.setattr(loading, "prepare", counted)
    monkeypatch.setattr(release, "digest", lambda: "these sources")
    if setting == STEPS:
        monkeypatch.setattr(driver, "gpu", lambda ordinal: emulator.gpu())
    return loads


@pytest.fixture(params=["small", "large"])
def file_size(request, monkeypatch):
    """Large files are sampled, known by their identity, and written about on another thread."""
    if request.param == "large":
        for name, value in (("SMALL_BYTES", 1000), ("_SETTLED_NS", 0), ("_SAMPLES", 2), ("_SAMPLE_BYTES", 16)):
            monkeypatch.setattr(fingerprints, name, value)
        monkeypatch.setattr(fingerprints, "_WRITTEN_OUT_NS", 0)


@pytest.mark.parametrize("form", ["external", "inline", "bytes"])
def test_the_second_load_is_like_the_first(tmp_path, hits, file_size, form):
    path = write(tmp_path, external=form == "external")
    source = path.read_bytes() if form == "bytes" else path
    assert not hits(source)
    first = hits.session
    assert hits(source)
    assert hits.session.report == first.report
    assert [str(value) for value in hits.session.get_inputs()] == [str(value) for value in first.get_inputs()]
    assert hits.session.get_session_options().graph_optimization_level.name == "ORT_ENABLE_ALL"
    np.testing.assert_array_equal(hits.y(), 2 * W)


@pytest.mark.parametrize("layout", [stored_weights.write, stored_weights.write_as_hub_cache])
def test_a_moved_model_and_cache_still_hit(tmp_path, hits, file_size, layout, monkeypatch):
    path = layout(tmp_path / "built")
    assert not hits(path)
    for old, new in ((tmp_path / "built", tmp_path / "image"), (hits.folder, tmp_path / "baked")):
        shutil.copytree(old, new, symlinks=True)
        shutil.rmtree(old)
    monkeypatch.setenv("ORT_OPS_CACHE_DIR", str(tmp_path / "baked"))
    assert hits(tmp_path / "image" / path.relative_to(tmp_path / "built"))
    models.assert_same(hits.session.run(None, stored_weights.FEEDS), stored_weights.EXPECTED)


@pytest.mark.parametrize("setting", [STEPS, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["external", "inline", "bytes"])
def test_an_entry_holds_no_weights(tmp_path, hits, form):
    path = write(tmp_path, external=form == "external")
    hits(path.read_bytes() if form == "bytes" else path)
    (entry,) = (file.read_bytes() for file in hits.files())
    assert hits.session.report.regions and W[-99:].tobytes() not in entry and (-W[-99:]).tobytes() not in entry


@pytest.mark.parametrize("external", [True, False])
def test_one_changed_weight_is_seen_at_the_same_size_and_time(tmp_path, hits, file_size, external):
    path = write(tmp_path, external=external)
    data = tmp_path / "m.data" if external else path
    assert (hits(path), hits(path)) == (False, True)
    overwrite(data, data.read_bytes().index(W.tobytes()) + 4 * 777, np.float32(0).tobytes())
    assert (hits(path), hits(path)) == (False, True)
    np.testing.assert_array_equal(hits.y(), np.where(W == 777, 777, 2 * W))


@only_steps
@pytest.mark.parametrize("moment", ["rewrite", "start"])
def test_weights_that_change_during_a_load_leave_nothing_stale(tmp_path, hits, file_size, monkeypatch, moment):
    path, real = write(tmp_path), {"rewrite": load_cache.Slot.write, "start": load_cache.Slot.still_holds}[moment]
    if moment == "start":
        hits(path)

    def late(*given):
        overwrite(tmp_path / "m.data", 4 * 777, np.float32(0).tobytes())
        return real(*given)

    monkeypatch.setattr(load_cache.Slot, real.__name__, late)
    assert not hits(path)
    monkeypatch.setattr(load_cache.Slot, real.__name__, real)
    hits(path)
    assert hits.y()[777] == 777


@only_steps
@pytest.mark.parametrize("file_size", ["large"], indirect=True)
@pytest.mark.parametrize("place", [None, "/dev/shm"], ids=["disk", "tmpfs"])
@pytest.mark.parametrize("moment", ["between loads", "after the rewrite"])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_weight_that_is_changed_through_an_open_mapping_is_seen(hits, file_size, monkeypatch, place, moment, is_new):
    monkeypatch.setattr(fingerprints, "_WRITTEN_OUT_NS", is_new * 10**12)
    with tempfile.TemporaryDirectory(dir=place) as folder:
        path, real = write(Path(folder)), load_cache.Slot.write
        u = np.memmap(Path(folder, "m.data"), np.float32)
        u[777] = 1  # Its page is dirty now, and Linux takes no note of another write.

        def change():
            time.sleep(0.02)  # A tick of the file system's clock, since nothing waits for the file to settle here.
            u[777] = 5

        if moment == "after the rewrite":
            monkeypatch.setattr(load_cache.Slot, "write", lambda *given: (change(), real(*given)))
            hits(path)
        else:
            assert (hits(path), hits(path)) == (False, True)
            change()
        assert (hits(path), hits.y()[777]) == (False, 782)


@only_steps
@pytest.mark.parametrize("file_size", ["large"], indirect=True)
def test_no_load_waits_for_a_new_file_to_reach_the_disk(tmp_path, hits, file_size, monkeypatch):
    waited = []
    monkeypatch.setattr(fingerprints, "_WRITTEN_OUT_NS", 10**12)
    monkeypatch.setattr(fingerprints, "_file_system", lambda path: fingerprints._TIMED_FILE_SYSTEMS[0])
    monkeypatch.setattr(os, "fdatasync", lambda file: waited.append(threading.current_thread()))
    path = write(tmp_path)
    assert not hits(path)
    assert waited and threading.current_thread() not in waited
    monkeypatch.setattr(
        fingerprints.Content, "_read_digest", lambda self, threads: pytest.fail(f"{self.source} is read")
    )
    fingerprints.Content(path.with_suffix(".data")).digest()


def test_a_file_is_known_by_its_identity_only_once_it_has_settled(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_OPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fingerprints, "SMALL_BYTES", 1000)
    monkeypatch.setattr(fingerprints, "_file_system", lambda path: fingerprints._TIMED_FILE_SYSTEMS[0])
    path, reads, read = tmp_path / "file", [], fingerprints.Content._read_digest
    path.write_bytes(W.tobytes())
    monkeypatch.setattr(fingerprints.Content, "_read_digest", lambda *given: reads.append(1) or read(*given))
    digests = {fingerprints.Content(path).digest() for _ in range(2)}
    assert len(reads) == 2
    monkeypatch.setattr(fingerprints, "_WRITTEN_OUT_NS", 0)
    digests |= {fingerprints.Content(path).digest() for _ in range(3)}
    assert (len(reads), digests) == (3, {fingerprints.Content(W.tobytes()).digest(threads=1)})


def options_with(**changes):
    options = onnxruntime.SessionOptions()
    for name, value in changes.items():
        getattr(options, name)(*value) if isinstance(value, tuple) else setattr(options, name, value)
    return options


@pytest.mark.parametrize(
    "changes",
    [
        {"graph_optimization_level": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC},
        {"add_session_config_entry": ("a.key.of.a.later.release", "1")},
        {"add_free_dimension_override_by_name": ("n", 1)},
    ],
    ids=lambda changes: next(iter(changes)),
)
@since("1.23")
def test_other_options_have_an_entry_of_their_own(tmp_path, hits, changes):
    path = write(tmp_path)
    assert (hits(path, options_with()), hits(path, options_with(**changes))) == (False, False)
    assert hits(path, options_with(**changes))
    assert hits.session.get_inputs()[0].shape[0] == (1 if "add_free_dimension_override_by_name" in changes else "n")
    assert hits(path, options_with(logid="mine", intra_op_num_threads=1))
    assert hits.session.get_inputs()[0].shape[0] == "n"


@only_steps
def test_whatever_else_a_rewrite_depends_on_is_in_the_key(tmp_path, hits, monkeypatch):
    path = write(tmp_path)
    requests = [
        {},
        {"select": "all"},
        {"repair": True},
        {"keep": ["Abs"]},
        {"sizes": {"n": 1}},
        {"example_inputs": FEEDS},
        {"example_inputs": {"x": np.zeros((2, SIZE))}},
        {"disabled_optimizers": ["ConstantFolding"]},
        {"providers": [(models.CPU[0], {"some_option": "1"})]},
    ]
    assert [hits(path, **each) for each in requests * 2] == [False] * len(requests) + [True] * len(requests)
    changes = [
        lambda: monkeypatch.setattr(release, "digest", lambda: "other sources"),
        lambda: monkeypatch.setattr(onnxruntime, "__version__", "9.9"),
        lambda: monkeypatch.setattr(nvrtc, "version", lambda: (99, 0)),
        lambda: monkeypatch.setattr(emulator.gpu(), "card", emulator.gpu().card._replace(multiprocessors=1)),
        lambda: monkeypatch.setenv("ORT_SOME_SWITCH", "1"),
        lambda: ort_ops.custom_op("test::Unseen", outputs=lambda x: [(x.shape, x.dtype)])(lambda x, out: None),
    ]
    for change in changes:
        change()
        assert (hits(path), hits(path)) == (False, True)


@since("1.23")
@only_steps
def test_a_profiled_session_has_an_entry_of_its_own(tmp_path, hits):
    """Its stages are nodes of their own."""
    path, profiled = write(tmp_path), options_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    assert (hits(path, options_with()), hits(path, profiled), hits(path, profiled)) == (False, False, True)


def test_the_digest_of_the_sources_follows_them(tmp_path, monkeypatch):
    monkeypatch.setattr(release, "__file__", str(tmp_path / "release.py"))
    monkeypatch.setattr(release, "_IMPORTED_NS", 1 << 62)
    digests = set()
    for text in ("1", "2"):
        (tmp_path / "kernel.cuh").write_text(text)
        digests.add(release.digest())
    monkeypatch.setattr(release, "_IMPORTED_NS", 0)
    assert (len(digests - {None}), release.digest()) == (2, None)


@pytest.mark.parametrize(("method", "name"), [("add_initializer", "k"), ("add_external_initializers", "u")])
@since("1.23")
def test_initializers_from_the_options_are_neither_kept_nor_ignored(tmp_path, hits, setting, method, name):
    path, array = write(tmp_path), np.float32([2]) if name == "k" else 3 * W
    value = onnxruntime.OrtValue.ortvalue_from_numpy(array)
    given = options_with(**{method: (name, value) if name == "k" else ([name], [value])})
    with_given = (
        2 if (setting, name) == ("cuda", "k") else 4
    )  # As in stock, a GPU's weight is not shared from the host.
    for options, factor in ((given, with_given), (options_with(), 2), (given, with_given)):
        assert not hits(path, options)
        np.testing.assert_array_equal(hits.y(), factor * W)
    assert hits(path, options_with())


def test_names_that_are_not_utf8_do_no_harm(hits):
    model = models.parse(
        "g (float[2] x) => (int32[2] y) <float[2] name = {1, 1}> { s = Add(x, name) [name] y = Cast<to = 6>(s) }"
    )
    content = model.SerializeToString().replace(b"name", b"\xff\xfe\xfd\xfc")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            hits(content, models.quiet_options())
            assert hits.session.run(None, {"x": np.float32([1, 2])})[0].tolist() == [2, 3]


def test_a_model_with_a_users_operator_is_not_kept(hits):
    ort_ops.custom_op("test::Kept", outputs=lambda x: [(x.shape, x.dtype)])(lambda x, out: None)
    model = models.parse("g (float[2] x) => (float[2] y) { y = test.Kept(x) }", imports=', "test" : 1')
    assert (hits(model.SerializeToString()), hits.files()) == (False, [])


@only_steps
@pytest.mark.parametrize("damage", ["byte", "cut", "gone", "pipe", "open to all"])
def test_damage_costs_one_rewrite(tmp_path, hits, file_size, damage):
    path = write(tmp_path)
    hits(path)
    (file,) = hits.files()
    if damage == "byte":
        overwrite(file, 500, b"\xa5")
    elif damage == "cut":
        os.truncate(file, 500)
    elif damage == "open to all":
        file.chmod(0o666)
    else:
        file.unlink()
        if damage == "pipe":
            os.mkfifo(file)
    assert (hits(path), hits(path)) == (False, True)
    np.testing.assert_array_equal(hits.y(), 2 * W)


@only_steps
@since("1.23")
def test_an_entry_may_be_evicted_as_it_is_used(tmp_path, hits, monkeypatch):
    path, read = write(tmp_path), load_cache.Slot.read
    hits(path, models.quiet_options())
    monkeypatch.setattr(load_cache.Slot, "read", lambda slot: (read(slot), shutil.rmtree(hits.folder))[0])
    assert hits(path, models.quiet_options())
    np.testing.assert_array_equal(hits.y(), 2 * W)


@only_steps
def test_the_entries_used_longest_ago_make_room(tmp_path, hits, monkeypatch):
    a, b, c = (write(tmp_path / str(n), u=W + n) for n in range(3))
    hits(a)
    entry_bytes = sum(file.stat().st_size for file in hits.files())
    monkeypatch.setenv("ORT_OPS_LOAD_CACHE_BYTES", str(entry_bytes * 5 // 2))
    hits(b)
    (hits.folder / "models" / "killed.load-partial").write_bytes(bytes(entry_bytes))
    for file in hits.files():
        os.utime(file, (1, 1))
    assert (hits(a), hits(c), hits(a), hits(c), len(hits.files())) == (True, False, True, True, 2)
    monkeypatch.setenv("ORT_OPS_LOAD_CACHE_BYTES", str(entry_bytes // 2))
    assert (hits(b), hits(b), hits(a)) == (False, False, True)


@only_steps
@since("1.23")
def test_loads_stay_right_while_others_write_and_evict(tmp_path, hits, monkeypatch):
    paths = [write(tmp_path / str(n), u=W + n) for n in range(2)]
    hits(paths[0], models.quiet_options())
    limit_bytes = hits.files()[0].stat().st_size * 3 // 2
    monkeypatch.setenv("ORT_OPS_LOAD_CACHE_BYTES", str(limit_bytes))

    def first_value(n):
        return ort_ops.InferenceSession(paths[n], models.quiet_options(), models.CPU).run(None, FEEDS)[0][0, 0]

    order = [0, 0, 1, 0, 1, 1] * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(first_value, order)) == order
    assert sum(file.stat().st_size for file in hits.files()) <= limit_bytes


@only_steps
def test_a_cache_that_cannot_be_written_serves_in_silence(tmp_path, hits, file_size, monkeypatch, caplog):
    path = write(tmp_path)
    hits(path)
    shutil.rmtree(hits.folder / "files", ignore_errors=True)
    before = sorted(hits.folder.rglob("*"))
    monkeypatch.setattr(os, "access", lambda path, how: False)  # Permissions do not stop root.
    with caplog.at_level(logging.WARNING, "ort_ops"):
        assert (hits(path), caplog.text) == (True, "")
        assert not hits(path, repair=True)
    assert ("takes no new entries" in caplog.text, sorted(hits.folder.rglob("*"))) == (True, before)


@only_steps
def test_an_entry_is_no_easier_to_read_than_its_model(tmp_path, hits):
    path = write(tmp_path / "private")
    path.parent.chmod(0o700)
    hits(path)
    assert [file.stat().st_mode & 0o777 for file in hits.files()] == [0o600]


@only_steps
def test_it_can_be_turned_off(tmp_path, hits, monkeypatch):
    path = write(tmp_path)
    hits(path)
    monkeypatch.setenv(cache_key.LIMIT_VARIABLE, "0")
    assert (hits(path), hits(path, repair=True), len(hits.files(".load"))) == (False, False, 1)
    monkeypatch.setenv(cache_key.LIMIT_VARIABLE, "much")
    with pytest.raises(InvalidInput, match="number of bytes"):
        hits(path)


@pytest.mark.parametrize("setting", ["cpu"])
def test_plans_and_kernels_come_from_the_entry(tmp_path, hits, monkeypatch):
    monkeypatch.setattr(loading, "CUDA", models.CPU[0])
    monkeypatch.setattr("ort_ops.cuda.libraries.load", lambda: None)
    monkeypatch.setattr(driver, "why_unusable", lambda: None)
    monkeypatch.setattr(driver, "gpu", lambda ordinal: emulator.gpu())
    monkeypatch.setattr("ort_ops.runtime.nodes.gpu_for", lambda node: emulator.gpu())
    images = []
    monkeypatch.setattr(compiler, "function", lambda *given: images.append(given[2:]) or emulator.function(*given))
    hits(path := write(tmp_path), specialise=False)
    images.clear()
    monkeypatch.setattr(preparation, "prepare", None)
    assert hits(path, specialise=False)
    assert images and all(image for (image,) in images)
    np.testing.assert_array_equal(hits.y(), 2 * W)


SECOND_PROCESS = """
import sys, numpy as np, ort_ops
session = ort_ops.InferenceSession(sys.argv[1], providers=[sys.argv[2]])
y, _ = session.run(None, {"x": np.ones(10_000, np.float32)})
from ort_ops.cuda import compiler
heavy = {"onnx", "ml_dtypes"} & set(sys.modules)  # Each takes longer to import than all that a load may add.
print(y[-1], len(session.report.taken) > 0, bool(heavy), compiler.compile_count() > 0)
"""


@pytest.mark.parametrize("setting", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_second_process_imports_no_onnx_and_compiles_nothing(tmp_path, hits, providers):
    command = [sys.executable, "-c", SECOND_PROCESS, stored_weights.write(tmp_path), providers[0]]
    first = subprocess.check_output(command, text=True)
    for kernel in hits.folder.glob("*.cubin"):
        kernel.unlink()
    assert first.split()[:3] == ["20000", "True", "True"]
    assert subprocess.check_output(command, text=True).split() == ["20000", "True", "False", "False"]


def test_external_tensors_are_found_and_moved_wherever_onnx_finds_them():
    model = models.parse("""g (bool c) => (float[1] y) <float[1] a = {1}> {
        y = If<then_branch = t () => (float[1] p) <float[1] b = {2}> { p = Add(a, b) },
               else_branch = e () => (float[1] q) { q = Constant<value = float[1] named {3}>() }>(c)
    }""")
    then, otherwise = (attribute.g for attribute in model.graph.node[0].attribute)
    tensors = [model.graph.initializer[0], then.initializer[0], otherwise.node[0].attribute[0].t]
    for tensor in tensors:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=tensor.name)
    content = model.SerializeToString()
    assert sorted(raw_proto.external_tensors(content)) == [
        (name, {b"location": name}) for name in (b"a", b"b", b"named")
    ]
    assert raw_proto.constant_names(content) == {b"a", b"b", b"named", b"q"}
    for tensor in tensors:
        tensor.external_data[0].value *= 200
    assert onnx.load_from_string(raw_proto.relocated(content, lambda each: {b"location": each.name * 200})) == model
    with pytest.raises(InvalidModel, match="cut off"):
        raw_proto.external_tensors(content[:50])
