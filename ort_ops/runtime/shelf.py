"""The bridge's view of an operator's plans, which it replays without Python."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable

from ort_ops.cuda import background
from ort_ops.cuda.store import Loaded, Plans
from ort_ops.runtime.bridge.calls import Call
from ort_ops.runtime.bridge.library import library


class Shelf:
    """Shared by the nodes that have the same plans. It must outlive them, and it keeps their kernels loaded."""

    def __init__(self, plans: Plans, specialises: bool) -> None:
        self.plans, self.specialises = plans, specialises
        self.watcher: Callable[[Shelf, Call], None] | None = None
        self._lock = threading.Lock()
        self._stocked: list[Loaded] = []
        self.address = library().bridge_shelf(*(background.enrol(self) if specialises and plans.general else (-1, 0)))
        if not self.address:
            raise MemoryError
        weakref.finalize(self, library().bridge_free_shelf, self.address).atexit = False
        self.stock()

    def watch(self, watcher: "Callable[[Shelf, Call], None] | None") -> None:
        """While there is a watcher, the bridge leaves every call to Python, which shows it to the watcher."""
        self.watcher = watcher
        self.stock()

    def stock(self) -> None:
        """Brings the bridge up to date with the plans."""
        with self._lock:
            special, general = ([], []) if self.watcher else (self.plans.specialised, self.plans.general)
            if [*special, *general] != self._stocked:
                words = b"".join(each.encoded for each in (*special, *general))
                if library().bridge_stock(self.address, words, len(words), len(special), len(general)):
                    self._stocked = [*special, *general]

    def request(self) -> background.Job:
        length = ctypes.c_size_t()
        address = library().bridge_request(self.address, ctypes.byref(length))
        return background.Job(
            self.plans, struct.unpack(f"{length.value}q", ctypes.string_at(address, 8 * length.value))
        )

    def grant(self, loaded: Loaded) -> None:
        """A request that is never granted stays open, so a node whose kernel does not compile asks only once."""
        # A plan that was there already does not fit what the GPU answers, and asking again would bring it again.
        is_new = self.plans.add(loaded)
        self.stock()
        if is_new or loaded.plan.never_waits:
            library().bridge_close_request(self.address)
