"""An old ONNX Runtime, in a process that can import nothing of ours. Run as a script, this file is that process."""

import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

FOLDER = Path(os.environ.get("ORT_OPS_OLD_ORT") or Path(sys.prefix, "old-ort"))
"""Holds that ONNX Runtime and its NumPy."""


@contextlib.contextmanager
def started(environment=None):
    """Gives `run(model, feeds, optimise=True, library=None)`, for a ModelProto or a path, or a `RuntimeError`."""
    command = [sys.executable, "-I", "-S", __file__, FOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        version = pickle.load(process.stdout)
        assert version < (1, 27), f"{FOLDER} holds ONNX Runtime {version}, which is not old"

        def run(model, feeds, optimise=True, library=None):
            source = str(model) if isinstance(model, str | Path) else model.SerializeToString()
            pickle.dump((source, feeds, optimise, library and str(library)), process.stdin)
            process.stdin.flush()
            outputs = pickle.load(process.stdout)
            if isinstance(outputs, str):
                raise RuntimeError(outputs)
            return outputs

        yield run


def _serve(folder):
    sys.path.insert(0, folder)
    import onnxruntime

    answer = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    while True:
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        if not sys.stdin.buffer.peek():
            return
        source, feeds, optimise, library = pickle.load(sys.stdin.buffer)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            if library:
                options.register_custom_ops_library(library)
            answer = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feeds)
        except Exception as error:  # ONNX Runtime's exceptions have no base of their own.
            answer = str(error)


if __name__ == "__main__":
    _serve(sys.argv[1])
