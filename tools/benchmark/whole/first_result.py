"""A whole program that loads a model and runs it once: first_result.py LIBRARY MODEL PROVIDER. It prints its times."""

import importlib
import json
import sys
import time

import numpy as np

if __name__ == "__main__":
    library, model, provider = sys.argv[1:]
    feeds = dict(np.load(f"{model.removesuffix('.onnx')}.npz"))
    start = time.perf_counter()
    session_class = importlib.import_module(library).InferenceSession
    imported = time.perf_counter()
    session = session_class(model, providers=[provider])
    loaded = time.perf_counter()
    session.run(None, feeds)
    times = {"import_s": imported - start, "load_s": loaded - start, "run_s": time.perf_counter() - loaded}
    if provider not in session.get_providers():
        sys.exit(f"{provider} did not load. Put the CUDA libraries on LD_LIBRARY_PATH.")
    print(json.dumps(times | {"imports_onnx": "onnx" in sys.modules}))
