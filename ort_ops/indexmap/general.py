"""Traces for any size. Each size is also a polynomial over symbols, so many comparisons are proven and need no guard.

A comparison that is not proven is `Open`, and whoever asked says what becomes of it: see `sizes`. What a polynomial
cannot say, such as a minimum, becomes a symbol of its own, with bounds.
"""

import math
from collections.abc import Sequence

from ort_ops.indexmap.sizes import ARITHMETIC, Code, Condition, Open, Size, Trace, Traced, maximum, minimum, value_of
from ort_ops.symbolic.dims import Dim, Monomial, Polynomial, Symbol, dim_of, terms_of

_Range = tuple[float, float]  # Both ends belong to it. They are integers, or infinite.
_ANY: _Range = (-math.inf, math.inf)
_NATURAL: _Range = (0, math.inf)
_FIRST_OWN_SYMBOL = 1 << 20  # Above the numbers of those that the trace is given.
_MOST_TERMS = 16  # A longer polynomial becomes a symbol, so that each operation takes constant time.
_LARGEST = (1 << 63) - 1


class Free(Traced):
    """A size of a general trace. There is one for each polynomial, and its value is only a typical one."""

    __slots__ = ("form",)

    def __init__(self, size: Traced, form: Polynomial) -> None:
        super().__init__(size.trace, size.register, size.value)
        self.form = form

    __hash__ = object.__hash__  # So that a dictionary never asks whether two are equal.


