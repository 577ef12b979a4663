"""The elementary functions of a float, written out so that they become vector instructions.

Each reduces its argument to a short interval and sums a series there, to within a few units in the last place.
The two widths share the formulas, and differ in their bounds and in the lengths of their series.
"""

from __future__ import annotations

import decimal
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from jragged._fuse.conversions import converted
from jragged._fuse.graph import (
    DOUBLE,
    DTYPES,
    FLOAT,
    INT,
    Node,
    bits_of,
    constant,
    from_bits,
    from_libm,
    intrinsic,
    where,
)

T = TypeVar("T")

# Constants in parts. Each part but the last has so few digits that its product with a whole number is exact.
_LN2 = {FLOAT: (355 / 512, math.log(2) - 355 / 512), DOUBLE: (0.6931471803691238, 1.9082149292705877e-10)}
_HALF_PI = {
    FLOAT: (1.5707963267341256, 6.077100506506192e-11),
    DOUBLE: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21),
}

_abs, _sqrt, _with_sign = (functools.partial(intrinsic, name) for name in ("fabs", "sqrt", "copysign"))


def _by_width(x: Node, single: T, double: T) -> T:
    return single if x.kind == FLOAT else double


def _format(x: Node) -> np.finfo[Any]:
    return np.finfo(DTYPES[x.kind])


def _bits(number: float, like: Node) -> int:
    return int(np.array(number, DTYPES[like.kind]).view(_by_width(like, "int32", "int64")))


def _coarse(x: Node) -> Node:
    """`x` with only the first half of its digits. The product of two such numbers is exact."""
    return from_bits(bits_of(x) & -(2 ** _by_width(x, 12, 27)))


def _multiply_add(a: Node, b: Any, c: Any) -> Node:
    """Fused where the processor can. No other product is, so a node that is computed twice has one value."""
    return intrinsic("fmuladd", a, *(x if isinstance(x, Node) else constant(x, a.kind) for x in (b, c)))


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The lowest power is first."""
    total = constant(coefficients[-1], x.kind)
    for coefficient in coefficients[-2::-1]:
        total = _multiply_add(total, x, coefficient)
    return total


def _nearest(x: Node, scale: float) -> tuple[Node, Node]:
    """The whole number nearest `x * scale`, as a float and as an int. A large addend rounds it into the low bits."""
    addend = 1.5 * 2 ** _format(x).nmant
    moved = _multiply_add(x, scale, addend)
    return moved - addend, bits_of(moved) - _bits(addend, x)


def _power_of_two(exponent: Node) -> Node:
    info = _format(from_bits(exponent))
    return from_bits((exponent + (info.maxexp - 1)) << info.nmant)


def _clipped(x: Node, low: float, high: float) -> Node:
    """A NaN stays."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _small_expm1(x: Node) -> Node:
    return _multiply_add(x * x, _polynomial(x, [1 / math.factorial(k) for k in range(2, _by_width(x, 8, 14))]), x)


def _scaled(fraction: Node, exponent: Node) -> Node:
    """`(1 + fraction) * 2 ** exponent`. The scale is applied in two parts, since it may not fit a float itself."""
    half = exponent >> 1
    return (fraction + 1) * _power_of_two(half) * _power_of_two(exponent - half)


def _exponential(x: Node) -> tuple[Node, Node]:
    """`fraction` and `exponent`, such that `exp(x)` is `(1 + fraction) * 2 ** exponent`."""
    whole, exponent = _nearest(x, 1 / math.log(2))
    high, low = _LN2[x.kind]
    rest = _multiply_add(whole, -low, _multiply_add(whole, -high, x))
    return _small_expm1(rest), exponent


def exp(x: Node, halvings: int = 0) -> Node:
    """`e ** x / 2 ** halvings`."""
    fraction, exponent = _exponential(_clipped(x, *_by_width(x, (-110, 90), (-760, 711))))
    return _scaled(fraction, exponent - halvings)


