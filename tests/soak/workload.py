"""One node of each type, with inputs of many sizes, the right outputs and inputs that must be refused."""

import contextlib
from unittest import mock

import numpy as np
import onnxruntime

import ort_ops
from ort_ops import ops
from ort_ops.cuda import compiler
from ort_ops.ops.fused import HOST_SLOTS, Program, Step
from tests.support import emulator, models
from tests.support.nodes import Call, model_of

_NEGATED_TWICE_OVER = Program(0, 1, (), (Step("Neg", (0,)), Step("Concat", (0, 1), {"axis": 1})), (2,)).encode()


def routes(device):
    return ["native"] if device == "emulator" else ["native", "extensions"]


@contextlib.contextmanager
def machine(device):
    """On "emulator", nodes of the CPU provider record and replay plans, and their kernels run on the host."""
    with contextlib.ExitStack() as stack:
        if device == "emulator":
            gpu = emulator.gpu()
            stack.enter_context(mock.patch("ort_ops.runtime.nodes.gpu_for", lambda node: gpu))
            stack.enter_context(mock.patch.object(compiler, "function", emulator.function))
        yield


def options_for(device):
    options = models.quiet_options()
    ort_ops.register(options, "cuda" if device == "cuda" else "cpu")
    return options


def open_session(model, options, device, **provider_options):
    provider = "CUDAExecutionProvider" if device == "cuda" else "CPUExecutionProvider"
    session = onnxruntime.InferenceSession(model, options, [(provider, provider_options)], enable_fallback=False)
    assert session.get_providers()[0] == provider
    return session


def model_bytes(calls, route):
    """The model has no bodies, so only our kernels can run it."""
    model = model_of(calls, route, with_bodies=route == "extensions")
    del model.functions[:]
    return model.SerializeToString()


def good(number, route):
    """The calls for case `number`, and their outputs. Each of the first 4,000 cases has a shape of its own."""
    rows, columns = 2 + number % 250, 8 * (2 + number // 250 % 16)
    x = (np.arange(rows * columns, dtype=np.float32) % 251 - number % 7).reshape(rows, columns)
    depth, cut = columns + 1, 4 * (1 + number % 3)
    indices, mask = (np.arange(rows) + number) % depth, x == 3
    cases = [
        (ops.Cast(6), [x], [x.astype(np.int32)]),
        (ops.Tile(), [x, np.array([1, 2 + number % 2])], [np.tile(x, (1, 2 + number % 2))]),
        (ops.Split(2, 1), [x, np.array([cut, columns - cut])], [x[:, :cut], x[:, cut:]]),
        (ops.OneHot(), [indices, np.array(depth)], [np.eye(depth, dtype=np.float32)[indices]]),
        (ops.WhereIndex(), [mask], [np.argwhere(mask)]),
    ]
    if route == "native":
        cases.append((ops.Fused(_NEGATED_TWICE_OVER), [*[None] * HOST_SLOTS, x], [np.hstack([x, -x])]))
    calls = [Call(op, inputs, [each.dtype for each in outputs]) for op, inputs, outputs in cases]
    return calls, [each for _, _, outputs in cases for each in outputs]


def refusing_node(number):
    """Which call of `bad` is refused: Tile, Split or OneHot."""
    return 1 + number % 3


def bad(number, route):
    """Calls of which one must be refused, and a part of the message that no other case has."""
    calls, mark, node = good(number, route)[0], 1_000_000 + number, refusing_node(number)
    position, value, cause = {
        1: (1, -mark, f"repeats (-{mark},"),
        2: (1, mark, f"sections ({mark},"),
        3: (0, mark, f"index {mark} is"),
    }[node]
    calls[node].inputs[position][0] = value
    return calls, f"{calls[node].op.op_type} node 'call/{node}': {cause}"
