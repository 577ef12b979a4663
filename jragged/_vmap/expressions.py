"""Expressions in the lengths, such as `min(n, 3)`, as trees: their value for ints, for dimensions and for each row."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jragged._core.jax_internals import dimensions
from jragged._core.jax_internals.dimensions import Expression

T = TypeVar("T")
Operations = Mapping[str, Callable[..., Any]]

_LONGEST_PERIOD = 2**16

_RING: Operations = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Pow": operator.pow,
    "USub": operator.neg,
}


def _dividing(divide: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`divide` with 1 for a divisor of 0, which is met only in rows whose result is empty or is not used."""
    return lambda a, b: divide(a, b + 1 * (b == 0))


_ARITHMETIC: Operations = {**_RING, "floordiv": _dividing(operator.floordiv), "mod": _dividing(operator.mod)}
_ON_INTS: Operations = {**_ARITHMETIC, "min": min, "max": max, "power": lambda a, b: a ** max(b, 0)}
_ON_DIMENSIONS: Operations = {
    **_ARITHMETIC,
    "min": jax.core.min_dim,
    "max": jax.core.max_dim,
    "power": dimensions.power,
}
_ON_ARRAYS: Operations = {**_ARITHMETIC, "min": jnp.minimum, "max": jnp.maximum, "power": jnp.power}


def symbol(source: int) -> str:
    """The name of the length of one source of offsets: `n`, `n1`, `n2` and so on."""
    return f"n{source or ''}"


def filter_symbol(number: int) -> str:
    """The name of the length that a filter gives."""
    return f"k{number}"


def _fold(expression: Expression, values: Mapping[Any, Any], operations: Operations) -> Any:
    if isinstance(expression, int):
        return expression
    if isinstance(expression, str) or expression in values:
        return values[expression]
    name, *operands = expression
    return operations[name](*(_fold(operand, values, operations) for operand in operands))


def nodes(expression: Expression) -> Iterator[Expression]:
    """`expression` and all its parts, the innermost first."""
    for operand in expression[1:] if isinstance(expression, tuple) else ():
        yield from nodes(operand)
    yield expression


def leaves(expression: Expression, kind: type[T]) -> list[T]:
    """The symbols in `expression` if `kind` is `str`, or its numbers if it is `int`."""
    return [node for node in nodes(expression) if isinstance(node, kind)]


def is_plain_sum(expression: Expression) -> bool:
    """Whether `expression` only adds and multiplies, and so cannot be negative."""
    if isinstance(expression, tuple):
        return expression[0] in ("Add", "Mult") and all(map(is_plain_sum, expression[1:]))
    return isinstance(expression, str) or expression >= 0


def _period(expression: Expression) -> int | None:
    """A step in its symbol by which `expression` always grows alike, if it is linear but for division by numbers."""
    match expression:
        case int() | str():
            return 1
        case ("floordiv" | "mod", dividend, int(divisor)):
            period = _period(dividend)
            return period and period * divisor
        case ("Add" | "Sub" | "USub", *operands) | ("Mult", int() | ("USub", int()), *operands):
            periods = [_period(operand) or 0 for operand in operands]
            return math.lcm(*periods) or None
    return None


@functools.lru_cache(maxsize=1024)
def always_holds(expression: Expression, relation: str) -> bool:
    """Whether one period of `expression` shows it to be `== 0`, or `>= 0`, for every length. JAX cannot see that."""
    names = set(leaves(expression, str))
    period = _period(expression)
    if len(names) != 1 or period is None or not 1 < period <= _LONGEST_PERIOD:
        return False
    values = [on_ints(expression, dict.fromkeys(names, length)) for length in range(period + 1)]
    return not any(values) if relation == "==" else min(values) >= 0 and values[-1] >= values[0]


