import re
from importlib import resources

import pytest

from ort_ops.indexmap.sizes import Code, Trace, log2_ceiling, reciprocal


@pytest.mark.parametrize("bits", [32, 64])
def test_a_reciprocal_divides_exactly_up_to_its_limit(bits):
    limit = 1 << bits - 1
    for divisor in [*range(1, 70), 641, 10007, limit // 3, limit // 2 + 1, limit - 1]:
        multiplier = reciprocal(divisor, bits) % (1 << bits)
        last = (limit - 1) // divisor * divisor
        for number in (0, 1, divisor - 1, divisor, last - 1, last, limit - 1):
            assert (2 * number * multiplier >> bits) >> log2_ceiling(divisor) == number // divisor


def test_a_trace_keeps_its_guards_and_drops_unused_arithmetic():
    trace = Trace()
    size = trace.pure(Code.WORD, 12)
    assert (size * 3).value == 36
    assert size % 4 == 0
    codes = [instruction.code for instruction in trace.live_instructions()]
    assert codes == [Code.WORD, Code.CONSTANT, Code.MODULO, Code.CONSTANT, Code.EXPECT_EQUAL]


def test_the_bridge_numbers_the_instructions_alike():
    header = (resources.files("ort_ops.runtime.bridge") / "bridge.h").read_text()
    assert re.findall(r"\w+", re.search(r"enum Code \{(.*?)\}", header, re.DOTALL)[1]) == [code.name for code in Code]
