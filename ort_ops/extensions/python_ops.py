"""The extensions route: the operators as onnxruntime-extensions Python ops, which need no compiler.

Every op has the signature `(data, layout, call) -> (data, layout)`. Its tensors travel packed (see `packing`), and
`call` is JSON with the node's name, attributes and output count. One signature avoids extensions' fixed arities and
its limits on dtypes and attributes, and leaves it no input on which to abort.
"""

import functools
import json
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime

from ort_ops import ops, stock_ort
from ort_ops.cuda import cupy_arrays
from ort_ops.errors import InvalidInput, OrtOpsError, Unavailable
from ort_ops.extensions import carriers, core, packing
from ort_ops.ops import names
from ort_ops.runtime import execute

DOMAIN = "ort_ops.ext"
OP_TYPES = ("Cast", "OneHot", "Split", "Tile", "WhereIndex")

Compute = Callable[[Sequence[np.ndarray | None]], Sequence[np.ndarray]]
Prepare = Callable[[dict[str, Any], int], Compute]  # From a node's attributes and output count.

_CACHED_CALLS = 1024

_log = logging.getLogger("ort_ops.runtime.extensions")  # The name that the manual gives.
_lock = threading.Lock()
_device: str | None = None  # None until something chooses.


def register(options: onnxruntime.SessionOptions, device: str | None = None) -> None:
    """Load extensions' library, which has the ops, into `options`, unless it is there already.

    `device` is where the ops compute from now on, in every session: "cuda", "cpu", or None for CUDA if it is usable.
    """
    global _device
    _device = _choose(device)
    with _lock:  # Threads that share `options` must not each find the library missing.
        if not _knows(options, "StringUpper", "y"):  # One of the library's own ops.
            options.register_custom_ops_library(core.get_library_path())
        elif not _knows(options, carriers.PACK, "y, layout"):
            _log.warning(
                "These options loaded onnxruntime-extensions before ort_ops was imported, so %s nodes will run as "
                "standard ONNX. Import ort_ops first.",
                DOMAIN,
            )


def current_device() -> str:
    """Where the ops compute: "cuda" or "cpu"."""
    global _device
    if _device is None:
        _device = _choose(None)
    return _device


def _knows(options: onnxruntime.SessionOptions, op_type: str, outputs: str) -> bool:
    """Whether `options` has an op of extensions' domain. Options that load the library twice can make no session.

    Options do not tell what they hold. So this offers the op and then one that does not exist, and sees which is
    refused. That comes before anything is optimised or saved.
    """
    probe = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 13, "{carriers.DOMAIN}" : 1]>
        probe (string[1] x) => (string[1] z) {{
            {outputs} = {carriers.DOMAIN}.{op_type} (x)
            z = {carriers.DOMAIN}.NoSuchOp (y)
        }}""")
    profiling, options.enable_profiling = options.enable_profiling, False  # It would leave a file.
    try:
        stock_ort.StockSession(probe.SerializeToString(), options, enable_fallback=False)
    except stock_ort.ERRORS as refusal:
        return "NoSuchOp" in str(refusal)
    finally:
        options.enable_profiling = profiling
    return False


def _choose(device: str | None) -> str:
    if device not in (None, "cpu", "cuda"):
        raise InvalidInput(f"device {device!r} is not known. Use 'cuda', 'cpu' or None.")
    if device == "cpu":
        return device
    reason = cupy_arrays.why_unusable()
    if reason is None:
        return "cuda"
    if device == "cuda":
        raise Unavailable(f"device='cuda' cannot be used: {reason}")
    _report_fallback(reason)
    return "cpu"


@functools.lru_cache(maxsize=1)
def _report_fallback(reason: str) -> None:
    _log.warning("The extensions ops compute with NumPy on the CPU, because %s", reason)


def _prepare(op_type: str, attributes: dict[str, Any], output_count: int) -> Compute:
    op = ops.build(op_type, attributes, output_count)
    return lambda inputs: (execute.run_through_gpu if current_device() == "cuda" else execute.run_numpy)(op, inputs)


def encode_call(
    node_name: str, attributes: Mapping[str, Any], output_count: int, absent: Sequence[int] = ()
) -> np.ndarray:
    """The `call` input of an op. The packed tensors at the `absent` positions only hold a place."""
    call = {"node": node_name, "attributes": dict(attributes), "outputs": output_count}
    if absent:
        call["absent"] = list(absent)
    return np.frombuffer(json.dumps(call, sort_keys=True, separators=(",", ":")).encode(), np.uint8)


def define(qualified_name: str, prepare: Prepare) -> None:
    """Define the Python op "domain::Op". Whatever `prepare` or its result raises becomes the error of that run.

    Extensions keeps each domain's ops in a vector that options and sessions point into, so a domain must gain no op
    once any `SessionOptions` has loaded the library with it. A new domain may come at any time.
    """
    op_type = names.operator_of(qualified_name.rpartition("::")[2])
    decode = functools.lru_cache(_CACHED_CALLS)(json.loads)

    @functools.lru_cache(_CACHED_CALLS)
    def prepared(call: bytes) -> Compute:
        return prepare(decode(call)["attributes"], decode(call)["outputs"])

    def guarded(data: np.ndarray, layout: np.ndarray, call_tensor: np.ndarray) -> tuple[np.ndarray, ...]:
        label = f"{op_type} node"
        try:
            call = call_tensor.tobytes()
            label += f" {decode(call)['node']!r}"
            absent = decode(call).get("absent", ())
            inputs = [None if at in absent else each for at, each in enumerate(packing.unpack(data, layout))]
            results = packing.pack(prepared(call)(inputs))
            packing.check_room_for_copy(results[0])
        except BaseException as error:  # Anything that escapes aborts the process.
            cause = str(error) if isinstance(error, OrtOpsError) else f"{type(error).__name__}: {error}"
            results = packing.pack_failure(f"{label}: {cause}")
        return tuple(result.view(_Uncopied) for result in results)

    data, layout = core.PyCustomOpDef.dt_uint8, core.PyCustomOpDef.dt_int64
    core.onnx_op(op_type=qualified_name, inputs=[data, layout, data], outputs=[data, layout])(guarded)


class _Uncopied(np.ndarray):
    """Extensions calls `flatten().tolist()` on each output, then copies from any array. This skips the list."""

    def flatten(self, order: Any = "C") -> Any:
        return self

    def tolist(self) -> Any:
        return self


# On import, so that options have the ops whether the user or `register` loads the library.
for _op_type in OP_TYPES:
    for _name in dict.fromkeys([_op_type, names.numbered(_op_type, 0)]):  # Of format versions 1 and 2.
        define(f"{DOMAIN}::{_name}", functools.partial(_prepare, _op_type))
carriers.add_to_library(core.get_library_path())
