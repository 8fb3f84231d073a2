"""Readies the general plans of a model's nodes while its session loads, and keeps them for another process."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass, field
from typing import NamedTuple

from ort_ops import ops
from ort_ops.cuda import bundle, compiler, driver, store
from ort_ops.cuda.bundle import Bundle
from ort_ops.cuda.driver import Function, Gpu
from ort_ops.cuda.store import Plans
from ort_ops.errors import CompileError
from ort_ops.plan.description import Descriptions
from ort_ops.plan.general import general_plans
from ort_ops.plan.program import KernelSource, Plan


class Node(NamedTuple):
    name: str
    op: ops.Op
    inputs: Descriptions


@dataclass
class Prepared:
    """By node name. Nodes of one operator on like inputs share their plans."""

    plans: dict[str, Plans] = field(default_factory=dict)
    failures: dict[str, CompileError] = field(default_factory=dict)
    # Those whose kernels may still be compiling, each with what gives their plans.
    pending: list[tuple[list[str], ops.Op, Gpu, Callable[[], list[Plan]]]] = field(default_factory=list)

    def wait(self) -> "Prepared":
        """Only then are `plans` and `failures` whole."""
        while self.pending:
            names, op, gpu, recorded = self.pending[-1]
            try:
                self.plans |= dict.fromkeys(names, Plans(op, gpu, [store.load(plan, gpu) for plan in recorded()]))
            except CompileError as error:
                self.failures |= dict.fromkeys(names, error)
            self.pending.pop()
        return self

    def operators(self) -> set[tuple[type[ops.Op], Gpu]]:
        """It does not wait."""
        return {(type(each.op), each.gpu) for each in self.plans.values()} | {
            (type(op), gpu) for _, op, gpu, _ in self.pending
        }

    def export(self) -> bytes:
        """The general plans with their kernels, for `restore` on the same kind of card."""
        names: dict[Plans, list[str]] = {}
        for name, plans in self.wait().plans.items():
            names.setdefault(plans, []).append(name)
        loaded = [each for plans in names for each in plans.general]
        images = {k: f.image for each in loaded for k, f in zip(each.plan.kernels, each.functions, strict=True)}
        notes = [(bundle.describe(plans.op), users) for plans, users in names.items()]
        return Bundle([[each.plan for each in plans.general] for plans in names], images, notes).encode()


def restore(exported: bytes, device_id: int = 0) -> Prepared:
    """It neither records nor compiles, and so needs no NVRTC."""
    (groups, images, notes), prepared = Bundle.decode(exported), Prepared()
    for group, (op, names) in zip(groups, notes, strict=True):
        gpu = driver.gpu(device_id)
        plans = Plans(ops.build(*op), gpu, [store.load(plan, gpu, images) for plan in group])
        prepared.plans.update(dict.fromkeys(names, plans))
    return prepared


def prepare(nodes: Iterable[Node], device_id: int = 0) -> Prepared:
    """Records on this thread, while others compile. They go on after it has returned: see `Prepared.wait`."""
    alike: dict[tuple[ops.Op, Descriptions], list[str]] = {}
    for node in nodes:
        alike.setdefault((node.op, node.inputs), []).append(node.name)
    prepared = Prepared()
    if not alike:
        return prepared
    gpu, pool = driver.gpu(device_id), None
    # Once the main thread has ended, no pool starts or takes work. `wait` then does it all, as it repeats a failure.
    with contextlib.suppress(RuntimeError):
        pool = futures.ThreadPoolExecutor(compiler.parallel_compiles())
    started: dict[KernelSource, futures.Future[Function]] = {}

    def once_compiled(plans: list[Plan]) -> list[Plan]:
        futures.wait(started.values())  # These hold each kernel until its plans do.
        return plans

    for (op, inputs), names in alike.items():
        try:
            plans = general_plans(op, inputs, gpu.card)
        except CompileError as error:
            prepared.failures |= dict.fromkeys(names, error)
            continue
        prepared.pending.append((names, op, gpu, functools.partial(once_compiled, plans)))
        if pool:
            with contextlib.suppress(RuntimeError):
                for kernel in {kernel for plan in plans for kernel in plan.kernels} - started.keys():
                    started[kernel] = pool.submit(compiler.function, gpu, kernel)
    if pool:
        pool.shutdown(wait=False)
    return prepared
