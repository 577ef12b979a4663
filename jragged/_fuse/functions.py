"""Elementwise primitives on nodes, with the results that XLA gives for NaN, infinities and integers out of range."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jragged._fuse import elementary
from jragged._fuse.conversions import as_dtype, converted
from jragged._fuse.graph import (
    BOOL,
    DOUBLE,
    DTYPES,
    INT,
    KINDS,
    Node,
    bits_of,
    cast,
    constant,
    from_bits,
    intrinsic,
    node,
    where,
)


def _abs(x: Node) -> Node:
    return intrinsic("fabs", x) if x.is_float else where(x < 0, -x, x)


def extreme_of_numbers(op: str, a: Node, b: Node) -> Node:
    """The `"max"` or `"min"`, which is unspecified if either is NaN.

    A selection gives its second operand for a tie, as between 0.0 and -0.0. So it is made both ways round, and the bits
    of the two are merged: a maximum is negative if both are, and a minimum if either is.
    """
    wins = operator.gt if op == "max" else operator.lt
    if not a.is_float:
        return where(wins(a, b), a, b)
    one, other = (bits_of(where(wins(x, y), x, y)) for x, y in ((a, b), (b, a)))
    return from_bits(one & other if op == "max" else one | other)


def _extreme(op: str, a: Node, b: Node) -> Node:
    """A NaN wins, and 0.0 is greater than -0.0."""
    if not a.is_float:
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


def _in_total_order(compare: Callable[[Node, Node], Node], *xs: Node) -> Node:
    """A comparison as sorts make it. The bits of a negative float rise as it falls, so they are turned round."""
    keys = [
        where((bits := bits_of(x)) < 0, bits ^ np.iinfo(DTYPES[bits.kind]).max, bits) if x.is_float else x for x in xs
    ]
    return compare(*keys)


def _shift(op: str, a: Node, b: Node) -> Node:
    """A shift by the width or more, or by a negative number, moves all bits out."""
    last = 8 * DTYPES[a.kind].itemsize - 1
    return where((b >= 0) & (b <= last), node(op, a.kind, a, b & last), a >> last if op == "ashr" else 0)


def dividing(op: str, a: Node, b: Node) -> Node:
    """The quotient or the remainder. An integer division that would trap is not made."""
    if a.is_float:
        return a / b if op == "div" else elementary.remainder(a, b)
    overflows = b.equals(-1) & a.equals(np.iinfo(DTYPES[a.kind]).min)
    safe = where(b.equals(0) | overflows, 1, b)
    found = node(op, a.kind, a, safe)
    if a.kind == INT and b.op != "constant":  # No vector instruction divides integers, and doubles do it exactly.
        quotient = cast("fptosi", cast("sitofp", a, DOUBLE) / cast("sitofp", safe, DOUBLE), INT)
        found = quotient if op == "div" else a - quotient * safe
    return where(b.equals(0), -1 if op == "div" else a, found)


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
    return elementary.power(x, converted(y, x.kind))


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
    **{f"{name}_to": functools.partial(_in_total_order, getattr(operator, name)) for name in ("lt", "le")},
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
    **{name: functools.partial(dividing, name) for name in ("div", "rem")},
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
        return lambda x: as_dtype(x, params["new_dtype"])
    if name == "bitcast_convert_type":
        return lambda x: cast("bitcast", x, KINDS[params["new_dtype"]])
    if name == "integer_pow":
        return lambda x: _integer_power(x, params["y"])
    if name == "round":
        return functools.partial(intrinsic, "nearbyint" if params["rounding_method"] else "round")
    return EXACT.get(name) or _ROUNDED.get(name)
