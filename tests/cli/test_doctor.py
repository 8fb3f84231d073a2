"""doctor passes a sound machine, and names each fault with its remedy."""

import pytest

from ort_ops.cli import doctor
from tests.support.command import ort_ops_command as run


def findings():
    result = run("doctor", "--json")
    return result.status, {finding["check"]: finding for finding in result.json()["findings"]}


def install(folder, name, version, *lines, module=""):
    """Metadata alone, as pip would leave it."""
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("\n".join([f"Name: {name}", f"Version: {version}", *lines]))
    (info / "top_level.txt").write_text(module)


def test_a_sound_machine_passes(device):
    result = run("doctor")

    assert result.status == 0, result.out
    assert f"native route on {device}: ran" in result.out and f"extensions route on {device}: ran" in result.out


def test_clashing_packages_and_old_versions_are_problems(tmp_path, monkeypatch):
    install(tmp_path, "onnxruntime-openvino", "1.0", module="onnxruntime")
    install(tmp_path, "onnxruntime-qnn", "1.0", module="onnxruntime")
    install(tmp_path, "ort-ops", "9", "Requires-Dist: numpy>=99", "Requires-Dist: absent; extra == 'cuda'")
    monkeypatch.syspath_prepend(tmp_path)

    status, found = findings()

    assert status == 1
    assert [check for check, finding in found.items() if finding["level"] == "problem"] == [
        "numpy",
        "onnxruntime packages",
    ]
    assert "pip install --upgrade 'numpy>=99'" in found["numpy"]["remedy"]
    assert "onnxruntime-openvino" in found["onnxruntime packages"]["remedy"]


def test_a_missing_bridge_is_a_warning(monkeypatch):
    monkeypatch.setattr(doctor.native, "why_unavailable", lambda: "it was not built. Install a C compiler.")

    status, found = findings()

    assert (status, found["bridge"]["level"], found["extensions route on cpu"]["level"]) == (0, "warning", "ok")
    assert "native route on cpu" not in found


@pytest.mark.skipif(doctor._gpu_count() > 0, reason="it needs a machine where CUDA does not start")
def test_a_gpu_that_cannot_be_used_is_a_problem(monkeypatch):
    monkeypatch.setattr(doctor, "_gpu_count", lambda: 1)

    status, found = findings()

    assert (status, found["CUDA libraries"]["level"]) == (1, "problem")
    assert "`cuda` extra" in found["CUDA libraries"]["remedy"]
