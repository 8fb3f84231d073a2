"""Under `patch`, every way to open a stock session gives ours."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnxruntime import InferenceSession as HeldByName

import ort_ops
from tests.support import models

MODEL = models.parse("g (float[n] x) => (float[n] y) { a = Abs(x) y = Neg(a) }").SerializeToString()
FEEDS = {"x": np.float32([1, -2])}


class Picklable(onnxruntime.InferenceSession):
    """As libraries write it, for worker processes."""

    def __init__(self, providers):
        super().__init__(MODEL, providers=providers)

    def __getstate__(self):
        return self.get_providers()

    def __setstate__(self, providers):
        self.__init__(providers)

    def run(self, feeds):
        return super().run(None, feeds)[0].tolist()


def is_patched():
    return isinstance(HeldByName(MODEL, providers=models.CPU), ort_ops.InferenceSession)


@pytest.mark.filterwarnings("error")
def test_sessions_are_ours_inside_and_all_stay_instances_of_stocks_class(providers, setting, monkeypatch):
    opened, real = [], ort_ops.InferenceSession._open
    monkeypatch.setattr(ort_ops.InferenceSession, "_open", lambda *given: opened.append(real(*given)))
    before = HeldByName(MODEL, providers=models.CPU)
    with ort_ops.patch():
        inside = [onnxruntime.InferenceSession(MODEL, None, providers), HeldByName(MODEL, providers=providers)]
        before.set_providers(models.CPU)
        assert all(isinstance(each, onnxruntime.InferenceSession) for each in (before, *inside))
    assert len(opened) == 2  # Those that a load opens for itself stayed stock.
    assert type(before) is HeldByName and not is_patched()
    for session in inside:
        assert type(session) is ort_ops.InferenceSession and len(session.report.regions) == (setting != "cpu")
        assert session.run(None, FEEDS)[0].tolist() == [-1, -2]


def test_a_librarys_subclass_keeps_its_methods_and_its_pickles(providers, setting):
    with ort_ops.patch():
        session = Picklable(providers)
        copy = pickle.loads(pickle.dumps(session))
    for each in (session, copy):
        assert isinstance(each, Picklable) and len(each.report.regions) == (setting != "cpu")
        assert each.run(FEEDS) == [-1, -2]
    assert type(pickle.loads(pickle.dumps(session))) is Picklable


def test_blocks_nest_and_an_error_ends_one():
    with pytest.raises(TypeError, match="Unable to load"), ort_ops.patch():
        with ort_ops.patch():
            assert is_patched()
        assert is_patched()
        HeldByName(None)
    assert not is_patched()


def test_it_holds_in_every_thread_until_the_last_block_ends():
    with ThreadPoolExecutor(1) as other:
        with ort_ops.patch():
            assert other.submit(is_patched).result()
            theirs = other.submit(ort_ops.patch).result()
        outlasted = is_patched()
        other.submit(theirs.__exit__, None, None, None).result()
        assert outlasted
        assert not other.submit(is_patched).result()


def test_a_plain_call_outlasts_later_blocks():
    script = """
import sys, ort_ops
ort_ops.patch()
with ort_ops.patch():
    from onnxruntime import InferenceSession
print(type(InferenceSession(sys.stdin.buffer.read(), providers=["CPUExecutionProvider"])).__module__)"""
    done = subprocess.run([sys.executable, "-c", script], input=MODEL, capture_output=True)
    assert done.stdout == b"ort_ops.session\n", done.stderr