def _expm1(x: Node) -> Node:
    fraction, exponent = _exponential(_clipped(x, *_by_width(x, (-20, 89), (-40, 710))))
    half = _power_of_two(exponent - 1)
    return where(_abs(x) < 1e-20, x, _multiply_add(fraction, half, half - 0.5) * 2)


def _split(x: Node) -> tuple[Node, Node]:
    """A small `f` and a whole `k`, such that `x` is `(1 + f) * 2 ** k`."""
    bits = bits_of(x)
    digits = _format(x).nmant
    exponent = (bits - _bits(math.sqrt(0.5), x)) >> digits
    # Few processors have a vector instruction that makes floats of 64-bit integers.
    return from_bits(bits - (exponent << digits)) - 1, converted(converted(exponent, INT), x.kind)


def log(x: Node) -> Node:
    """With `s = f / (2 + f)`, the logarithm of `1 + f` is `2 * atanh(s)`."""
    f, whole = _split(x)
    s = f / (f + 2)
    tail = _polynomial(s * s, [2 / k for k in range(3, _by_width(x, 11, 23), 2)]) * (s * s)
    high, low = _LN2[x.kind]
    near = _multiply_add(whole, high, _multiply_add(whole, low, _multiply_add(s, tail - f, f)))
    # XLA treats subnormal numbers as zeros.
    tiny = _format(x).tiny
    below = where(x > -tiny, constant(-np.inf, x.kind), np.nan)
    return where(x >= tiny, where(x < np.inf, near, x), below)


def _log1p(x: Node) -> Node:
    total = x + 1
    lost = where((total > 0) & (total < _by_width(x, 2**20, 2**50)), (x - (total - 1)) / total, 0)
    return where(total.equals(1), x, log(total) + lost)


def _tanh(x: Node) -> Node:
    grown = _expm1(_clipped(_abs(x), 0, _by_width(x, 10, 20)) * 2)
    return _with_sign(grown / (grown + 2), x)


def _cosh(x: Node) -> Node:
    half = exp(_abs(x), halvings=1)
    return half + 0.25 / half


def _sinh(x: Node) -> Node:
    half = exp(_abs(x), halvings=1)
    series = _polynomial(x * x, [1 / math.factorial(k) for k in range(3, _by_width(x, 11, 21), 2)])
    return where(_abs(x) < 1, _multiply_add(x * x * x, series, x), _with_sign(half - 0.25 / half, x))


