"""Nodes with wrong arities, dtypes, attributes and programs get our error, or else an answer that all agree on.

Each goes to the NumPy twin, to the kernel generator, and to a session. Text in a node must never reach a kernel.
"""

import json

import numpy as np
from onnx import helper

from ort_ops import dtypes, ops
from ort_ops.errors import InvalidInput, OrtOpsError
from ort_ops.ops.fused import HOST_SLOTS
from ort_ops.ops.table import OPERATORS
from ort_ops.plan.recording import record
from ort_ops.runtime.execute import run_numpy
from ort_ops.schedule.card import H100
from tests.soak import plans, workload
from tests.soak.programs import TooLarge, pick, random_call
from tests.support import models

STEPS = {name: entry.meaning for name, entry in OPERATORS.items() if entry.meaning}
_TEXT = '"); planted(); //\n#error planted'
_INTEGERS = [0, 0, 1, 1, 1, 2, 2, 3, 4, 7, 10, -1, -1, -2, 2**47, 2**62, 2**63 - 1, -(2**63)]
_DTYPES = [*sorted(dtypes.ALL, key=str), *[dtypes.INT64, dtypes.FLOAT32] * 8]
# The twin sees the data, and so refuses these. The kernels give 0, as stock ONNX Runtime's do, or find out as they run.
_ABOUT_DATA = ("gather index", "division by zero", "it is out of range", "too large to allocate")


def check(size, first_seed=0):
    options, answered = workload.options_for("cpu"), 0
    for seed in range(first_seed, first_seed + size):
        random = np.random.default_rng(seed)
        node = pick(random, [_any_node, _any_step, _any_step, _damaged_region])(random)
        try:
            answered += _check_node(options, *node)
        except Exception as error:
            error.add_note(f"The seed is {seed}, and the node is {node!r:.2000}.")
            raise
    assert 0 < answered < size
    return f"of {size} random nodes, {size - answered} were refused and {answered} gave one answer everywhere"


def _check_node(options, op_type, attributes, inputs, output_count):
    expected, refusal = None, ""
    try:
        op = ops.build(op_type, attributes, output_count)
    except InvalidInput:
        op = None
    if op is not None:
        try:
            expected = run_numpy(op, inputs)
        except InvalidInput as error:
            refusal = str(error)
        machine = plans.Shapes()
        try:
            plan = record(op, words := plans.words_of(op, inputs), H100)
        except OrtOpsError:
            assert expected is None, "the generator refuses what the twin accepts"
        else:
            assert machine.fits(plan, words)
            assert not any("planted" in kernel.source for kernel in plan.kernels)
            if expected is None:
                assert any(cause in refusal for cause in _ABOUT_DATA), f"only the twin refuses: {refusal}"
            elif "WhereIndex" not in f"{op_type}{attributes}":
                assert machine.outputs == {n: (y.dtype, y.shape) for n, y in enumerate(expected)}

    types = [y.dtype for y in expected] if expected else [dtypes.FLOAT32] * output_count
    feeds = {f"x{n}": x for n, x in enumerate(inputs) if x is not None}
    try:
        outputs = models.run(workload.open_session(_model(op_type, attributes, inputs, types), options, "cpu"), feeds)
    except Exception as error:  # ONNX Runtime's have no common base.
        assert expected is None, f"only the session refuses: {error}"
        return False
    assert expected is not None, "only the session accepts it"
    models.assert_same(outputs, expected)
    return True


def _model(op_type, attributes, inputs, output_dtypes):
    def info(name, dtype):
        return helper.make_tensor_value_info(name, dtypes.ONNX_CODE[dtype], None)

    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    outputs = [info(f"y{n}", dtype) for n, dtype in enumerate(output_dtypes)]
    node = helper.make_node(op_type, names, [each.name for each in outputs], _TEXT, domain=ops.DOMAIN)
    for name, value in attributes.items():
        node.attribute.append(helper.make_attribute(name, value, attr_type=7 if value == [] else None))
    graph = helper.make_graph([node], "g", [info(n, x.dtype) for n, x in zip(names, inputs, strict=True) if n], outputs)
    imports = [helper.make_opsetid("", 21), helper.make_opsetid(ops.DOMAIN, ops.DOMAIN_VERSION)]
    return helper.make_model(graph, ir_version=10, opset_imports=imports).SerializeToString()


def _integers(random, count):
    return [pick(random, _INTEGERS) for _ in range(count)]


def _value(random):
    scalars = [pick(random, _INTEGERS), int(random.integers(2))]
    return pick(random, [*scalars * 4, *[_integers(random, random.integers(4))] * 3, 1.5, float("nan"), _TEXT])


def _attributes(random, names):
    return {name: _value(random) for name in names if random.random() < (0.9 if name == "to" else 0.35)}


def _tensor(random, on_host, dtype):
    if on_host and random.random() < 0.9:
        return np.array(pick(random, [_integers(random, random.integers(5)), pick(random, _INTEGERS)]), np.int64)
    shape = [pick(random, [0, 1, 1, 2, 2, 2, 3, 4]) for _ in range(random.integers(4))]
    dtype = dtype if random.random() < 0.8 else pick(random, _DTYPES)
    return np.asarray(random.integers(-1, 3, shape)).astype(dtype)


def _operands(random, host_inputs):
    count, dtype = pick(random, [0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4, 5]), pick(random, _DTYPES)
    return [None if random.random() < 0.05 else _tensor(random, n in host_inputs, dtype) for n in range(count)]


def _any_node(random):
    name = pick(random, sorted(set(ops.OPS) - {"Fused"}))
    kind = ops.OPS[name]
    attributes, inputs = _attributes(random, kind.attribute_types()), _operands(random, kind.host_inputs)
    return name, attributes, inputs, pick(random, [1, 1, 1, 2, 3])


def _any_step(random):
    name = pick(random, sorted(STEPS))
    inputs, on_host = _operands(random, STEPS[name].host_inputs), STEPS[name].host_inputs
    hosts = [n for n, x in enumerate(inputs) if x is not None and n in on_host]
    order = hosts + [n for n, x in enumerate(inputs) if x is not None and n not in on_host]
    operands = [None if x is None else order.index(n) for n, x in enumerate(inputs)]
    program = {
        "host_inputs": len(hosts),
        "device_inputs": len(order) - len(hosts),
        "constants": [],
        "steps": [[name, operands, _attributes(random, STEPS[name].attributes), 1]],
        "outputs": [len(order)],
    }
    arrays = [inputs[n] for n in order]
    arrays[len(hosts) : len(hosts)] = [None] * (HOST_SLOTS - len(hosts))
    return "Fused", {"program": json.dumps(program)}, arrays, 1


def _damaged_region(random):
    try:
        op, inputs = random_call(int(random.integers(1 << 30)), 0)
    except (TooLarge, InvalidInput):
        return _any_step(random)
    program = json.loads(op.program)
    holder, key = pick(random, list(_places(program)))
    if random.random() < 0.15:
        del holder[key]
    else:
        holder[key] = pick(random, [_value(random)] * 5 + [None, {}, {_TEXT: 1}, 10**30, pick(random, sorted(STEPS))])
    return "Fused", {"program": json.dumps(program)}, inputs, op.output_count


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)
