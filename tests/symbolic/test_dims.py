import pytest

from ort_ops.symbolic import dims


@pytest.fixture
def symbols():
    return dims.Symbols()


def test_equal_polynomials_compare_equal_however_they_were_built(symbols):
    a, b = symbols.fresh(3), symbols.fresh(5)
    assert (a + b) * (a - b) == a * a - b * b
    assert (a + 2) - a == 2
    assert a != b
    assert dims.guess(a * b + 1) == 16


def test_a_quotient_is_a_polynomial_only_when_it_is_exact(symbols):
    a, b = symbols.fresh(3), symbols.fresh(5)
    assert symbols.divide(12 * a * b, 4 * b) == 3 * a
    assert symbols.divide(a, 2) == symbols.divide(a, 2)
    assert symbols.divide(a, 2) * 2 != a
    assert symbols.divide(-7, 2) == -3


def test_two_symbols_broadcast_to_neither_of_them(symbols):
    a, b = symbols.fresh(3), symbols.fresh(5)
    both = symbols.broadcast(a, b)
    assert both not in (a, b)
    assert symbols.broadcast(b, a) == symbols.broadcast(both, a) == both
    assert symbols.broadcast(a, 7) == 7
    assert symbols.broadcast(a, symbols.minimum(a, 1024)) == a


def test_bounds_use_only_what_holds_for_every_size(symbols):
    a, signed = symbols.fresh(3), symbols.fresh(3, signed=True)
    assert symbols.minimum(a, a + 1) == symbols.maximum(a, 0) == a
    assert symbols.minimum(a, 1) != 1
    assert symbols.maximum(signed, 0) != signed


def test_repeated_squaring_stays_short(symbols):
    size = symbols.fresh(3) + symbols.fresh(5)
    for _ in range(200):
        size = symbols.bounded(size * size + 1)
    assert len(dims.terms_of(size)) <= dims.MAX_TERMS
