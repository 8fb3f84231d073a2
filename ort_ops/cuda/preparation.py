"""Readies the general plans of a model's nodes while its session loads, and keeps them for another process."""

import contextlib
from collections.abc import Hashable, Iterable
from concurrent import futures
from dataclasses import dataclass, field
from typing import NamedTuple

from ort_ops import ops
from ort_ops.cuda import bundle, compiler, driver, store
from ort_ops.cuda.bundle import Bundle
from ort_ops.cuda.driver import Function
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

    def export(self) -> bytes:
        """The general plans with their kernels, for `restore` on the same kind of card."""
        names: dict[Plans, list[str]] = {}
        for name, plans in self.plans.items():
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
    """Records on this thread, while others compile."""
    alike: dict[tuple[ops.Op, Descriptions], list[str]] = {}
    for node in nodes:
        alike.setdefault((node.op, node.inputs), []).append(node.name)
    prepared = Prepared()
    if not alike:
        return prepared
    gpu = driver.gpu(device_id)
    recorded: dict[Hashable, list[Plan]] = {}
    started: dict[KernelSource, futures.Future[Function]] = {}  # Holds each kernel until its plans do.
    # A pool takes no work once the main thread has ended. The second loop then does it all, as it repeats a failure.
    with contextlib.suppress(RuntimeError), futures.ThreadPoolExecutor(compiler.parallel_compiles()) as pool:
        for op, inputs in alike:
            with contextlib.suppress(CompileError):
                recorded[op, inputs] = general_plans(op, inputs, gpu.card)
                for kernel in {kernel for plan in recorded[op, inputs] for kernel in plan.kernels} - started.keys():
                    started[kernel] = pool.submit(compiler.function, gpu, kernel)
    for (op, inputs), names in alike.items():
        try:
            plans = recorded[op, inputs] if (op, inputs) in recorded else general_plans(op, inputs, gpu.card)
            prepared.plans.update(dict.fromkeys(names, Plans(op, gpu, [store.load(plan, gpu) for plan in plans])))
        except CompileError as error:
            prepared.failures.update(dict.fromkeys(names, error))
    return prepared
