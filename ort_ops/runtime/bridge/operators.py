"""The operators that the bridge presents to ORT, and the callbacks through which ORT reaches them."""

import ctypes
import itertools
import struct
import threading
import weakref
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any, Protocol

from ort_ops import stock_ort
from ort_ops.cuda.driver import Gpu
from ort_ops.errors import InvalidInput, OrtOpsError
from ort_ops.runtime.bridge.calls import Call, NodeInfo, Stage, Stages
from ort_ops.runtime.bridge.library import gpu_table, library, library_path

_PROVIDERS = (b"CPUExecutionProvider", b"CUDAExecutionProvider")


class Input(IntFlag):
    REQUIRED = 0
    OPTIONAL = 1
    VARIADIC = 2  # The last input only.
    ON_HOST = 4


class NodeKernel(Protocol):
    """One node of one session. Several threads may run it at once."""

    gpu: Gpu | None
    shelf_address: int | None
    """Of the plans that the bridge tries before it calls `compute`."""

    def compute(self, call: Call) -> None: ...


@dataclass(frozen=True)
class Definition:
    """Outputs are variadic and take their types from the model's value_info, unless `types` lets ORT infer them."""

    domain: str
    name: str
    inputs: tuple[Input, ...]
    create: Callable[[NodeInfo], NodeKernel]
    types: tuple[tuple[int, ...], ...] = ()
    """For each ONNX type that the first input may have: that type, and then the type of each output."""
    aliases: tuple[str, ...] = ()


@dataclass
class _Domain:
    address: int
    kernels: dict[str, list[int]] = field(default_factory=dict)  # The bridge's operators, by name.


_lock = threading.RLock()
_definitions: list[Definition] = []
_presented: list[Definition] = []  # Those of the above that ORT's domains hold.
_domains: dict[str, _Domain] = {}
_attaching: list[str] = []
_last_attached = c_void_p()  # ORT shows the address of a `SessionOptions` only to a library that it loads.
# Not a config entry: a session's copy of its options keeps those, and loses the domains.
_attached: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
_nodes: dict[int, list[Stage]] = {}  # The node itself, and then its stages.
_handles = itertools.count(1)


def define(definition: Definition) -> None:
    """Adds an operator, or replaces one, for new sessions. Options need `attach` again if its domain is new."""
    with _lock:
        _definitions.append(definition)
        if _presented:  # The bridge can call ORT only after the first `attach`.
            _present()


def attach(options: Any) -> None:
    """Adds every domain to ORT's `SessionOptions`, apart from those that it has already."""
    with _lock:
        library().bridge_start(_on_attach, _on_create, _on_compute)
        domains = dict.fromkeys(definition.domain for definition in _definitions)
        attached = _attached.setdefault(options, set())
        _attaching[:] = [domain for domain in domains if domain not in attached]
        options.register_custom_ops_library(library_path())
        attached.update(_attaching)


def config_entries(options: Any) -> dict[bytes, bytes] | None:
    """All that `options` have, or None if ORT cannot list them. It attaches the domains too."""
    if not stock_ort.is_at_least("1.23"):  # It would print a complaint.
        return None
    entries: dict[bytes, bytes] = {}
    with _lock:
        attach(options)
        visit = CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(entries.__setitem__)
        return entries if library().bridge_config_entries(_last_attached, visit) else None


def defined() -> set[tuple[str, str]]:
    """The domain and name of every operator."""
    return {(definition.domain, definition.name) for definition in list(_definitions)}


def _present() -> None:
    bridge = library()
    for definition in _definitions[len(_presented) :]:
        number = len(_presented)
        _presented.append(definition)
        if definition.domain not in _domains:
            _domains[definition.domain] = _Domain(bridge.bridge_domain(definition.domain.encode()))
        domain, kinds = _domains[definition.domain], bytes(definition.inputs)
        for kernel in domain.kernels.pop(definition.name, ()):
            bridge.bridge_rename(kernel, b"%s (replaced %d)" % (definition.name.encode(), number))
        kernels = [
            bridge.bridge_define(domain.address, 2 * number + on_gpu, name, provider, kinds, len(kinds), bytes(types))
            for name in (each.encode() for each in (definition.name, *definition.aliases))
            for on_gpu, provider in enumerate(_PROVIDERS)
            for types in definition.types or [()]
            if domain.address
        ]
        if not (kernels and all(kernels)):
            raise OrtOpsError(f"ONNX Runtime refused the operator {definition.name}.")
        domain.kernels[definition.name] = kernels


def _make_engine(call: int, info: int, engine: Stages) -> None:
    table = struct.pack(f"{len(engine.table)}q", *engine.table)
    shelves = struct.pack(f"{len(engine.stages)}P", *(stage.kernel.shelf_address for stage in engine.stages))
    if not library().bridge_engine(
        call, info, table, len(engine.table), shelves, len(engine.stages), engine.with_graphs
    ):
        raise InvalidInput("the program is malformed, or does not fit the node's inputs and outputs.")


def _fail(call: int, subject: str, error: BaseException) -> None:
    cause = str(error) if isinstance(error, OrtOpsError) else f"{type(error).__name__}: {error}"
    message = f"{subject}: {cause}".replace("\0", " ").encode(errors="replace")
    library().bridge_finish(call, message, isinstance(error, InvalidInput))


# No exception may leave a callback: there is C below it.


@CFUNCTYPE(None, c_void_p, c_void_p)
def _on_attach(call: int, options: int) -> None:
    bridge = library()
    try:
        _last_attached.value = options
        _present()
        if not all(bridge.bridge_attach(options, _domains[name].address) for name in _attaching):
            raise OrtOpsError("ONNX Runtime refused a domain.")
        bridge.bridge_finish(call, None, False)
    except BaseException as error:
        _fail(call, "ort_ops", error)


@CFUNCTYPE(None, c_void_p, c_int64, c_void_p, c_int)
def _on_create(call: int, operator: int, info: int, device_id: int) -> None:
    bridge, definition = library(), _definitions[operator // 2]
    subject = f"{definition.name} node"
    try:
        while (destroyed := bridge.bridge_collect()) >= 0:
            _nodes.pop(destroyed, None)
        node = NodeInfo(info, device_id if operator % 2 else None)
        subject = f"{subject} {node.name!r}"
        kernel, handle = definition.create(node), next(_handles)
        _nodes[handle] = [Stage(kernel, subject, node.output_types), *(node.stages.stages if node.stages else ())]
        bridge.bridge_adopt(call, handle, kernel.gpu and gpu_table(kernel.gpu), kernel.shelf_address)
        if node.stages:
            _make_engine(call, info, node.stages)
        bridge.bridge_finish(call, None, False)
    except BaseException as error:
        _fail(call, subject, error)


@CFUNCTYPE(None, c_void_p, c_int64, c_size_t, c_void_p, c_size_t, c_void_p)
def _on_compute(call: int, handle: int, part: int, words: int, length: int, stream: int | None) -> None:
    kernel, subject, output_types = _nodes[handle][part]
    try:
        signature = struct.unpack(f"{length}q", ctypes.string_at(words, 8 * length))
        kernel.compute(Call(call, signature, stream or 0, output_types))
        library().bridge_finish(call, None, False)
    except BaseException as error:
        _fail(call, subject, error)
