"""The folder of compiled kernels. A stand-in for NVRTC keeps these quick: its image is the source, many times over."""

import multiprocessing
import os
import resource
import signal
import stat

import pytest

from ort_ops import ops
from ort_ops.codegen import kernel
from ort_ops.cuda import cache, compiler, nvrtc
from tests.support.kernels import random_bits, sources

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def image_of(source, architecture=90, options=(), as_ptx=False):
    return f"{source} for {architecture}".encode() * 5000


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_OPS_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(nvrtc, "build", image_of)
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    return tmp_path / "kernels"


def compiles(source="a", architecture=90):
    """Whether the kernel had to be compiled. Either way it must be right."""
    before = compiler.compile_count()
    assert compiler.cubin(source, architecture) == image_of(source, architecture)
    return compiler.compile_count() > before


def exit_codes(action, count=1):
    processes = [multiprocessing.get_context("fork").Process(target=action) for _ in range(count)]
    for process in processes:
        process.start()
    return [process.join() or process.exitcode for process in processes]


def test_the_key_covers_source_architecture_options_and_compiler(monkeypatch):
    assert [compiles(), compiles(), compiles("b"), compiles("a", 80)] == [True, False, True, True]
    monkeypatch.setattr(compiler, "_OPTIONS", ("--ftz=true",))
    assert compiles()
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 1))
    assert compiles()


def test_a_source_holds_its_headers():
    (source,) = sources(ops.Cast(6), random_bits((9,), "float32")).values()
    assert "#include" not in source
    assert all(kernel._header(name) in source for name in ("scalar", "memory", "vectors"))


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:99] + b"?" + entry[100:]],
    ids=["empty", "cut off", "changed"],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("/dev/zero")], ids=["pipe", "endless"])
def test_an_entry_that_is_no_file_is_not_read(folder, make):
    compiles()
    (entry,) = folder.iterdir()
    entry.unlink()
    make(entry)
    assert [compiles(), compiles()] == [True, False]


def test_an_entry_under_another_kernels_name_is_not_used(folder):
    compiles("a"), compiles("b")
    first, second = folder.iterdir()
    first.replace(second)
    assert [compiles("a"), compiles("b")] == [True, True]


def test_a_process_that_is_killed_while_writing_leaves_no_entry(folder):
    def write_until_killed():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        compiles()

    assert exit_codes(write_until_killed) == [-signal.SIGXFSZ]
    assert [(path.suffix, path.stat().st_size) for path in folder.iterdir()] == [(".cubin-partial", 1000)]
    assert [compiles(), compiles()] == [True, False]


def test_a_full_disk_leaves_nothing_and_the_kernel_runs(folder):
    def write_with_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        assert [compiles(), compiles()] == [True, True]

    assert exit_codes(write_with_no_room) == [0]
    assert not list(folder.iterdir())


def test_a_folder_that_cannot_be_written_is_named_in_a_warning(folder, monkeypatch, caplog):
    folder.touch()  # Unlike a read-only folder, a file in its place stops root too.
    assert [compiles(), compiles()] == [True, True]
    assert "Set ORT_OPS_CACHE_DIR to a folder that can be written" in caplog.text


def test_eight_processes_write_read_and_trim_at_once(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 16)
    assert exit_codes(lambda: [compiles(str(turn % 24)) for turn in range(100)], 8) == [0] * 8
    compiles("last")
    assert len(list(folder.iterdir())) <= 16


def modes(folder):
    return [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]


def test_a_users_cache_is_private(folder, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    compiles()
    assert modes(folder) == [0o700, 0o600]


def test_an_entry_that_others_can_write_is_refused_and_that_is_said_once(folder, caplog):
    compiles("a"), compiles("b")
    for entry in folder.iterdir():
        entry.chmod(0o666)
    assert [compiles("a"), compiles("b"), compiles("a")] == [True, True, False]
    assert caplog.text.count("entries that another user can write") == 1


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as other users")
@pytest.mark.parametrize(("owner", "is_used"), [(0, True), (1001, False)])
def test_another_user_reads_only_what_root_wrote(folder, monkeypatch, owner, is_used):
    compiles()
    assert modes(folder) == [0o755, 0o644]
    os.chown(*folder.iterdir(), owner, owner)
    monkeypatch.chdir(folder)  # The folders above it are closed to others.
    monkeypatch.setenv("ORT_OPS_CACHE_DIR", ".")

    def as_another_user():
        os.setuid(1002)
        assert [compiles(), compiles("new"), compiles("new")] == [not is_used, True, True]

    assert exit_codes(as_another_user) == [0]
