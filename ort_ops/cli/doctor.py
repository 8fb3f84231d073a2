"""Checks an installation: packages, the bridge and CUDA, and that each route really runs a kernel."""

import ctypes
import dataclasses
import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Literal

import numpy as np
import onnx
from packaging.requirements import Requirement

from ort_ops.cli import running
from ort_ops.cuda import cupy_arrays, driver
from ort_ops.errors import OrtOpsError
from ort_ops.rewrite import api
from ort_ops.runtime import native

_REINSTALL = "Install ort-ops again in a fresh virtual environment."
_CUDA_EXTRA = "Install ort-ops with its `cuda` extra: pip install '.[cuda]' in a checkout, or '.[cuda12]'."

_TRIAL = """
<ir_version: 8, opset_import: ["" : 17]>
trial (int32[3] x) => (int32[6] y) <int64[1] twice = {2}> { y = Tile (x, twice) }
"""


@dataclasses.dataclass(frozen=True)
class Finding:
    """Only a "problem" makes an installation unsound. With a "warning" it works, but not all of it."""

    level: Literal["ok", "absent", "warning", "problem"]
    check: str
    detail: str
    remedy: str = ""


def examine() -> list[Finding]:
    findings = [Finding("ok", "Python", platform.python_version()), *_versions(), *_clashes()]
    no_bridge = native.why_unavailable()
    findings.append(Finding("warning", "bridge", no_bridge) if no_bridge else Finding("ok", "bridge", "built"))
    cuda = list(_cuda())
    routes = ["extensions"] if no_bridge else ["native", "extensions"]
    trials = [_trial(route, "cpu") for route in routes]
    if all(finding.level in ("ok", "warning") for finding in cuda):
        trials += [_trial(route, "cuda") for route in routes if route == "native" or not cupy_arrays.why_unusable()]
    return [*findings, *cuda, *trials]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    own = _version("ort-ops")
    if own is None:
        yield Finding(
            "warning", "ort-ops", "not installed, so versions go unchecked", "pip install -e . in a checkout."
        )
        return
    yield Finding("ok", "ort-ops", own)
    for requirement in map(Requirement, metadata.requires("ort-ops") or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        name, version = requirement.name, _version(requirement.name)
        if version and requirement.specifier.contains(version, prereleases=True):
            yield Finding("ok", name, version)
        else:
            detail = f"{version or 'not installed'}, but {requirement.specifier or 'any version'} is needed"
            yield Finding("problem", name, detail, f"pip install --upgrade '{name}{requirement.specifier}'")


def _owners(module: str) -> list[str]:
    return sorted(set(metadata.packages_distributions().get(module, ())))


def _clashes() -> Iterator[Finding]:
    for module, keep in (("onnxruntime", "onnxruntime-gpu"), ("cupy", "cupy-cuda13x")):
        owners = _owners(module)
        folders = {str(metadata.distribution(owner).locate_file("")) for owner in owners}
        if len(folders) == len(owners) > 1:
            detail = f"{' and '.join(owners)} are in different folders, and the first on the path hides the rest"
            yield Finding("warning", f"{module} packages", detail, f"Keep only {keep}.")
        elif len(owners) > 1:
            detail = f"{' and '.join(owners)} overwrite each other's files"
            remedy = f"pip uninstall -y {' '.join(owners)} && pip install {keep}"
            yield Finding("problem", f"{module} packages", detail, remedy)
        elif owners:
            yield Finding("ok", f"{module} packages", f"only {owners[0]}")


def _gpu_count() -> int:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count)) else count.value


def _cuda() -> Iterator[Finding]:
    cupy = ", ".join(f"{owner} {_version(owner)}" for owner in _owners("cupy"))
    reason = driver.why_unusable()
    if not (count := _gpu_count()):
        yield Finding("absent", "GPU", reason or "none was found")
        yield Finding("ok", "CuPy", cupy) if cupy else Finding("absent", "CuPy", "not installed; only a GPU needs it")
        return
    yield Finding("ok", "GPU", f"{count} found")
    lack = "not installed; your own operators and the extensions route need it on a GPU"
    yield Finding("ok", "CuPy", cupy) if cupy else Finding("warning", "CuPy", lack, _CUDA_EXTRA)
    if reason:
        yield Finding("problem", "CUDA", reason)
    try:
        running.open_session(onnx.parser.parse_model(_TRIAL), None, "cuda", with_ops=False)
    except OrtOpsError as error:
        yield Finding("problem", "CUDA libraries", str(error), _CUDA_EXTRA)
    else:
        yield Finding("ok", "CUDA libraries", "ONNX Runtime's CUDA provider starts")


def _trial(route: str, device: str) -> Finding:
    check = f"{route} route on {device}"
    try:
        model = api.rewrite(onnx.parser.parse_model(_TRIAL), target=route, select="all").model
        del model.functions[:]  # So that no standard body can stand in for the kernel.
        with running.explained("it failed"):
            session = running.open_session(model, None, device, with_ops=True)
            result = running.run(session, {"x": np.array([1, 2, 3], np.int32)})["y"].tolist()
    except OrtOpsError as error:
        return Finding("problem", check, str(error), _REINSTALL)
    if result != [1, 2, 3, 1, 2, 3]:
        return Finding("problem", check, f"tiling [1, 2, 3] twice gave {result}", _REINSTALL)
    return Finding("ok", check, "ran a Tile")
