"""A rewrite's work grows in proportion to the graph, whatever its shape. Calls are counted, and nothing is timed."""

import cProfile
import pstats

import numpy as np
import onnx_ir as ir
import pytest

import ort_ops
from ort_ops.graph import editing
from ort_ops.passes import pipeline
from ort_ops.passes.state import Goal, Target
from ort_ops.storage import files
from tests.support.graph_shapes import SHAPES

# Past the sizes at which a region is full, and a search gives up.
SIZE = 34


@ort_ops.custom_op("test::Sine", outputs=lambda x: [(x.shape, x.dtype)])
def sine(x, out):
    out[...] = np.sin(x)


def as_a_session(model):
    settings = pipeline.Settings(Goal.SPEED, engine=Target(90))
    files.to_proto(pipeline.run(lambda: files.to_ir(model), settings).model, portable=False)


def as_a_file(model):
    ort_ops.restore(ort_ops.rewrite(model).model)


def one_for_one(model):
    rule = ort_ops.Rule(lambda g, x: g.op("Sin", x), sine)
    ort_ops.restore(ort_ops.rewrite(model, "extensions", "all", rules=[rule]).model)


@pytest.fixture(autouse=True)
def uses_are_counted(monkeypatch):
    """`uses` copies them all in one call."""
    uses = ir.Value.uses
    monkeypatch.setattr(ir.Value, "uses", lambda value: tuple(use for use in uses(value)))


def quadratic_functions(rewrite, shape):
    """Those that are called for each pair of parts, and far more than twice as often on twice the graph."""

    def calls(size):
        model, profile = SHAPES[shape](size), cProfile.Profile()
        profile.runcall(rewrite, model)
        return {function: entry[1] for function, entry in pstats.Stats(profile).stats.items()}

    small, large = calls(SIZE), calls(2 * SIZE)
    return [name for name, count in large.items() if count > max(2 * SIZE**2, 3 * small.get(name, 0))]


CASES = [
    *((as_a_session, shape) for shape in SHAPES),
    *((as_a_file, shape) for shape in ["readers", "summed_inputs", "long_skips", "wide_function"]),
    *((one_for_one, shape) for shape in ["split_and_joined", "twins", "wide_loop"]),
]


@pytest.mark.parametrize(("rewrite", "shape"), CASES)
def test_the_work_is_linear(rewrite, shape):
    assert quadratic_functions(rewrite, shape) == []


def test_a_quadratic_edit_is_noticed(monkeypatch):
    monkeypatch.setattr(editing, "remove", lambda *nodes: nodes[0].graph.remove(nodes, safe=True))
    assert quadratic_functions(as_a_session, "outputs")