class GeneralTrace(Trace):
    """`assumes` says whether `assume` and `choose` may add guards.

    `answers` are the outcomes of the first comparisons that are required. The later ones follow the typical values.
    """

    is_general = True

    def __init__(self, assumes: bool, answers: Sequence[bool] = ()) -> None:
        super().__init__()
        self.assumes, self.answers = assumes, list(answers)
        self.zeros: list[Polynomial] = []  # What the guards hold to be zero.
        self.wishes: list[tuple[Polynomial, int]] = []
        self.has_assumed = False
        self._asked = 0
        self._sizes: dict[Polynomial, Free] = {}
        self._own: dict[int, Free] = {}
        self._results: dict[tuple[Code, tuple[Size, ...]], Size] = {}
        self._compared: dict[tuple[Code, Size, Size], Condition] = {}
        self._ranges: dict[Dim, _Range] = {}  # Of polynomials that have no constant term.
        self._not_zero: set[Dim] = set()

    def bind(self, symbol: Symbol, size: Traced) -> None:
        """Lets a symbol stand for what `size` holds."""
        if symbol.non_negative:
            self.pure(Code.EXPECT_NOT_LESS, 0, size, 0)
        self._define(symbol, size, _NATURAL if symbol.non_negative else _ANY)

    def multiple(self, size: Traced, factor: int) -> Size:
        if factor == 1:
            return self._symbol(size, _ANY)
        self.pure(Code.EXPECT_EQUAL, 0, self.plain(Code.MODULO, size, factor), 0)
        form = self._symbol(self.plain(Code.DIVIDE, size, factor), _ANY).form * factor
        assert isinstance(form, Polynomial)
        return self._sizes.setdefault(form, Free(size, form))

    def size(self, form: Dim) -> Size:
        """The size that a polynomial over known symbols stands for."""
        if isinstance(form, int) or form in self._sizes:
            return form if isinstance(form, int) else self._sizes[form]
        return sum(math.prod((self._sizes[dim_of(s)] for s in symbols), start=n) for symbols, n in form.terms)

    def plain(self, code: Code, *operands: Size) -> Traced:
        """One instruction, with no polynomial."""
        try:
            value = ARITHMETIC[code](*map(value_of, operands))
        except (ZeroDivisionError, ValueError):  # Typical values need not fit each other.
            value = 1
        return self.pure(code, value, *operands)

    def compute(self, code: Code, *operands: Size) -> Size:
        if (code, operands) not in self._results:
            self._results[code, operands] = self._computed(code, *operands)
        return self._results[code, operands]

    def _computed(self, code: Code, left: Size, *rest: Size) -> Size:
        if code in (Code.ADD, Code.SUBTRACT, Code.MULTIPLY):
            form = ARITHMETIC[code](_form(left), _form(rest[0]))
            if len(terms_of(form)) > _MOST_TERMS:
                return self._symbol(self.plain(code, left, *rest), self._range(form))
            if isinstance(form, Polynomial) and form not in self._sizes:
                self._sizes[form] = Free(self.plain(code, left, *rest), form)
            return self.size(form)
        if code in (Code.DIVIDE, Code.MODULO):
            return self._divided(code, left, *rest)
        if code in (Code.MINIMUM, Code.MAXIMUM):
            low, high = self._range(_form(left) - _form(rest[0]))
            if low >= 0 or high <= 0:
                return left if (high <= 0) == (code is Code.MINIMUM) else rest[0]
            lows, highs = zip(self._range(_form(left)), self._range(_form(rest[0])), strict=True)
            return self._symbol(self.plain(code, left, *rest), (ARITHMETIC[code](*lows), ARITHMETIC[code](*highs)))
        return self._symbol(self.plain(code, left, *rest), _ANY if code is Code.RECIPROCAL else _NATURAL)

    def _divided(self, code: Code, number: Size, divisor: Size) -> Size:
        """A divisor may be 0, and the result is then any number: it is the extent of a tensor that is not read."""
        low, high = self._range(_form(divisor))
        quotient, remainder = _long_division(_form(number), _form(divisor))
        carry = 0 if remainder == 0 else self._quotient(remainder, _form(divisor)) if low >= 0 else None
        if carry is not None:
            return self.size(quotient + carry if code is Code.DIVIDE else remainder - _form(divisor) * carry)
        if low < 0:
            return self._symbol(self.plain(code, number, divisor + self.indicator(divisor == 0)), _ANY)
        least = self._range(_form(number))[0]
        bounds = (0, max(high, 1) - 1) if code is Code.MODULO else (min(least, 0), math.inf)
        return self._symbol(self.plain(code, number, maximum(divisor, 1)), bounds)

    def _quotient(self, number: Dim, divisor: Dim) -> int | None:
        """`number // divisor`, if that is one number for every positive divisor."""
        if isinstance(number, int) and isinstance(divisor, int):
            return number // divisor
        least = max(math.gcd(*(factor for _, factor in terms_of(divisor))), self._range(divisor)[0])
        low, high = self._range(number)
        if low >= 0 and (high < least or self._range(divisor - number)[0] > 0):
            return 0
        return -1 if high < 0 and (low >= -least or self._range(divisor + number)[0] >= 0) else None

    def compare(self, code: Code, left: Size, right: Size) -> Condition:
        if (known := self._compared.get((code, left, right))) is None:
            known = self._compared[code, left, right] = self._comparison(code, left, right)
        return known

    def _comparison(self, code: Code, left: Size, right: Size) -> Condition:
        difference = _form(left) - _form(right)
        low, high = self._range(difference)
        if code is Code.EXPECT_LESS:
            if high < 0 or low >= 0:
                return high < 0
            return Open(self, code, left, right, value_of(left) < value_of(right))
        if low == high or low > 0 or high < 0 or difference in self._not_zero:
            return low == high == 0
        variable, constant = _parts(difference)
        if constant % math.gcd(*(factor for _, factor in terms_of(variable))):
            return False
        return Open(self, code, left, right, value_of(left) == value_of(right))

    def require(self, condition: Open) -> bool:
        if self._asked == len(self.answers):
            self.answers.append(condition.typical)
        answer = self.answers[self._asked]
        self._asked += 1
        self._guard(condition if answer else condition.negated())
        return answer

    def assume(self, condition: Open) -> bool:
        if self.assumes:
            self.has_assumed = True
            self._guard(condition)
        return self.assumes

    def _guard(self, condition: Open) -> None:
        """Records a guard, and knows from then on that it holds."""
        code, left, right = condition.code, condition.left, condition.right
        self.pure(code, 0, left, right)
        self._compared.clear()
        difference = _form(left) - _form(right)
        low, high = self._range(difference)
        if code is Code.EXPECT_UNEQUAL:
            self._not_zero |= {difference, -difference}
            low, high = low + (low == 0), high - (high == 0)
        elif code is Code.EXPECT_LESS:
            high = min(high, -1)
        elif code is Code.EXPECT_NOT_LESS:
            low = max(low, 0)
        else:
            low = high = 0
            if isinstance(difference, Polynomial):
                self.zeros.append(difference)
        variable, constant = _parts(difference)
        self._ranges[variable], self._ranges[-variable] = (
            (low - constant, high - constant),
            (constant - high, constant - low),
        )

    def indicator(self, condition: Condition) -> Size:
        if not isinstance(condition, Open):
            return int(condition)
        left, right = condition.left, condition.right
        flag = self._is_less(left, right)
        if condition.code in (Code.EXPECT_EQUAL, Code.EXPECT_UNEQUAL):
            flag = flag + self._is_less(right, left)
        flag = self._opaque(flag, (0, 1))
        return flag if condition.code in (Code.EXPECT_LESS, Code.EXPECT_UNEQUAL) else self._opaque(1 - flag, (0, 1))

    def _is_less(self, left: Size, right: Size) -> Size:
        """1 or 0. Beside a constant nothing overflows, so a host word may be any int64."""
        if isinstance(right, int):
            return right - maximum(minimum(left, right), right - 1)
        if isinstance(left, int):
            return maximum(minimum(right, min(left + 1, _LARGEST)), left) - left
        return maximum(minimum(right - left, 1), 0)

    def choose(self, condition: Open, then: Size, otherwise: Size) -> Size:
        if _form(then) == _form(otherwise):
            return then
        if self.assumes:
            self.has_assumed = True
            return then if self.require(condition) else otherwise
        flag = self.indicator(condition)
        lows, highs = zip(self._range(_form(then)), self._range(_form(otherwise)), strict=True)
        chosen = self.plain(Code.ADD, flag * then, (1 - flag) * otherwise)
        return self._symbol(chosen, (min(lows), max(highs)))

    def wish(self, size: Traced, multiple: int) -> None:
        assert isinstance(size, Free)
        self.wishes.append((size.form, multiple))

    def _opaque(self, size: Size, bounds: _Range) -> Size:
        """`size` as one symbol, so that products of it stay short."""
        return self._symbol(size, bounds) if isinstance(size, Traced) else size

    def _symbol(self, size: Traced, bounds: _Range) -> Free:
        number = _FIRST_OWN_SYMBOL + size.register
        if number not in self._own:
            self._own[number] = self._define(Symbol(number, size.value, bounds[0] >= 0, False), size, bounds)
        return self._own[number]

    def _define(self, symbol: Symbol, size: Traced, bounds: _Range) -> Free:
        form = dim_of(symbol)
        self._sizes[form], self._ranges[form] = Free(size, form), bounds
        return self._sizes[form]

    def _range(self, form: Dim) -> _Range:
        if isinstance(form, int):
            return form, form
        variable, constant = _parts(form)
        low: float = 0
        high: float = 0
        for symbols, factor in terms_of(variable):
            term: _Range = (factor, factor)
            for symbol in symbols:
                ends = [a * b if a and b else 0 for a in term for b in self._ranges[dim_of(symbol)]]
                term = min(ends), max(ends)
            low, high = low + term[0], high + term[1]
        known = self._ranges.get(variable, _ANY)
        return max(low, known[0]) + constant, min(high, known[1]) + constant