def _wave(name: str, x: Node) -> Node:
    """The sine or the cosine. Quarter turns are taken off in double precision, and a huge angle goes to the library."""
    whole, quarters = _nearest(x, 2 / math.pi)
    rest = converted(x, DOUBLE)
    for part in _HALF_PI[x.kind]:
        rest = _multiply_add(converted(whole, DOUBLE), -part, rest)
    r = converted(rest, x.kind)
    stop = _by_width(x, 11, 19)
    odd, even = ([(-1) ** (k // 2) / math.factorial(k) for k in range(first, stop, 2)] for first in (3, 0))
    sine = where(x.equals(0), x, _multiply_add(r * r * r, _polynomial(r * r, odd), r))
    cosine = _polynomial(r * r, even)
    quarters += int(name == "cos")
    size = where((quarters & 1).equals(0), sine, cosine)
    is_huge = _abs(x) > _by_width(x, 2**17, 2**20)
    return where(is_huge, from_libm(name, x, only=is_huge), where((quarters & 2).equals(0), size, -size))


def _scaled_log2(x: Node, y: Node) -> tuple[Node, Node]:
    """Two doubles whose sum is `y * log2(x)`, with more digits than `x` has, since `y` multiplies any error.

    For a float one double is enough. For a double, each step keeps a `_coarse` part, whose products are exact, and a
    remainder. The series is written as `log(1 + f) = 2 / 3 * s * (3 + s ** 2 + tail)`.
    """
    f, whole = (converted(part, DOUBLE) for part in _split(x))
    y = converted(y, DOUBLE)
    inverse = 1 / (f + 2)
    s = f * inverse
    if x.kind == FLOAT:
        series = _polynomial(s * s, [2 / k / math.log(2) for k in range(1, 13, 2)])
        return _multiply_add(s, series, whole) * y, constant(-0.0, DOUBLE)

    def parted(large: Node, small: Node) -> tuple[Node, Node]:
        high = _coarse(large + small)
        return high, small - (high - large)

    divisor, divisor_low = parted(constant(2, DOUBLE), f)
    s_high = _coarse(s)
    s_low = (f - s_high * divisor - s_high * divisor_low) * inverse
    square = s_high * s_high
    tail = _polynomial(s * s, [3 / k for k in range(5, 27, 2)]) * ((s * s) * (s * s)) + s_low * (s_high + s)
    series = _coarse(3 + square + tail)
    series_low = tail - (series - 3 - square)
    product, product_low = parted(s_high * series, s_low * series + series_low * s)
    scale = Fraction(2, 3) / Fraction(decimal.Context(prec=40).ln(2))
    scale_high = float(np.float32(scale))
    fraction = product * scale_high
    fraction_low = product * float(scale - Fraction(scale_high)) + product_low * float(scale)
    log2 = _coarse(whole + fraction + fraction_low)
    log2_low = fraction_low - (log2 - whole - fraction)
    y = _clipped(y, -(2.0**70), 2.0**70)
    return _coarse(y) * log2, (y - _coarse(y)) * log2 + y * log2_low


def _exp2(high: Node, low: Node, kind: str) -> Node:
    """`2 ** (high + low)`, as a node of `kind`."""
    bound = 160 if kind == FLOAT else 1100
    whole, exponent = _nearest(converted(_clipped(high + low, -bound, bound), kind), 1)
    rest = _clipped(high - converted(whole, high.kind) + low, -1, 1)
    return _scaled(_small_expm1(converted(rest * math.log(2), kind)), exponent)


def power(x: Node, y: Node) -> Node:
    """`x ** y`. Infinities and NaN go to the library."""
    if x.number is not None and _format(x).tiny <= x.number < np.inf and x.number != 1:
        return _exp2(*_scaled_log2(x, y), x.kind)  # Such a base has no special case.
    at_zero = where(y > 0, 0, where(y < 0, constant(np.inf, x.kind), 1))
    size = where(_abs(x) < _format(x).tiny, at_zero, _exp2(*_scaled_log2(_abs(x), y), x.kind))
    is_whole, is_even = (intrinsic("floor", own).equals(own) for own in (y, y * 0.5))
    found = where(is_whole, where(is_even, size, _with_sign(size, x)), where(x < 0, np.nan, size))
    is_unusual = ~((_abs(x) < np.inf) & (_abs(y) < np.inf))
    return where(is_unusual, from_libm("pow", x, y, only=is_unusual), found)


def remainder(a: Node, b: Node) -> Node:
    """`fmod`, which is exact. A huge quotient goes to the library, as does one that rounding has made too large."""
    size, divisor = (converted(_abs(x), DOUBLE) for x in (a, b))
    quotient = intrinsic("trunc", size / divisor)
    high = divisor if a.kind == FLOAT else _coarse(divisor)
    rest = size - quotient * high - quotient * (divisor - high)
    is_unusual = ~((quotient < 2**26) & (rest >= 0) & (divisor > 1e-280) & (divisor < np.inf))
    return where(is_unusual, from_libm("fmod", a, b, only=is_unusual), _with_sign(converted(rest, a.kind), a))


def _atan2(y: Node, x: Node) -> Node:
    """Mirrors bring the point within a sixteenth of a turn of the axis."""
    is_steep = _abs(y) > _abs(x)
    low, high = where(is_steep, _abs(x), _abs(y)), where(is_steep, _abs(y), _abs(x))
    slope = where(low.equals(high), where(high > 0, 1, high), low / high)
    is_far = slope > math.tan(math.pi / 8)
    s = where(is_far, (slope - 1) / (slope + 1), slope)
    series = [(-1) ** (k // 2) / k for k in range(3, _by_width(x, 19, 43), 2)]
    angle = _multiply_add(s * s * s, _polynomial(s * s, series), s)
    angle = where(is_far, angle + math.pi / 4, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return _with_sign(where(bits_of(x) < 0, math.pi - angle, angle), y)


def _area(x: Node, less_one: Node) -> Node:
    """The logarithm of `1 + less_one`, which is `2 * x` where that is huge."""
    is_huge = x > 2**60
    return _log1p(where(is_huge, x, less_one)) + where(is_huge, constant(math.log(2), x.kind), 0)


def _asinh(x: Node) -> Node:
    return _with_sign(_area(_abs(x), _abs(x) + x * x / (1 + _sqrt(1 + x * x))), x)


@functools.cache
def _erfc_series(degree: int, greatest: float) -> list[float]:
    """Fits `erfc(z) * exp(z * z) * (1 + 2 * z)`, which is near 1, by powers of `(z - 2) / (z + 2)`."""

    def exact(u: float) -> float:
        z = 2 * (1 + u) / (1 - u)
        lost_in_square = float(Fraction(z) ** 2 - Fraction(z * z))
        return math.erfc(z) * math.exp(z * z) * (1 + lost_in_square) * (1 + 2 * z)

    # A fit by least squares averages out the rounding of each point, which an interpolation would follow.
    last = (greatest - 2) / (greatest + 2)
    points = (np.polynomial.chebyshev.chebpts1(400) + 1) / 2 * (last + 1) - 1
    fitted = np.polynomial.Chebyshev.fit(points, [exact(float(u)) - 1.125 for u in points], degree) + 1.125
    return [float(x) for x in fitted.convert(kind=np.polynomial.Polynomial).coef]


def _erfc(x: Node) -> Node:
    degree, greatest = _by_width(x, (11, 10.0), (26, 26.6))  # From there on, the result is subnormal.
    z = _clipped(_abs(x), 0, greatest)
    coarse = _coarse(z)
    fall = exp(-(coarse * coarse)) * (1 + _small_expm1((coarse - z) * (coarse + z)))
    tail = _polynomial((z - 2) / (z + 2), _erfc_series(degree, greatest)) / _multiply_add(z, 2, 1) * fall
    return where(x < 0, 2 - tail, tail)


def _erf(x: Node) -> Node:
    series = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(_by_width(x, 11, 19))]
    return where(_abs(x) < 1, x * _polynomial(x * x, series), _with_sign(1 - _erfc(_abs(x)), x))


BY_NAME: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(_wave, name) for name in ("sin", "cos")},
    "tan": lambda x: _wave("sin", x) / _wave("cos", x),
    "asin": lambda x: _atan2(x, _sqrt((1 - x) * (1 + x))),
    "acos": lambda x: _atan2(_sqrt((1 - x) * (1 + x)), x),
    "atan": lambda x: _atan2(x, constant(1, x.kind)),
    "atan2": _atan2,
    "sqrt": _sqrt,
    "rsqrt": lambda x: 1 / _sqrt(x),
    "cbrt": functools.partial(from_libm, "cbrt"),  # XLA calls the library too.
    "exp": exp,
    "exp2": lambda x: _exp2(x, constant(-0.0, x.kind), x.kind),
    "expm1": _expm1,
    "log": log,
    "log1p": _log1p,
    "logistic": lambda x: 1 / (1 + exp(-x)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": lambda x: where(x < 1, np.nan, _area(x, x - 1 + _sqrt((x - 1) * (x + 1)))),
    "atanh": lambda x: _with_sign(_log1p(2 * _abs(x) / (1 - _abs(x))) * 0.5, x),
    "erf": _erf,
    "erfc": _erfc,
}
"""The function for each of JAX's primitives."""
