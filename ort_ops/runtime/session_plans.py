"""The plans of one session: its nodes take them as ONNX Runtime creates them, and `warm` adds to them."""

import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

from ort_ops.cuda import background, contests, store
from ort_ops.cuda.background import Job
from ort_ops.cuda.contests import Contest
from ort_ops.cuda.driver import Gpu
from ort_ops.cuda.preparation import Prepared
from ort_ops.cuda.store import Loaded, Plans
from ort_ops.ops import Op
from ort_ops.ops.product import Product
from ort_ops.runtime.bridge.calls import Call, OrtRun
from ort_ops.runtime.bridge.library import gpu_table, library
from ort_ops.runtime.shelf import Shelf

_Sizes = tuple[Shelf, tuple[int, ...]]

_loading: contextvars.ContextVar["SessionPlans | None"] = contextvars.ContextVar("loading", default=None)
_shared: weakref.WeakValueDictionary[Plans, Shelf] = weakref.WeakValueDictionary()


def shelf_for(name: str, op: Op, gpu: Gpu) -> Shelf:
    """For a node that is being created."""
    if session := _loading.get():
        return session.shelf_for(name, op, gpu)
    plans = store.shared(op, gpu)
    return _shared.get(plans) or _shared.setdefault(plans, Shelf(plans, specialises=False))


def wants_graphs() -> bool:
    """For an engine that is being created."""
    session = _loading.get()
    return os.environ.get("ORT_OPS_CUDA_GRAPHS") != "0" and (session is None or session.with_graphs)


class SessionPlans:
    def __init__(self, prepared: Prepared, specialises: bool, with_graphs: bool = True) -> None:
        self._prepared, self._specialises, self.with_graphs = prepared, specialises, with_graphs
        self._shelves: dict[Plans | Op, Shelf] = {}
        self._warming = threading.Lock()

    @contextlib.contextmanager
    def offered(self) -> Iterator[None]:
        """The nodes of a session that this thread creates meanwhile take these plans."""
        for gpu in [gpu for kind, gpu in self._prepared.operators() if kind is Product]:
            with contextlib.suppress(RuntimeError):  # No thread starts once the main one has ended.
                threading.Thread(target=library().bridge_prepare_products, args=(gpu_table(gpu),)).start()
        token = _loading.set(self)
        try:
            yield
        finally:
            _loading.reset(token)

    def shelf_for(self, name: str, op: Op, gpu: Gpu) -> Shelf:
        plans = self._prepared.wait().plans.get(name)
        if plans is not None and (plans.op, plans.gpu) != (op, gpu):
            plans = None
        if (key := plans or op) not in self._shelves:
            self._shelves[key] = Shelf(plans or Plans(op, gpu), self._specialises)
        return self._shelves[key]

    def warm(self, runs: Sequence[Callable[[], object]], is_parallel: bool = False) -> None:
        """Gives each node a specialised plan for its sizes in each run. A second run times its rivals, if any.

        Other threads' requests are not held up, unless the session `is_parallel`: it runs nodes on threads of its own.
        """
        seen: dict[_Sizes, None] = {}
        undecided: dict[_Sizes, Contest[Loaded]] = {}
        warming = threading.current_thread()

        def decide(shelf: Shelf, call: Call) -> None:
            if threading.current_thread() is warming and (contest := undecided.pop((shelf, call.sizes()), None)):
                shelf.plans.add(contests.decide(contest, call.words, OrtRun(shelf.plans.gpu, call)))
                shelf.stock()

        with self._warming:
            library().bridge_warm_libraries(True)
            try:
                self._watch(runs, lambda shelf, call: seen.setdefault((shelf, call.sizes())), is_parallel)
            finally:
                library().bridge_warm_libraries(False)
            wanted = [(shelf, words) for shelf, words in seen if shelf.specialises]
            for number, contest in background.build([Job(shelf.plans, words) for shelf, words in wanted], True):
                wanted[number][0].plans.add(contest.plans[0])
                wanted[number][0].stock()
                if len(contest.plans) > 1:
                    undecided[wanted[number]] = contest
            if undecided:
                self._watch(runs, decide)

    def _watch(
        self, runs: Sequence[Callable[[], object]], watcher: Callable[[Shelf, Call], None], every_thread: bool = False
    ) -> None:
        try:
            for shelf in self._shelves.values():
                shelf.watch(watcher, every_thread)
            for run in runs:
                run()
        finally:
            for shelf in self._shelves.values():
                shelf.watch(None)