def _form(size: Size) -> Dim:
    assert isinstance(size, int | Free)
    return size if isinstance(size, int) else size.form


def _parts(form: Dim) -> tuple[Dim, int]:
    """The polynomial without its constant term, and that term, which comes first."""
    if isinstance(form, int):
        return 0, form
    return (form, 0) if form.terms[0][0] else (Polynomial(form.terms[1:]), form.terms[0][1])


def _long_division(number: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """A quotient and a remainder, which has no term that the divisor's leading one divides."""

    def leading(form: Dim) -> tuple[Monomial, int]:
        return max(terms_of(form), key=lambda term: (len(term[0]), [symbol.number for symbol in term[0]]))

    def term(symbols: Sequence[Symbol], factor: int) -> Dim:
        return Polynomial(((tuple(symbols), factor),)) if symbols else factor

    lead, lead_factor = leading(divisor)
    quotient: Dim = 0
    remainder: Dim = 0
    while number != 0:
        symbols, factor = leading(number)
        rest = list(symbols)
        for symbol in lead:
            if symbol in rest:
                rest.remove(symbol)
        if len(rest) == len(symbols) - len(lead) and factor % lead_factor == 0:
            part = term(rest, factor // lead_factor)
            quotient, number = quotient + part, number - part * divisor
        else:
            remainder, number = remainder + term(symbols, factor), number - term(symbols, factor)
    return quotient, remainder