def substituted(expression: Expression, values: Mapping[str, Expression]) -> Expression:
    """`expression` with `values` for some of its symbols. It is a number if no symbol is left."""
    if isinstance(expression, str):
        return values.get(expression, expression)
    if isinstance(expression, int):
        return expression
    found = (expression[0], *(substituted(operand, values) for operand in expression[1:]))
    return found if leaves(found, str) else on_ints(found, {})


def on_ints(expression: Expression, values: Mapping[str, int]) -> int:
    """The value of `expression` for one row."""
    return _fold(expression, values, _ON_INTS)


def on_dimensions(expression: Expression, values: Mapping[Any, Any]) -> Any:
    """`expression` as an int or a symbolic dimension, given `values` for its symbols and perhaps for larger parts."""
    return _fold(expression, values, _ON_DIMENSIONS)


def may_exceed(expression: Expression, longest: Mapping[str, int], limit: int) -> bool:
    """Whether any part of `expression` can pass `limit` in magnitude, for lengths of at most `longest`."""
    bounds: Operations = {
        **_RING,
        "Sub": operator.add,
        "USub": abs,
        "min": max,
        "max": max,
        "floordiv": max,
        "mod": max,
        "power": lambda a, b: a ** min(b, 64),
    }
    return _fold(expression, longest, bounds) > limit


class Estimate(NamedTuple):
    """The value of an expression in each row, where a part of it may be too large for an integer.

    Attributes:
        integer: The value, unless it `overflows`.
        overflows: Whether some part did not fit.
        number: The value as a float, which is right to about five digits unless it `is_rough`.
    """

    integer: Array
    overflows: Array
    number: Array
    is_rough: Array


class _Part(NamedTuple):
    integer: Array
    overflows: Array
    number: Array
    scale: Array  # The rounding error of `number` is a few units in the last place of this.


def on_arrays(expression: Expression, lengths: Mapping[str, Array]) -> Any:
    """The value of `expression` in each row, or an int. No part of it may overflow."""
    return _fold(expression, lengths, _ON_ARRAYS)


def _estimate_step(name: str, *operands: _Part) -> _Part:
    integers, flags, numbers, scales = zip(*operands, strict=True)
    integer, number = _ON_ARRAYS[name](*integers), _ON_ARRAYS[name](*numbers)
    # The margin covers the rounding of `number`.
    overflows = jnp.stack(flags).any(0) | ~(abs(number) < jnp.iinfo(integer.dtype).max * (1 - 2**-20))
    if name == "Mult":
        scale = scales[0] * scales[1]
    elif name in ("Pow", "power"):
        scale = scales[0] ** numbers[1]
    elif name == "floordiv":
        scale = (scales[0] + abs(number) * scales[1]) / abs(numbers[1])
    elif name in ("min", "max"):
        scale = jnp.where(number == numbers[0], *scales)
    else:
        scale = jnp.stack(scales).sum(0)
    # While the integers hold, they are exact, and the float starts afresh from them.
    number = jnp.where(overflows, number, integer)
    return _Part(integer, overflows, number, jnp.where(overflows, scale, abs(number)))


def estimate(expression: Expression, lengths: Mapping[str, Array]) -> Estimate:
    """`expression` for each row, computed side by side in the integers of `lengths` and in floats.

    Python's ints never wrap, so `f` may count on `12 / (n**3 - n)`, and JAX does on the size of an `n` by `n` array.
    """
    like = next(iter(lengths.values()))
    limit = jnp.iinfo(like.dtype).max

    def walk(node: Expression) -> _Part:
        if isinstance(node, tuple):
            return _estimate_step(node[0], *map(walk, node[1:]))
        if isinstance(node, str):
            integer, number, overflows = lengths[node], lengths[node].astype(float), False
        else:
            overflows = abs(node) > limit
            integer, number = jnp.full_like(like, 0 if overflows else node), jnp.full_like(like, float(node), float)
        return _Part(integer, jnp.full_like(like, overflows, bool), number, abs(number))

    integer, overflows, number, scale = walk(expression)
    return Estimate(integer, overflows, number, overflows & ~(scale <= 128 * abs(number)))
