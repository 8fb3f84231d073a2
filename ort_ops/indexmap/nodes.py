"""The base of index and scalar expressions: nodes that exist once each, so that equal work is shared."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from ort_ops.errors import CompileError

# A thread computes several items, each a vector of several lanes. These flags say what a node differs between.
BY_ITEM = 1
BY_LANE = 2

MAX_NODES = 20_000
# Nodes that are asked for, new or not. Real regions take about 1,000, and a hand-made one could take minutes.
MAX_REQUESTS = 150_000


class _Pool(dict[tuple[Any, ...], Any]):
    requests = 0


_pool: ContextVar[_Pool] = ContextVar("pool")


class Node:
    """Made by `make` only, and compared by identity. A node's serial is above those of its operands."""

    serial: int
    varies: int

    def operands(self) -> Iterable["Node"]:
        return ()

    def own_variation(self) -> int:
        """`varies`, from the operands unless a subclass knows better."""
        varies = 0
        for operand in self.operands():
            varies |= operand.varies
        return varies


_Node = TypeVar("_Node", bound=Node)


@contextlib.contextmanager
def expression_pool() -> Iterator[None]:
    """The scope within which nodes are made and shared."""
    token = _pool.set(_Pool())
    try:
        yield
    finally:
        _pool.reset(token)


def make(kind: type[_Node], *fields: Any) -> _Node:
    pool = _pool.get()
    pool.requests += 1
    if pool.requests > MAX_REQUESTS:
        raise CompileError("the kernel would take too long to generate.")
    key = (kind, *fields)
    node = pool.get(key)
    if node is None:
        if len(pool) >= MAX_NODES:
            raise CompileError(f"the kernel would have more than {MAX_NODES} operations.")
        node = kind(*fields)
        node.serial, node.varies = len(pool), node.own_variation()
        pool[key] = node
    return node


def reachable(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they depend on, operands first."""
    found = set(roots)
    pending = list(found)
    while pending:
        for operand in pending.pop().operands():
            if operand not in found:
                found.add(operand)
                pending.append(operand)
    return sorted(found, key=lambda node: node.serial)
