"""Index arithmetic in normal form: sums of multiples, `//` and `%` by constants, comparisons.

A `Length` counts as a constant. A term with one as its coefficient is `MUL(term, SIZE)`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from . import lengths
from .dtypes import BOOL, INT64
from .expr import FALSE, TRUE, ZERO, Expr, Role, Variable, in_order, make
from .lengths import Length, capacity, is_ragged, least
from .operations import Op

Terms = dict[Expr, int]

# Below this, sums and strides cannot wrap around, so the laws of the integers hold.
SAFE_MAGNITUDE = 1 << 60
# Subscripts from data are clamped here: far outside any tensor, and far inside the safe range.
_SATURATION = 1 << 40


def _wrapped(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


@lru_cache(maxsize=1024)
def integer(number: int) -> Expr:
    if is_ragged(number):
        return _sized({}, number)
    return make(Op.CONST, (), INT64, _wrapped(int(number)))


@lru_cache(maxsize=1024)
def variable(slot: int, extent: int, role: Role = Role.AXIS) -> Expr:
    """A loop variable. A loop of one step needs none."""
    return ZERO if extent == 1 else make(Op.VAR, (), INT64, Variable(slot, extent, role))


def variables(extents: Iterable[int], first_slot: int = 0) -> tuple[Expr, ...]:
    """One axis for each extent, numbered by position."""
    return tuple(variable(slot, extent) for slot, extent in enumerate(extents, first_slot))


def is_safe(e: Expr) -> bool:
    """Whether `e` is small enough that no sum or stride of it can wrap around."""
    return e.lo > -SAFE_MAGNITUDE and e.hi < SAFE_MAGNITUDE


def is_division(e: Expr) -> bool:
    """Whether `e` is an index `//` or `%` a positive constant."""
    if e.op not in (Op.FLOORDIV, Op.MOD) or e.dtype is not INT64:
        return False
    return e.args[1].op is Op.CONST and e.args[1].value > 0 and is_safe(e.args[0])


def split(e: Expr) -> tuple[Terms, int]:
    """`e` as coefficients of its terms, and a constant."""
    if e.op is Op.CONST:
        return {}, e.value
    if e.op is Op.LINEAR:
        return dict(zip(e.args, e.value[0], strict=True)), e.value[1]
    return {e: 1}, 0


def coefficient(e: Expr, term: Expr) -> int:
    return split(e)[0].get(term, 0)


def parts_of(e: Expr) -> tuple[Terms, int]:
    """As `split`, but lengths are among the coefficients and the constant, and not among the terms."""
    return _with_lengths(*split(e))


def _with_lengths(terms: Terms, constant: int) -> tuple[Terms, int]:
    if not any(map(_has_length, terms)):
        return terms, constant
    gathered: Terms = {}
    for term, c in terms.items():
        if term.op is Op.SIZE:
            constant += c * term.value
        else:
            term, c = (term.args[0], c * term.args[1].value) if _has_length(term) else (term, c)
            gathered[term] = gathered.get(term, 0) + c
    return gathered, constant


def _has_length(term: Expr) -> bool:
    return term.op is Op.SIZE or (term.op is Op.MUL and term.args[1].op is Op.SIZE)


def as_extent(e: Expr) -> int | None:
    """The number or the length that `e` is, if it is one."""
    if e.op is Op.CONST or (e.span and not e.free):
        terms, constant = parts_of(e)
        return None if terms else constant
    return None


def as_division(e: Expr) -> tuple[Expr, int] | None:
    """`(x, divisor)` if `e` is an index `//` or `%` a positive number or length."""
    if e.op not in (Op.FLOORDIV, Op.MOD) or e.dtype is not INT64:
        return None
    divisor = as_extent(e.args[1])
    is_plain = divisor is not None and least(divisor) > 0 and is_safe(e.args[0])
    return (e.args[0], divisor) if is_plain and divisor is not None else None


def combine(*parts: tuple[int, Expr], constant: int = 0) -> Expr:
    """The sum of `factor * e` over the parts, plus a constant."""
    total: Terms = {}
    for factor, e in parts:
        terms, offset = parts_of(e) if type(factor) is Length else split(e)  # type: ignore[comparison-overlap]
        constant += factor * offset
        for term, c in terms.items():
            total[term] = total.get(term, 0) + factor * c
    return linear(total, constant)


def linear(terms: Terms, constant: int = 0) -> Expr:
    """The sum of the terms' multiples and a constant, in normal form."""
    terms, constant = _with_lengths(terms, constant)
    if (joined := _join_digits(terms, constant)) is not None:
        return joined
    if Length in map(type, (constant, *terms.values())):
        return _sized(terms, constant)
    return _sum(terms, constant)


