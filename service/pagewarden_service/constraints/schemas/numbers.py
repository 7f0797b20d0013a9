"""Spells exactly the plain decimals of a range, or the multiples of a step."""

import decimal
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from functools import partial

from pagewarden_service.constraints.schemas import terminals as t
from pagewarden_service.constraints.schemas.document import SchemaError
from pagewarden_service.constraints.schemas.shapes import Bound, Numbers, has_room
from pagewarden_service.constraints.schemas.terminals import Terminal

_WHOLE = "(?:0|[1-9][0-9]*)"
_INTEGER, _FRACTIONAL = t.regex(_WHOLE), t.regex(rf"{_WHOLE}\.[0-9]+")
# With a larger exponent, a parser would soon read infinity.
_ANY_NUMBER = t.regex(rf"-?{_WHOLE}(?:\.[0-9]+)?(?:[eE](?:-[0-9]+|\+?[0-2]?[0-9]?[0-9]))?")
_MINUS, _POINT = t.literal("-"), t.literal(".")
_ZEROS, _SOME_ZEROS = t.regex("0*"), t.regex("0+")
_ZERO, _ONE = Bound(Fraction(0), False, Fraction(0)), Fraction(1)

_EXACT = decimal.Context(prec=2000)
_INWARD = decimal.Context(prec=25, rounding=decimal.ROUND_CEILING)
_DOUBLE_DIGITS = 15  # that a double always keeps

_MOST_REMAINDERS = 1500  # one terminal each
_LIBRARY_MODULUS = 10**6  # beyond this, llguidance takes seconds
_SPARE_DIGITS, _MOST_DIGITS = 30, 100


class _TooManyRemaindersError(SchemaError):
    pass


def number_symbol(shape: Numbers) -> Terminal | str:
    try:
        return number_terminal(shape)
    except _TooManyRemaindersError:
        if shape.not_steps:
            raise
        return _library_multiples(shape)


def number_terminal(shape: Numbers) -> Terminal:
    """Leaves out what is within the bounds, but would not be once it is read as a double."""
    if shape == Numbers():
        return _ANY_NUMBER
    if shape.integer and shape.only_value is not None and not shape.not_steps:
        return t.literal(str(shape.only_value))
    if shape.step and not (shape.integer and shape.step == 1):
        multiples = _Multiples(shape.step, integer=shape.integer)
        terminal = _signed(multiples.between, shape, partial(_for_multiples, shape))
    else:
        terminal = _signed(partial(_between, _INTEGER), shape, _for_integers)
        if not shape.integer:
            terminal = t.either(
                terminal, _signed(partial(_between, _FRACTIONAL), shape, _for_doubles)
            )
    if not shape.not_steps:
        return terminal
    # With more digits than a double keeps, a number could round to a multiple.
    short = t.regex(rf"-?[0-9.]{{1,{_DOUBLE_DIGITS + 1}}}")
    unwanted = (number_terminal(Numbers(step=step)) for step in shape.not_steps)
    terminal = t.both(terminal, short, *map(t.other_than, unwanted))
    return t.NOTHING if t.is_empty(terminal) else terminal


def _signed(
    between: Callable[[Bound, Bound | None], Terminal],
    shape: Numbers,
    tighten: Callable[[Bound], Bound],
) -> Terminal:
    """`between` spells a range that does not go below zero."""

    def side(low: Bound | None, high: Bound | None) -> Terminal:
        low = max(low or _ZERO, _ZERO)
        return between(low, high) if has_room(low, high, None) else t.NOTHING

    low, high = (bound and tighten(bound) for bound in (shape.low, shape.high))
    if low and low.value >= 0:
        return side(low, high)
    return t.either(side(low, high), t.sequence(_MINUS, side(high, low)))


def _library_multiples(shape: Numbers) -> str:
    """llguidance divides as it reads, so any step will do, but its ranges hold only doubles."""
    assert shape.step
    step, largest = shape.step, Fraction(10**_DOUBLE_DIGITS, _scale(shape.step))
    schema: dict[str, object] = {"type": "integer" if step.denominator == 1 else "number"}
    for keyword, bound, sign in (("minimum", shape.low, 1), ("maximum", shape.high, -1)):
        if bound is not None:
            edge = max(bound, Bound(-largest, False, -largest)).first_multiple(step)
            if edge > largest:
                raise _too_many(step)
            schema[keyword] = float(sign * edge)
    if step * _scale(step) > _LIBRARY_MODULUS:
        raise _too_many(step)
    options = {"whitespace_flexible": False}
    return "%json " + json.dumps(schema | {"multipleOf": float(step), "x-guidance": options})


def _for_integers(bound: Bound) -> Bound:
    first = bound.first_multiple(_ONE)
    first = max(first, bound._replace(value=bound.as_read).first_multiple(_ONE))
    return Bound(first, False, first)


def _for_doubles(bound: Bound) -> Bound:
    first = float(bound.as_read)
    if first < bound.as_read or (first == bound.as_read and bound.exclusive):
        first = math.nextafter(first, math.inf)
    if math.isinf(before := math.nextafter(first, -math.inf)) or math.isinf(first):
        return bound
    halfway = (Fraction(before) + Fraction(first)) / 2
    if halfway < bound.value:
        return bound
    edge = Fraction(_INWARD.divide(halfway.numerator, halfway.denominator))
    return max(bound, Bound(edge, float(edge) < first, edge))


