"""The elementary functions of a float, written out so that they become vector instructions.

Each reduces its argument to a short interval and sums a series there, to within a few units in the last place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jragged._fuse.graph import DOUBLE, FLOAT, INT, Node, cast, constant, from_libm, intrinsic, where

_TINY = np.finfo(np.float32).tiny
# The first part of each has so few digits that its product with a whole number is exact.
_LN2 = 355 / 512, math.log(2) - 355 / 512
_HALF_PI = 1.5707963267341256, 6.077100506506192e-11

_abs, _sqrt, _with_sign = (functools.partial(intrinsic, name) for name in ("fabs", "sqrt", "copysign"))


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
    moved = _multiply_add(x, scale, 3 * 2**22)
    return moved - 3 * 2**22, cast("bitcast", moved, INT) - 0x4B400000


def _power_of_two(exponent: Node) -> Node:
    return cast("bitcast", (exponent + 127) << 23, FLOAT)


def _clipped(x: Node, low: float, high: float) -> Node:
    """A NaN stays."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _small_expm1(x: Node) -> Node:
    return _multiply_add(x * x, _polynomial(x, [1 / math.factorial(k) for k in range(2, 8)]), x)


def _scaled(fraction: Node, exponent: Node) -> Node:
    """`(1 + fraction) * 2 ** exponent`. The scale is applied in two parts, since it may not fit a float itself."""
    half = exponent >> 1
    return (fraction + 1) * _power_of_two(half) * _power_of_two(exponent - half)


def _exponential(x: Node) -> tuple[Node, Node]:
    """`fraction` and `exponent`, such that `exp(x)` is `(1 + fraction) * 2 ** exponent`."""
    whole, exponent = _nearest(x, 1 / math.log(2))
    rest = _multiply_add(whole, -_LN2[1], _multiply_add(whole, -_LN2[0], x))
    return _small_expm1(rest), exponent


def exp(x: Node, halvings: int = 0) -> Node:
    """`e ** x / 2 ** halvings`."""
    fraction, exponent = _exponential(_clipped(x, -110, 90))
    return _scaled(fraction, exponent - halvings)


def _expm1(x: Node) -> Node:
    fraction, exponent = _exponential(_clipped(x, -20, 89))
    half = _power_of_two(exponent - 1)
    return where(_abs(x) < 1e-20, x, _multiply_add(fraction, half, half - 0.5) * 2)


def _split(x: Node) -> tuple[Node, Node]:
    """A small `f` and a whole `k`, such that `x` is `(1 + f) * 2 ** k`."""
    bits = cast("bitcast", x, INT)
    exponent = (bits - 0x3F3504F3) >> 23  # Those are the bits of the root of a half.
    return cast("bitcast", bits - (exponent << 23), FLOAT) - 1, cast("sitofp", exponent, FLOAT)


def log(x: Node) -> Node:
    """With `s = f / (2 + f)`, the logarithm of `1 + f` is `2 * atanh(s)`."""
    f, whole = _split(x)
    s = f / (f + 2)
    tail = _polynomial(s * s, [2 / k for k in (3, 5, 7, 9)]) * (s * s)
    near = _multiply_add(whole, _LN2[0], _multiply_add(whole, _LN2[1], _multiply_add(s, tail - f, f)))
    # XLA treats subnormal numbers as zeros.
    below = where(x > -_TINY, constant(-np.inf, FLOAT), np.nan)
    return where(x >= _TINY, where(x < np.inf, near, x), below)


def _log1p(x: Node) -> Node:
    total = x + 1
    lost = where((total > 0) & (total < 2**20), (x - (total - 1)) / total, 0)
    return where(total.equals(1), x, log(total) + lost)


def _tanh(x: Node) -> Node:
    grown = _expm1(_clipped(_abs(x), 0, 10) * 2)
    return _with_sign(grown / (grown + 2), x)


def _cosh(x: Node) -> Node:
    half = exp(_abs(x), halvings=1)
    return half + 0.25 / half


def _sinh(x: Node) -> Node:
    half, series = exp(_abs(x), halvings=1), _polynomial(x * x, [1 / math.factorial(k) for k in (3, 5, 7, 9)])
    return where(_abs(x) < 1, _multiply_add(x * x * x, series, x), _with_sign(half - 0.25 / half, x))