def _sized(terms: Terms, constant: int) -> Expr:
    """A constant gets a term for each monomial, so that sums of lengths can be reasoned about."""

    def size(length: int) -> Expr:
        return make(Op.SIZE, (), INT64, length)

    own: Terms = {}
    for term, factor in terms.items():
        c, length = lengths.content_of(factor)
        own[term if length == 1 else make(Op.MUL, (term, size(length)), INT64)] = c
    monomials = dict(lengths.terms_of(constant))
    offset = monomials.pop((), 0)
    return _sum(own | {size(lengths.polynomial({m: 1})): c for m, c in monomials.items()}, offset)


def _sum(terms: Terms, constant: int) -> Expr:
    kept = {term: _wrapped(c) for term, c in terms.items() if _wrapped(c)}
    if not kept:
        return integer(constant)
    args = tuple(in_order(kept))
    if len(args) == 1 and kept[args[0]] == 1 and constant == 0:
        return args[0]
    return make(Op.LINEAR, args, INT64, (tuple(kept[arg] for arg in args), _wrapped(constant)))


def _join_digits(terms: Terms, constant: int) -> Expr | None:
    """Undo a split into digits: `m * (x // m) + x % m` is `x`."""
    if len(terms) < 2:
        return None
    for low, c in terms.items():
        if low.op is not Op.MOD or c == 0 or not (division := as_division(low)):
            continue
        x, radix = division
        quotient = floordiv(x, radix)
        for high, d in terms.items():
            if d != c * radix or high is low:
                continue
            if high is quotient:
                whole = x
            elif high.op is Op.MOD and (upper := as_division(high)) and upper[0] is quotient:
                whole = mod(x, radix * upper[1])
            else:
                continue
            rest = [(k, term) for term, k in terms.items() if term not in (low, high)]
            return combine((c, whole), *rest, constant=constant)
    return None


def plus(a: Expr, b: Expr | int) -> Expr:
    return combine((1, a), (1, b)) if isinstance(b, Expr) else combine((1, a), constant=b)


def minus(a: Expr, b: Expr) -> Expr:
    return combine((1, a), (-1, b))


def times(e: Expr, factor: int) -> Expr:
    return combine((factor, e))


def _divides(divisor: int, number: int) -> bool:
    return lengths.multiples_and_rest(number, divisor)[1] == 0


