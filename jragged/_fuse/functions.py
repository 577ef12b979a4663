"""Elementwise primitives on nodes, with the results that XLA gives for NaN, infinities and integers out of range.

The common functions are written out, so that they become vector instructions. Each reduces its argument to a short
interval and sums a Taylor series there, to within a few units in the last place. The others call C's library.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jragged._fuse.graph import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    KINDS,
    Node,
    cast,
    constant,
    from_libm,
    intrinsic,
    node,
    where,
)

_TINY = np.finfo(np.float32).tiny
_LEAST_INT = -(2**31)
# The first part of each has so few digits that its product with a whole number is exact.
_LN2 = 355 / 512, math.log(2) - 355 / 512
_HALF_PI = 1.5707963267341256, 6.077100506506192e-11


def _multiply_add(a: Node, b: Any, c: Any) -> Node:
    """Fused where the processor can. No other product is, so a node that is computed twice has one value."""
    return intrinsic("fmuladd", a, *(x if isinstance(x, Node) else constant(x, a.kind) for x in (b, c)))


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The lowest power is first."""
    total = constant(coefficients[-1], FLOAT)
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


def _exponential(x: Node) -> tuple[Node, Node]:
    """`fraction` and `exponent`, such that `exp(x)` is `(1 + fraction) * 2 ** exponent`."""
    whole, exponent = _nearest(x, 1 / math.log(2))
    rest = _multiply_add(whole, -_LN2[1], _multiply_add(whole, -_LN2[0], x))
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(2, 8)])
    return _multiply_add(rest * rest, series, rest), exponent


def exp(x: Node, halvings: int = 0) -> Node:
    """`e ** x / 2 ** halvings`. The scale is applied in two parts, since it may not fit a float itself."""
    fraction, exponent = _exponential(_clipped(x, -110, 90))
    half = exponent >> 1
    return (fraction + 1) * _power_of_two(half) * _power_of_two(exponent - half - halvings)


def _expm1(x: Node) -> Node:
    fraction, exponent = _exponential(_clipped(x, -20, 89))
    half = _power_of_two(exponent - 1)
    return where(_abs(x) < 1e-20, x, _multiply_add(fraction, half, half - 0.5) * 2)


def log(x: Node) -> Node:
    """With `x = (1 + f) * 2 ** k` and `s = f / (2 + f)`, the logarithm of `1 + f` is `2 * atanh(s)`."""
    bits = cast("bitcast", x, INT)
    exponent = (bits - 0x3F3504F3) >> 23  # Those are the bits of the root of a half.
    f, whole = cast("bitcast", bits - (exponent << 23), FLOAT) - 1, cast("sitofp", exponent, FLOAT)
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
    return intrinsic("copysign", grown / (grown + 2), x)


def _cosh(x: Node) -> Node:
    half = exp(_abs(x), halvings=1)
    return half + 0.25 / half


def _sinh(x: Node) -> Node:
    half, series = exp(_abs(x), halvings=1), _polynomial(x * x, [1 / math.factorial(k) for k in (3, 5, 7, 9)])
    return where(_abs(x) < 1, _multiply_add(x * x * x, series, x), intrinsic("copysign", half - 0.25 / half, x))