def _wave(name: str, x: Node) -> Node:
    """The sine or the cosine. Quarter turns are taken off in double precision, and a huge angle goes to the library."""
    whole, quarters = _nearest(x, 2 / math.pi)
    rest = cast("fpext", x, DOUBLE)
    for part in _HALF_PI:
        rest = _multiply_add(cast("fpext", whole, DOUBLE), -part, rest)
    r = cast("fptrunc", rest, FLOAT)
    odd, even = ([(-1) ** (k // 2) / math.factorial(k) for k in range(first, 11, 2)] for first in (3, 0))
    sine = where(x.equals(0), x, _multiply_add(r * r * r, _polynomial(r * r, odd), r))
    cosine = _polynomial(r * r, even)
    quarters += int(name == "cos")
    size = where((quarters & 1).equals(0), sine, cosine)
    is_huge = _abs(x) > 2**17
    return where(is_huge, from_libm(name, x, only=is_huge), where((quarters & 2).equals(0), size, -size))


def power(x: Node, y: Node) -> Node:
    """`x ** y`. The logarithm is a double, since `y` multiplies its error. Infinities and NaN go to the library."""
    f, whole = (cast("fpext", part, DOUBLE) for part in _split(_abs(x)))
    s = f / (f + 2)
    log2 = _multiply_add(s, _polynomial(s * s, [2 / k / math.log(2) for k in range(1, 13, 2)]), whole)
    product = _clipped(log2 * cast("fpext", y, DOUBLE), -160, 130)
    whole, exponent = _nearest(cast("fptrunc", product, FLOAT), 1)
    rest = cast("fptrunc", (product - cast("fpext", whole, DOUBLE)) * math.log(2), FLOAT)
    at_zero = where(y > 0, 0, where(y < 0, constant(np.inf, FLOAT), 1))
    size = where(_abs(x) < _TINY, at_zero, _scaled(_small_expm1(rest), exponent))
    is_whole, is_even = (intrinsic("floor", own).equals(own) for own in (y, y * 0.5))
    found = where(is_whole, where(is_even, size, _with_sign(size, x)), where(x < 0, np.nan, size))
    is_unusual = ~((_abs(x) < np.inf) & (_abs(y) < np.inf))
    return where(is_unusual, from_libm("pow", x, y, only=is_unusual), found)


def _exp2(x: Node) -> Node:
    whole, exponent = _nearest(x := _clipped(x, -160, 130), 1)
    return _scaled(_small_expm1((x - whole) * math.log(2)), exponent)


def _atan2(y: Node, x: Node) -> Node:
    """Mirrors bring the point within a sixteenth of a turn of the axis."""
    is_steep = _abs(y) > _abs(x)
    low, high = where(is_steep, _abs(x), _abs(y)), where(is_steep, _abs(y), _abs(x))
    slope = where(low.equals(high), where(high > 0, 1, high), low / high)
    is_far = slope > math.tan(math.pi / 8)
    s = where(is_far, (slope - 1) / (slope + 1), slope)
    angle = _multiply_add(s * s * s, _polynomial(s * s, [(-1) ** (k // 2) / k for k in range(3, 19, 2)]), s)
    angle = where(is_far, angle + math.pi / 4, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return _with_sign(where(cast("bitcast", x, INT) < 0, math.pi - angle, angle), y)


def _area(x: Node, less_one: Node) -> Node:
    """The logarithm of `1 + less_one`, which is `2 * x` where that is huge."""
    is_huge = x > 2**30
    return _log1p(where(is_huge, x, less_one)) + where(is_huge, constant(math.log(2), FLOAT), 0)


def _asinh(x: Node) -> Node:
    return _with_sign(_area(_abs(x), _abs(x) + x * x / (1 + _sqrt(1 + x * x))), x)


@functools.cache
def _erfc_series() -> list[float]:
    """Fits `erfc(z) * exp(z * z) * (1 + 2 * z)`, which is near 1, by powers of `(z - 2) / (z + 2)`."""

    def exact(u: float) -> float:
        z = 2 * (1 + u) / (1 - u)
        return math.erfc(z) * math.exp(z * z) * (1 + 2 * z)

    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), 11, (-1, 2 / 3))
    return [float(x) for x in fitted.convert(kind=np.polynomial.Polynomial).coef]


def _erfc(x: Node) -> Node:
    z = _clipped(_abs(x), 0, 10)
    coarse = cast("bitcast", cast("bitcast", z, INT) & -4096, FLOAT)  # Its square is exact.
    fall = exp(-(coarse * coarse)) * (1 + _small_expm1((coarse - z) * (coarse + z)))
    tail = _polynomial((z - 2) / (z + 2), _erfc_series()) / _multiply_add(z, 2, 1) * fall
    return where(x < 0, 2 - tail, tail)


def _erf(x: Node) -> Node:
    series = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(11)]
    return where(_abs(x) < 1, x * _polynomial(x * x, series), _with_sign(1 - _erfc(_abs(x)), x))


BY_NAME: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(_wave, name) for name in ("sin", "cos")},
    "tan": lambda x: _wave("sin", x) / _wave("cos", x),
    "asin": lambda x: _atan2(x, _sqrt((1 - x) * (1 + x))),
    "acos": lambda x: _atan2(_sqrt((1 - x) * (1 + x)), x),
    "atan": lambda x: _atan2(x, constant(1, FLOAT)),
    "atan2": _atan2,
    "sqrt": _sqrt,
    "rsqrt": lambda x: 1 / _sqrt(x),
    "cbrt": functools.partial(from_libm, "cbrt"),  # XLA calls the library too.
    "exp": exp,
    "exp2": _exp2,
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