def _multiples_and_rest(e: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`(q, r)` with `e = divisor * q + r`, where `q` takes every term that it can."""
    terms, constant = parts_of(e)
    whole = {t: lengths.quotient(c, divisor) for t, c in terms.items() if _divides(divisor, c)}
    q, r = lengths.multiples_and_rest(constant, divisor)
    return linear(whole, q), linear({t: c for t, c in terms.items() if t not in whole}, r)


def _only_quotient(e: Expr, divisor: int) -> int | None:
    """`e // divisor`, if that is the same for all values of the variables."""
    if not is_ragged(divisor) and e.lo // divisor == e.hi // divisor:
        return e.lo // divisor
    if not (e.span or is_ragged(divisor)):
        return None
    first, last = (lengths.quotient(end, divisor) for end in e.ends)
    return first if first == last else None


def split_digits(e: Expr, multiple_of_radix: int = 0) -> tuple[int, Expr, Expr] | None:
    """`(radix, high, low)` with `e = radix * high + low` and `0 <= low < radix`, if there is one."""
    radices, radix = [], multiple_of_radix
    for c in sorted(parts_of(e)[0].values(), key=magnitude, reverse=True):
        radix = lengths.gcd(radix, c)
        if radix != 1 and least(radix) > 0 and radix not in radices:
            radices.append(radix)
    for radix in radices:
        high, low = _multiples_and_rest(e, radix)
        if (carry := _only_quotient(low, radix)) is not None:
            return radix, plus(high, carry), plus(low, -carry * radix)
    return None


def magnitude(number: int) -> int:
    return max(capacity(number), -least(number))


def floordiv(e: Expr, divisor: int) -> Expr:
    """`e // divisor`, for a positive divisor."""
    if divisor == 1:
        return e
    if not (is_safe(e) and least(divisor) > 0):
        return make(Op.FLOORDIV, (e, integer(divisor)), INT64)
    q, r = _multiples_and_rest(e, divisor)
    if (carry := _only_quotient(r, divisor)) is not None:
        return plus(q, carry)
    if digits := split_digits(r, divisor):
        return plus(q, floordiv(digits[1], divisor // digits[0]))
    if division := as_division(r):
        x, inner = division
        if r.op is Op.FLOORDIV:
            return plus(q, floordiv(x, inner * divisor))
        if _divides(divisor, inner):
            return plus(q, mod(floordiv(x, divisor), inner // divisor))
    return plus(q, make(Op.FLOORDIV, (r, integer(divisor)), INT64))


def ceildiv(e: Expr, divisor: int) -> Expr:
    return floordiv(plus(e, divisor - 1), divisor)


def mod(e: Expr, divisor: int) -> Expr:
    """`e % divisor`, for a positive divisor."""
    if divisor == 1:
        return ZERO
    if not (is_safe(e) and least(divisor) > 0):
        return make(Op.MOD, (e, integer(divisor)), INT64)
    _, r = _multiples_and_rest(e, divisor)
    if (carry := _only_quotient(r, divisor)) is not None:
        return plus(r, -carry * divisor)
    for term, c in parts_of(r)[0].items():
        if term.op is Op.MOD and (inner := as_division(term)) and _divides(divisor, c * inner[1]):
            return mod(combine((1, r), (-c, term), (c, inner[0])), divisor)
    if digits := split_digits(r, divisor):
        radix, high, low = digits
        return combine((radix, mod(high, divisor // radix)), (1, low))
    return make(Op.MOD, (r, integer(divisor)), INT64)


def without_mod(e: Expr) -> Expr:
    """`e` with `x % m` written as `x - m * (x // m)`, which lets the digits of a sum cancel."""
    terms, constant = parts_of(e)
    parts = []
    for term, c in terms.items():
        if term.op is Op.MOD and (division := as_division(term)):
            x, radix = division
            parts += [(c, without_mod(x)), (-c * radix, without_mod(floordiv(x, radix)))]
        else:
            parts.append((c, term))
    return combine(*parts, constant=constant)


def smaller(a: Expr, b: Expr) -> Expr:
    """The minimum of two indices, settled now if their ranges allow."""
    if is_safe(a) and is_safe(b):
        gap = minus(b, a)
        if gap.lo >= 0 or gap.hi <= 0:
            return a if gap.lo >= 0 else b
    return make(Op.MIN, tuple(in_order((a, b))), INT64)


def larger(a: Expr, b: Expr) -> Expr:
    """The maximum of two indices, settled now if their ranges allow."""
    least = smaller(a, b)
    return b if least is a else a if least is b else make(Op.MAX, least.args, INT64)


def saturated(e: Expr) -> Expr:
    """`e` with its part from data clamped, so that it can be reasoned about as an index."""
    if is_safe(e):
        return e
    terms, constant = parts_of(e)
    index = linear({t: c for t, c in terms.items() if t.op is Op.VAR or as_division(t)}, constant)
    if max(-index.lo, index.hi) >= _SATURATION // 2:
        index = ZERO
    data = larger(smaller(minus(e, index), integer(_SATURATION)), integer(-_SATURATION))
    return plus(index, data)


def unsaturated(e: Expr) -> Expr | None:
    """The data that `e` clamps, if `saturated` made it."""
    for op, limit in ((Op.MAX, -_SATURATION), (Op.MIN, _SATURATION)):
        if e.op != op or integer(limit) not in e.args:
            return None
        e = e.args[e.args[0] is integer(limit)]
    return e


def nonnegative(e: Expr) -> Expr:
    """The condition `e >= 0`."""
    if e.lo >= 0 or e.hi < 0:
        return TRUE if e.lo >= 0 else FALSE
    if digits := split_digits(e):
        return nonnegative(digits[1])
    terms, constant = split(e)
    if len(terms) == 1:
        ((term, sign),) = terms.items()
        if term.op is Op.FLOORDIV and is_division(term):
            x, divisor = term.args[0], term.args[1].value
            offset = constant * divisor + (divisor - 1 if sign < 0 else 0)
            return nonnegative(combine((sign, x), constant=offset))
    return make(Op.NONNEGATIVE, (e,), BOOL)


def is_zero(e: Expr) -> Expr:
    """The condition `e == 0`."""
    if e.lo > 0 or e.hi < 0 or e.lo == e.hi:
        return TRUE if e.lo == e.hi == 0 else FALSE
    terms, constant = split(e)
    divisor = math.gcd(*terms.values())
    if constant % divisor:
        return FALSE
    if next(iter(terms.values())) < 0:
        divisor = -divisor
    e = linear({term: c // divisor for term, c in terms.items()}, constant // divisor)
    return make(Op.ZERO, (e,), BOOL)


def less(a: Expr, b: Expr) -> Expr:
    """The condition `a < b`."""
    return nonnegative(combine((1, b), (-1, a), constant=-1))


def flat_index(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major position of an element."""
    return combine(*zip(strides_of(shape), indices, strict=True))


def unflatten(position: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """The subscripts of the element at a row-major position."""
    if 0 in shape:
        return (ZERO,) * len(shape)
    digits = [floordiv(position, stride) for stride in strides_of(shape)]
    return (*digits[:1], *map(mod, digits[1:], shape[1:]))


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    """How many elements one step along each axis skips, in row-major order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
