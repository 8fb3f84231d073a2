"""The part of onnxruntime-extensions that defines Python ops, loaded without the rest of that package.

The package's own start-up imports transformers where that is installed, which takes many seconds, and switches
protobuf to pure Python for child processes. A later `import onnxruntime_extensions` shares the modules loaded here.
"""

import importlib.machinery
import importlib.util
import sys
from types import ModuleType

_PACKAGE = "onnxruntime_extensions"


def _submodule(name: str) -> ModuleType:
    qualified = f"{_PACKAGE}.{name}"
    if qualified not in sys.modules:
        package = importlib.util.find_spec(_PACKAGE)
        spec = package and importlib.machinery.PathFinder.find_spec(qualified, package.submodule_search_locations)
        if spec is None or spec.loader is None:
            raise ImportError(f"{qualified} is missing. Install onnxruntime-extensions.", name=qualified)
        sys.modules[qualified] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return sys.modules[qualified]


PyCustomOpDef = _submodule("_extensions_pydll").PyCustomOpDef
onnx_op = _submodule("_ocos").Opdef.declare
get_library_path = _submodule("_ocos").get_library_path
