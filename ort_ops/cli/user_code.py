"""`--import`: runs the files and modules that define a user's operators."""

import contextlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

import onnx

from ort_ops.custom import definition
from ort_ops.errors import FileError, OrtOpsError
from ort_ops.storage import protos


def load(names: Iterable[str] | None) -> None:
    """A file may import its neighbours, and a module may lie in the current folder, as under `python`."""
    for name in names or ():
        is_file = name.endswith(".py")
        if is_file and not Path(name).is_file():
            raise FileError(f"--import: there is no file {name!r}. Check the path.")
        sys.path.append(str(Path(name).resolve().parent if is_file else Path.cwd()))
        try:
            with contextlib.redirect_stdout(sys.stderr):  # Standard output may be JSON.
                _run_file(Path(name).resolve()) if is_file else importlib.import_module(name)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f" on line {frame.lineno}" for frame in frames if frame.filename == str(Path(name).resolve())]
            raise OrtOpsError(
                f"--import {name!r} failed{''.join(lines[-1:])}: {type(error).__name__}: {error}"
            ) from None


def is_used_by(model: onnx.ModelProto) -> bool:
    return any(definition.find(node.domain, node.op_type) for node in protos.nodes(model))


def _run_file(path: Path) -> None:
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
