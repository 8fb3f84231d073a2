"""The bridge's view of an operator's plans, which it replays without Python."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable

from ort_ops.cuda import background
from ort_ops.cuda.driver import Function
from ort_ops.cuda.store import MAX_SPECIALISED, Loaded, Plans
from ort_ops.runtime.bridge.calls import Call
from ort_ops.runtime.bridge.library import library

_NO_THREAD, _EVERY_THREAD = 0, 1  # As in shelf.c.
_MOST_REPEATS = 4  # Threads may ask for the same plan at once. Any more often, and it fits nothing in the bridge.


class Shelf:
    """Shared by the nodes that have the same plans. It must outlive them, and it keeps their kernels loaded."""

    def __init__(self, plans: Plans, specialises: bool) -> None:
        specialises = specialises and plans.op.specialises
        self.plans, self.specialises = plans, specialises
        plans.general_first = not specialises
        self.watcher: Callable[[Shelf, Call], None] | None = None
        self._lock = threading.Lock()
        self._stocked: tuple[Loaded, ...] = ()
        self._repeats = 0
        self._kept: set[Function] | None = None
        self.address = library().bridge_shelf(*(background.enrol(self) if specialises and plans.general else (-1, 0)))
        if not self.address:
            raise MemoryError
        weakref.finalize(self, library().bridge_free_shelf, self.address).atexit = False
        self.stock()

    def watch(self, watcher: "Callable[[Shelf, Call], None] | None", every_thread: bool = False) -> None:
        """While there is a watcher, the bridge leaves this thread's calls to Python, which shows them to it."""
        self.watcher = watcher
        thread = _EVERY_THREAD if every_thread else threading.get_ident()
        library().bridge_divert(self.address, thread if watcher else _NO_THREAD)

    def keep_kernels(self) -> None:
        """An engine's tapes and graphs may hold a kernel after its plan has given way to others."""
        with self._lock:
            if self._kept is None:
                self._kept = {function for each in self._stocked for function in each.functions}

    def stock(self) -> None:
        """Brings the bridge up to date with the plans."""
        with self._lock:
            if (plans := self.plans.in_order()) != self._stocked:
                words = b"".join(each.encoded for each in plans)
                general = self.plans.general
                specialised = plans.index(general[0]) if general else len(plans)
                if library().bridge_stock(self.address, words, len(words), len(plans), specialised):
                    self._stocked = plans
                    if self._kept is not None:
                        self._kept.update(function for each in plans for function in each.functions)

    def request(self) -> background.Job:
        length = ctypes.c_size_t()
        address = library().bridge_request(self.address, ctypes.byref(length))
        return background.Job(
            self.plans, struct.unpack(f"{length.value}q", ctypes.string_at(address, 8 * length.value))
        )

    def grant(self, loaded: Loaded) -> None:
        """A request that stays open is the last: a kernel did not compile, plans are no help, or there is no room."""
        self._repeats = 0 if self.plans.add(loaded) else self._repeats + 1
        self.stock()
        if self._repeats < _MOST_REPEATS and len(self.plans.specialised) < MAX_SPECIALISED:
            library().bridge_close_request(self.address)
