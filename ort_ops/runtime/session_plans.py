"""The plans of one session: its nodes take them as ONNX Runtime creates them, and `warm` adds to them."""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

from ort_ops.cuda import background, store
from ort_ops.cuda.driver import Gpu
from ort_ops.cuda.preparation import Prepared
from ort_ops.cuda.store import Plans
from ort_ops.ops import Op
from ort_ops.runtime.bridge.calls import Call
from ort_ops.runtime.shelf import Shelf

_loading: contextvars.ContextVar["SessionPlans | None"] = contextvars.ContextVar("loading", default=None)
_shared: weakref.WeakValueDictionary[Plans, Shelf] = weakref.WeakValueDictionary()


def shelf_for(name: str, op: Op, gpu: Gpu) -> Shelf:
    """For a node that is being created."""
    if session := _loading.get():
        return session.shelf_for(name, op, gpu)
    plans = store.shared(op, gpu)
    return _shared.get(plans) or _shared.setdefault(plans, Shelf(plans, specialises=False))


class SessionPlans:
    def __init__(self, prepared: Prepared, specialises: bool) -> None:
        self._prepared, self._specialises = prepared, specialises
        self._shelves: dict[Plans | Op, Shelf] = {}
        self._warming = threading.Lock()

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        """The nodes of a session that this thread creates meanwhile take these plans."""
        token = _loading.set(self)
        try:
            yield
        finally:
            _loading.reset(token)

    def shelf_for(self, name: str, op: Op, gpu: Gpu) -> Shelf:
        plans = self._prepared.plans.get(name)
        if plans is not None and (plans.op, plans.gpu) != (op, gpu):  # A name may recur in another subgraph.
            plans = None
        if (key := plans or op) not in self._shelves:
            self._shelves[key] = Shelf(plans or Plans(op, gpu), self._specialises)
        return self._shelves[key]

    def warm(self, runs: Sequence[Callable[[], object]]) -> None:
        """Gives each node a specialised plan for its sizes in each run."""
        calls: dict[tuple[Shelf, tuple[int, ...]], None] = {}
        with self._warming:
            with self._watched(lambda shelf, call: calls.setdefault((shelf, call.sizes()))):
                for run in runs:
                    run()
            if not self._specialises:
                return
            wanted = list(calls)
            for number, contest in background.build([background.Job(shelf.plans, words) for shelf, words in wanted]):
                shelf = wanted[number][0]
                shelf.plans.add(contest.plans[0])
                shelf.stock()

    @contextlib.contextmanager
    def _watched(self, watcher: Callable[[Shelf, Call], None]) -> Iterator[None]:
        try:
            for shelf in self._shelves.values():
                shelf.watch(watcher)
            yield
        finally:
            for shelf in self._shelves.values():
                shelf.watch(None)
