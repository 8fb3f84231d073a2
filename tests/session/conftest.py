"""Runs a test on the CPU, on CUDA, and through CUDA's steps on the CPU."""

import types

import pytest

from ort_ops.cuda import driver, preparation
from ort_ops.schedule.card import H100
from ort_ops.session import loading
from tests.support import models

CUDA = ["CUDAExecutionProvider"]


@pytest.fixture(params=["cpu", "cuda's steps on the cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def setting(request):
    return request.param


@pytest.fixture
def providers(setting, monkeypatch):
    """Without a GPU, the steps for CUDA are still run: the CPU provider stands in, and nothing is compiled."""
    if setting == "cuda's steps on the cpu":
        monkeypatch.setattr(loading, "CUDA", models.CPU[0])
        monkeypatch.setattr("ort_ops.cuda.libraries.load", lambda: None)
        monkeypatch.setattr(driver, "why_unusable", lambda: None)
        monkeypatch.setattr(driver, "gpu", lambda ordinal: types.SimpleNamespace(card=H100))
        monkeypatch.setattr(preparation, "prepare", lambda nodes, device_id: preparation.Prepared())
    return CUDA if setting == "cuda" else models.CPU