def _for_multiples(shape: Numbers, bound: Bound) -> Bound:
    if shape.integer:
        return _for_integers(bound)
    if abs(bound.value) < 2**53:  # a double holds every integer here
        return _for_doubles(bound)
    return max(_for_doubles(bound), _for_integers(bound))


def _between(form: Terminal, low: Bound, high: Bound | None) -> Terminal:
    conditions = [form]
    if low.value or low.exclusive:
        conditions.append(_at_least(low.value, exclusive=low.exclusive))
    if high:
        conditions.append(t.other_than(_at_least(-high.value, exclusive=not high.exclusive)))
    return t.both(*conditions)


def _digits(value: Fraction) -> str:
    return format(_EXACT.divide(value.numerator, value.denominator), "f")


def _at_least(value: Fraction, *, exclusive: bool) -> Terminal:
    """Of two decimals with as many whole digits, the larger is the later in the alphabet."""
    digits, options, prefix = _digits(value), [], ""
    for character, run in itertools.groupby(digits.rstrip("0.")):
        length = len(list(run))
        if character not in ".9":
            options.append(f"{prefix}{character}{{0,{length - 1}}}[{int(character) + 1}-9]")
        prefix += f"[{character}]{{{length}}}"
    options.append(f"{prefix}[0.]*[1-9]" if exclusive else prefix)
    whole = len(digits.partition(".")[0])
    as_long = t.regex(rf"[0-9]{{{whole}}}(?:\.[0-9]*)?")
    later = t.regex(f"(?:{'|'.join(options)})[0-9.]*")
    return t.either(t.regex(f"[0-9]{{{whole + 1}}}[0-9.]*"), t.both(as_long, later))


def _scale(step: Fraction) -> int:
    """The least power of ten that makes the step whole."""
    scale = 1
    while scale % step.denominator:
        scale *= 10
    return scale


def _too_many(step: Fraction) -> _TooManyRemaindersError:
    return _TooManyRemaindersError(
        f"cannot be enforced: multipleOf {_digits(step)[:40]} has too many digits for its range",
        "multipleOf",
    )


class _Multiples:
    """An automaton whose state is the digits left, their range, and the remainder that is due.

    Numbers are counted in units of the step's last place. A terminal cannot loop back, so their
    length has a limit, unless the last digits alone decide.
    """

    def __init__(self, step: Fraction, *, integer: bool) -> None:
        self._step, self._integer, self._scale = step, integer, _scale(step)
        self._places, self._modulus = len(str(self._scale)) - 1, int(step * self._scale)
        self._states: dict[tuple[int, int, int, int], Terminal] = {}
        lengths = range(self._places + 1, self._places + _SPARE_DIGITS)
        self._decisive = next((n for n in lengths if 10**n % self._modulus == 0), None)

    def between(self, low: Bound, high: Bound | None) -> Terminal:
        first = int(low.first_multiple(self._step) * self._scale)
        shortest = max(len(str(first)), self._places + 1)
        if high:
            last = int(-high.first_multiple(self._step) * self._scale)
            last = last if self._decisive else min(last, 10 ** (shortest + _MOST_DIGITS))
        elif self._decisive:
            last = 10 ** max(shortest, self._decisive) - 1
        else:
            last = 10 ** (shortest + _SPARE_DIGITS) - 1
        longest = max(len(str(last)), shortest)
        options = [
            self._rest(length, 0, first if length == shortest else 10 ** (length - 1), last)
            for length in range(shortest, longest + 1)
        ]
        if self._decisive and not high:
            start = t.regex(f"[1-9][0-9]{{{longest - self._decisive},}}")
            options.append(t.sequence(start, self._rest(self._decisive, 0, 0, last)))
        return t.either(*options)

    def _rest(self, left: int, needed: int, low: int, high: int) -> Terminal:
        low, high = max(low, 0), min(high, 10**left - 1)
        if low + (needed - low) % self._modulus > high:
            return t.NOTHING
        if known := self._states.get(key := (left, needed, low, high)):
            return known
        if len(self._states) > _MOST_REMAINDERS:
            raise _too_many(self._step)
        digits_to: dict[Terminal, str] = defaultdict(str)
        for digit in range(10 if left else 0):
            value = digit * 10 ** (left - 1)
            after = self._rest(
                left - 1, (needed - value) % self._modulus, low - value, high - value
            )
            digits_to[after] += str(digit)
        options = [t.sequence(t.regex(f"[{digits}]"), after) for after, digits in digits_to.items()]
        state = t.either(*options) if left else _ZEROS
        if left == self._places:
            state = (
                t.NOTHING if self._integer else t.sequence(_POINT, state if left else _SOME_ZEROS)
            )
        if left <= self._places and needed == low == 0:  # zeros at the end may be left out
            state = t.either(state, t.EMPTY)
        self._states[key] = state
        return state
