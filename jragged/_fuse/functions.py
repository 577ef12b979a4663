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


def _extreme(wins: Callable[[Node, Node], Node], a: Node, b: Node) -> Node:
    """A NaN wins. A constant goes where it needs no test for that."""
    if b.op == "constant":
        a, b = b, a
    return where(wins(a, b) | a.differs(a) if a.kind == FLOAT else wins(a, b), a, b)


maximum, minimum = functools.partial(_extreme, operator.gt), functools.partial(_extreme, operator.lt)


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
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **{name: functools.partial(_dividing, name) for name in ("div", "rem")},
    **elementary.BY_NAME,
    "add_any": operator.add,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "pow": _power,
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