def _wave(name: str, x: Node) -> Node:
    """The sine or the cosine. Quarter turns are taken off in double precision, and a huge angle goes to the library."""
    whole, quarters = _nearest(x, 2 / math.pi)
    rest = cast("fpext", x, DOUBLE)
    for part in _HALF_PI:
        rest = _multiply_add(cast("fpext", whole, DOUBLE), -part, rest)
    r = cast("fptrunc", rest, FLOAT)
    odd, even = ([(-1) ** (k // 2) / math.factorial(k) for k in range(first, 11, 2)] for first in (3, 0))
    sine, cosine = _multiply_add(r * r * r, _polynomial(r * r, odd), r), _polynomial(r * r, even)
    quarters += int(name == "cos")
    size = where((quarters & 1).equals(0), sine, cosine)
    is_huge = _abs(x) > 2**17
    return where(is_huge, from_libm(name, x, only=is_huge), where((quarters & 2).equals(0), size, -size))


def _abs(x: Node) -> Node:
    return intrinsic("fabs", x) if x.kind == FLOAT else where(x < 0, -x, x)


def _extreme(wins: Callable[[Node, Node], Node], a: Node, b: Node) -> Node:
    """A NaN wins. A constant goes where it needs no test for that."""
    if b.op == "constant":
        a, b = b, a
    return where(wins(a, b) | a.differs(a) if a.kind == FLOAT else wins(a, b), a, b)


maximum, minimum = functools.partial(_extreme, operator.gt), functools.partial(_extreme, operator.lt)


def _dividing(op: str, a: Node, b: Node) -> Node:
    """The quotient or the remainder. An integer division that would trap is not made."""
    if a.kind == FLOAT:
        return a / b if op == "div" else from_libm("fmod", a, b)
    safe = where(b.equals(0) | (b.equals(-1) & a.equals(_LEAST_INT)), 1, b)
    return where(b.equals(0), -1 if op == "div" else a, node(op, INT, a, safe))


def _integer_power(x: Node, y: int) -> Node:
    if y < 0:
        return 1 / _integer_power(x, -y)
    if y < 2:
        return x if y else constant(1, x.kind)
    half = _integer_power(x, y // 2)
    return half * half * x if y % 2 else half * half


def _power(x: Node, y: Node) -> Node:
    if y.op == "constant" and y.number in range(-4, 5):
        return _integer_power(x, int(y.number))
    return from_libm("pow", x, converted(y, FLOAT))


def converted(x: Node, kind: str) -> Node:
    """`x` as another kind. Floats saturate, and NaN becomes the integer 0."""
    if x.kind == kind:
        return x
    if kind == BOOL:
        return x.differs(0)
    if x.kind == BOOL:
        return where(x, constant(1, kind), 0)
    if kind == FLOAT:
        return constant(x.number, FLOAT) if x.op == "constant" else cast("sitofp", x, FLOAT)
    outside = where(x > 0, -_LEAST_INT - 1, where(x < 0, constant(_LEAST_INT, INT), 0))
    return where(_abs(x) < 2**31, cast("fptosi", x, INT), outside)


def select(index: Node, *cases: Node) -> Node:
    """The case at `index`, or the nearest."""
    chosen = cases[0]
    for number, case in enumerate(cases[1:]):
        chosen = where(index if index.kind == BOOL else index > number, case, chosen)
    return chosen


IDENTITIES = ("copy", "name", "stop_gradient", "jragged_gate", "jragged_poison", "custom_jvp_call")
"""These give their first operand. Only derivatives and other platforms read the rest. See `flatten` for the last."""

EXACT: dict[str, Callable[..., Node]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "neg", "xor")},
    **{name: functools.partial(intrinsic, name) for name in ("floor", "ceil")},
    "eq": Node.equals,
    "ne": Node.differs,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "abs": _abs,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "is_finite": lambda x: _abs(x) < np.inf,
    "select_n": select,
}
"""These give the same bits here as in XLA."""

_ROUNDED: dict[str, Callable[..., Node]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **{name: functools.partial(_dividing, name) for name in ("div", "rem")},
    **{name: functools.partial(_wave, name) for name in ("sin", "cos")},
    **{
        name: functools.partial(from_libm, name)
        for name in ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "erf", "erfc", "exp2", "tan")
    },
    "add_any": operator.add,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "sqrt": functools.partial(intrinsic, "sqrt"),
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "pow": _power,
    "exp": exp,
    "expm1": _expm1,
    "log": log,
    "log1p": _log1p,
    "logistic": lambda x: 1 / (1 + exp(-x)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
}


def function_of(name: str, params: dict[str, Any]) -> Callable[..., Node] | None:
    """The function of nodes for an elementwise primitive, or None."""
    if name == "convert_element_type":
        return lambda x: converted(x, KINDS[params["new_dtype"]])
    if name == "integer_pow":
        return lambda x: _integer_power(x, params["y"])
    if name == "round":
        return functools.partial(intrinsic, "nearbyint" if params["rounding_method"] else "round")
    return EXACT.get(name) or _ROUNDED.get(name)
