"""Elementwise primitives on nodes, with the results that XLA gives for NaN, infinities and integers out of range."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jragged._fuse import elementary
from jragged._fuse.graph import BOOL, DOUBLE, FLOAT, INT, KINDS, Node, cast, constant, from_libm, intrinsic, node, where

_LEAST_INT = -(2**31)


def _abs(x: Node) -> Node:
    return intrinsic("fabs", x) if x.kind == FLOAT else where(x < 0, -x, x)


def extreme_of_numbers(op: str, a: Node, b: Node) -> Node:
    """The `"max"` or `"min"`, which is unspecified if either is NaN.

    A selection gives its second operand for a tie, as between 0.0 and -0.0. So it is made both ways round, and the bits
    of the two are merged: a maximum is negative if both are, and a minimum if either is.
    """
    wins = operator.gt if op == "max" else operator.lt
    if a.kind != FLOAT:
        return where(wins(a, b), a, b)
    one, other = (cast("bitcast", where(wins(x, y), x, y), INT) for x, y in ((a, b), (b, a)))
    return cast("bitcast", one & other if op == "max" else one | other, a.kind)


def _extreme(op: str, a: Node, b: Node) -> Node:
    """A NaN wins, and 0.0 is greater than -0.0."""
    if a.kind != FLOAT:
        return extreme_of_numbers(op, a, b)
    if b.op == "constant":
        a, b = b, a
    if a.op != "constant" or np.isnan(a.number):
        return where(a.differs(a) | b.differs(b), np.nan, extreme_of_numbers(op, a, b))
    # A comparison with a constant is false for a NaN, and can be told who wins a tie.
    wins_ties = a.number == 0 and np.signbit(a.number) == (op == "min")
    greater, lesser = (a, b) if op == "max" else (b, a)
    return where(greater >= lesser if wins_ties else greater > lesser, a, b)


maximum = functools.partial(_extreme, "max")
minimum = functools.partial(_extreme, "min")


def _add(a: Node, b: Node) -> Node:
    """XLA drops the addition of a constant zero, which would make 0.0 of -0.0."""
    if a.number == 0 or b.number == 0:
        return a if b.number == 0 else b
    return a + b


def beats(op: str, x: Node, best: Node) -> Node:
    """Whether a later `x` takes over as the `"max"` or the `"min"`."""
    return (x > best if op == "max" else x < best) | (x.differs(x) & best.equals(best))


def _remainder(a: Node, b: Node) -> Node:
    """Of floats. It is exact in doubles unless the quotient is huge."""
    wide, divisor = (cast("fpext", x, DOUBLE) for x in (a, b))
    rest = cast("fptrunc", wide - intrinsic("trunc", wide / divisor) * divisor, FLOAT)
    is_unusual = ~((_abs(a) * 2.0**-24 < _abs(b)) & (_abs(b) < np.inf))
    return where(is_unusual, from_libm("fmod", a, b, only=is_unusual), intrinsic("copysign", rest, a))


def _shift(op: str, a: Node, b: Node) -> Node:
    """A shift by 32 or more, or by a negative number, moves all bits out."""
    return where((b >= 0) & (b < 32), node(op, INT, a, b & 31), a >> 31 if op == "ashr" else 0)


def _dividing(op: str, a: Node, b: Node) -> Node:
    """The quotient or the remainder. An integer division that would trap is not made."""
    if a.kind == FLOAT:
        return a / b if op == "div" else _remainder(a, b)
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
    return elementary.power(x, converted(y, FLOAT))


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
    "shift_left": functools.partial(_shift, "shl"),
    "shift_right_arithmetic": functools.partial(_shift, "ashr"),
    "shift_right_logical": functools.partial(_shift, "lshr"),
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
    **{name: getattr(operator, name) for name in ("sub", "mul")},
    **{name: functools.partial(_dividing, name) for name in ("div", "rem")},
    **elementary.BY_NAME,
    "add": _add,
    "add_any": _add,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "pow": _power,
}


def function_of(name: str, params: dict[str, Any]) -> Callable[..., Node] | None:
    """The function of nodes for an elementwise primitive, or None."""
    if name == "convert_element_type":
        return lambda x: converted(x, KINDS[params["new_dtype"]])
    if name == "bitcast_convert_type":
        return lambda x: cast("bitcast", x, KINDS[params["new_dtype"]])
    if name == "integer_pow":
        return lambda x: _integer_power(x, params["y"])
    if name == "round":
        return functools.partial(intrinsic, "nearbyint" if params["rounding_method"] else "round")
    return EXACT.get(name) or _ROUNDED.get(name)
