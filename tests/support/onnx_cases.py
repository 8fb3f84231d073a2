"""ONNX's own node tests, made to tempt a rewrite: free sizes, and fusable work and a reader of each output's shape.

`python -m tests.support.onnx_cases` checks them all, in a quarter of an hour. The suite checks a sample.
"""

import copy
import functools
import importlib
import sys
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_tests

import ort_ops
from tests.support.facts import assert_facts_hold
from tests.support.models import Library, plain_session

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_CASTABLE = {helper.np_dtype_to_tensor_dtype(np.dtype(code)) for code in "?bBhHiIqQefd"}


def load(*modules):
    """The cases that these modules of ONNX define, or all."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        if not modules:
            return node_tests.collect_testcases(None)
        return [case for name in modules for case in _defined_by(name)]


@functools.cache
def _defined_by(module):
    """Importing it makes its cases, but only the first time."""
    first = len(node_tests._NodeTestCases)
    importlib.import_module(f"{node_tests.__name__}.{module}")
    return node_tests._NodeTestCases[first:]


def _tempting(case, free):
    """The model with the axes `free` of each input left open, and its feeds. Short integer inputs become constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, feeds = model.graph, {}
    for value, given in list(zip(graph.input, case.data_sets[0][0], strict=True)):
        array = numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given
        array = np.asarray(array) if isinstance(array, np.generic) else array
        is_operand = feeds and isinstance(array, np.ndarray) and array.ndim < 2 and array.size <= 8
        if is_operand and (array.dtype == np.int64 or value.name == "scales"):
            graph.initializer.append(numpy_helper.from_array(array, value.name))
            graph.input.remove(value)
            continue
        feeds[value.name] = array
        for dim in value.type.tensor_type.shape.dim[free] if value.type.HasField("tensor_type") else ():
            dim.Clear()
    for value in [value for value in graph.output if value.type.tensor_type.elem_type in _CASTABLE]:
        y = value.name
        graph.node.extend([
            helper.make_node("Cast", [y], [f"{y}.real"], to=onnx.TensorProto.DOUBLE),
            helper.make_node("Neg", [f"{y}.real"], [f"{y}.negated"]),
            helper.make_node("Shape", [y], [f"{y}.shape"]),
            helper.make_node("Reshape", [f"{y}.negated", f"{y}.shape"], [f"{y}.same"]),
            helper.make_node("Neg", [f"{y}.same"], [f"{y}.work"]),
            helper.make_node("Neg", [f"{y}.shape"], [f"{y}.sizes"]),
        ])  # fmt: skip
        graph.output.remove(value)
        graph.output.append(helper.make_tensor_value_info(f"{y}.work", onnx.TensorProto.DOUBLE, None))
        graph.output.append(helper.make_tensor_value_info(f"{y}.sizes", onnx.TensorProto.INT64, None))
    return model, feeds


def check(case):
    """Returns whether stock ran the case. Raises if a rewrite differs from it, or a fact is false."""
    if any(node.op_type.startswith(_RANDOM) for node in case.model.graph.node):
        return False
    ran = False
    for free, select in ((slice(None), "profitable"), (slice(1), "profitable"), (slice(1), "all")):
        model, feeds = _tempting(case, free)
        try:
            expected = plain_session(model, optimise=False).run(None, copy.deepcopy(feeds))
        except Exception:  # Stock lacks the operator, the opset or the type. Its errors share no base class.
            continue
        ran = True
        assert_facts_hold(model, copy.deepcopy(feeds))
        rewritten = ort_ops.rewrite(model, select=select).model
        restored = ort_ops.restore(rewritten)
        for session in (Library("cpu").session(rewritten), plain_session(rewritten), plain_session(restored, False)):
            outputs = session.run(None, copy.deepcopy(feeds))  # BatchNormalization in training mode edits its inputs.
            for output, got, wanted in zip(model.graph.output, outputs, expected, strict=True):
                if output.name.endswith((".work", ".sizes")):
                    # The default tolerance of ONNX's tests is for float32, and these outputs may have been float16.
                    np.testing.assert_allclose(got, wanted, 4e-3, 1e-3, err_msg=case.name, strict=True)
    return ran


def main():
    ran, failed = 0, 0
    for case in load(*sys.argv[1:]):
        try:
            ran += check(case)
        except Exception as error:
            failed += 1
            print(case.name, " ".join(repr(error).split())[:300], flush=True)
    print(f"{ran} cases agree with stock, and {failed} do not.")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
