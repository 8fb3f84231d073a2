import subprocess
import sys

SCRIPT = """
import sys
from ort_ops.session import preloading

with preloading.rewriter():
    pass
import onnx, onnx_ir, ort_ops

text = '<ir_version: 8, opset_import: ["": 17]> g (float[b,n] x) => (float[b,n] y) { a = Abs(x) y = Neg(a) }'
assert ort_ops.rewrite(onnx.parser.parse_model(text)).report.regions
assert "sympy" not in sys.modules and "ort_ops.session.rewriting" in sys.modules
assert (onnx_ir.SymbolicDim("n + 1") * 2).evaluate({"n": 3}) == 8
import sympy.core

assert type(sympy) is type(sys) and sympy.core.Add is sympy.Add
"""


def test_sympy_is_imported_only_when_a_program_asks_for_it():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
