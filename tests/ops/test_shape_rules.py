"""Every shape, type and contents rule, against what ORT's kernels really give."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from ort_ops.ops.table import OPERATORS
from ort_ops.symbolic.site import CONTRIB
from tests.support.facts import assert_facts_hold, run_exposed
from tests.support.models import CPU
from tests.support.releases import OLD_ORT, since
from tests.support.shape_cases import MAKERS, Draw

ONLY_ON_CUDA = [
    (CONTRIB, name) for name in ("BiasAdd", "BiasSoftmax", "BiasSplitGelu", "GroupNorm", "SkipGroupNorm", "SwiGLU")
]
# ORT has no kernel yet for ONNX's SwiGLU. It shares the rule of ORT's own.
ON_CPU = [key for key in MAKERS if key not in ONLY_ON_CUDA and key != ("", "SwiGLU")]
# The makers of these have many more cases to cover.
INTRICATE = "Reshape Slice Concat Split Squeeze Pad Resize MaxPool AveragePool Conv ConvTranspose Einsum FusedMatMul"


def assert_rule_holds(key, draws, providers=CPU, smallest=0):
    proven = 0
    for seed in range(draws):
        draw = Draw(key, seed, smallest)
        try:
            arrays = run_exposed(draw.model, draw.feeds, providers)
        except Exception:  # Stock refuses the node, and its errors share no base class.
            continue
        facts, values = assert_facts_hold(draw.model, draw.feeds, arrays)
        proven += facts.rank(values["y0"]) is not None and facts.dtype(values["y0"]) is not None
    assert proven >= draws / 8


def test_every_rule_has_a_maker():
    assert {name for name, entry in OPERATORS.items() if entry.shapes or entry.types} == {name for _, name in MAKERS}


@pytest.mark.parametrize("key", ON_CPU, ids=".".join)
@since("1.27")  # An older one lacks some operators, and crashes on a Resize.
def test_a_rule_holds_on_the_cpu(key):
    assert_rule_holds(key, 100 if key[1] in INTRICATE.split() else 12, smallest=int(OLD_ORT))


@pytest.mark.gpu
@pytest.mark.parametrize("key", ONLY_ON_CUDA, ids=".".join)
def test_a_rule_holds_on_cuda(key):
    assert_rule_holds(key, 12, ["CUDAExecutionProvider"], smallest=1)


BINARY = "Add Sub Mul Div Mod Min Max Equal Less LessOrEqual Greater GreaterOrEqual"
LARGE = [2**31 - 1, -(2**31) + 1, 2**30, 46341, 2**20]


def integer_arithmetic(seed):
    """A model of random work on short vectors, which are sizes, constants and data near the ends of their types."""
    draw, nodes, constants = random.Random(seed), [], []

    def constant(content, dtype="q"):
        constants.append(numpy_helper.from_array(np.array(content, dtype), f"c{len(constants)}"))
        return constants[-1].name

    def node(op_type, *inputs, **attributes):
        nodes.append(helper.make_node(op_type, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def numbers(dtype):
        return [draw.choice([0, 1, 1, 2, 3, -1, -2, *LARGE, *[2**63 - 1, 2**32] * (dtype == "q")]) for _ in range(2)]

    pools = {"q": [node("Shape", "x"), "data"], "i": [node("Cast", "v0", to=onnx.TensorProto.INT32)]}
    for _ in range(12):
        dtype = draw.choice("qqi")
        a = draw.choice(pools[dtype])
        b = draw.choice([draw.choice(pools[dtype]), constant(numbers(dtype), dtype)])
        op_type = draw.choice([*BINARY.split(), "Add", "Mul", "Neg", "Abs", "Cast", "Cast", "Gather", "Slice", "Tile"])
        if op_type in ("Div", "Mod"):
            result = node(op_type, a, constant([draw.choice([1, 2, 3, -2])], dtype))
        elif op_type in ("Min", "Max"):  # Stock compares int64 beyond 32 bits wrongly on some processors.
            a, b = (node("Cast", each, to=onnx.TensorProto.INT32) for each in (a, b))
            result, dtype = node(op_type, a, b), "i"
        elif op_type in ("Add", "Sub", "Mul"):
            result = node(op_type, a, b)
        elif op_type in BINARY:
            holds = node(op_type, a, b)
            holds = draw.choice([holds, node("Not", holds), node(draw.choice(["And", "Or"]), holds, holds)])
            result = node("Where", holds, a, b)
        elif op_type == "Cast":
            dtype = draw.choice("qi")
            result = node("Cast", a, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        elif op_type == "Gather":
            result = node("Gather", node("Concat", a, b, axis=0), constant([draw.randint(-4, 3), 1]))
        elif op_type == "Slice":
            result = node("Slice", node("Concat", a, b, axis=0), *map(constant, ([-1], [-9], [0], [-2])))
        elif op_type == "Tile":
            grid = node("Transpose", node("Reshape", node("Tile", a, constant([2])), constant([2, 2])))
            result = node("Expand", node("Split", node("Gather", grid, constant(1)), constant([2])), constant([2]))
        else:
            result = node(op_type, a)
        pools[dtype].append(result)
    node("ReduceProd", "v0")
    node("Size", "x")
    node("OneHot", constant([draw.randint(-3, 3)]), constant(3), "v0")
    inputs = [helper.make_tensor_value_info("x", 1, [None, None]), helper.make_tensor_value_info("data", 7, [2])]
    graph = helper.make_graph(nodes, "g", inputs, [onnx.ValueInfoProto(name="v0")], constants)
    feeds = {"x": np.zeros(draw.choice([(0, 70000), (1, 3), (5, 1), (2, 50000)]), "f"), "data": np.array(numbers("q"))}
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), feeds


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_contents_wrap_as_stock_does(first):
    for seed in range(first, first + 50):
        assert_facts_hold(*integer_arithmetic(seed))
