"""Symbolic sizes such as `min(n, 3)`: the shapes that hold them, and a static bound on their total over the rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import subjaxprs

from jragged._core.jax_internals import dimensions
from jragged._vmap.errors import NoRuleError

Size: TypeAlias = Any
"""An int, or an expression in the lengths of the ragged arguments."""

Shape: TypeAlias = tuple[Size, ...]

is_length = jax.export.is_symbolic_dim


def length_axes(shape: Shape) -> list[int]:
    """The axes whose size depends on the row."""
    return [axis for axis, size in enumerate(shape) if is_length(size)]


def unit(shape: Sequence[Size]) -> tuple[int, ...]:
    """`shape` with 1 on its length axes."""
    return tuple(1 if is_length(size) else size for size in shape)


def without(shape: Sequence[Size], axes: Sequence[int]) -> Shape:
    """`shape` less `axes`."""
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def replaced(shape: Sequence[Size], axis: int, size: Size) -> Shape:
    """`shape` with `size` on `axis`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def axis_sizes(jaxpr: Any) -> Iterator[Size]:
    """The sizes of the arrays in `jaxpr`, at any depth."""
    for variable in [*jaxpr.invars, *(out for equation in jaxpr.eqns for out in equation.outvars)]:
        yield from getattr(variable.aval, "shape", ())
    for inner in subjaxprs(jaxpr):
        yield from axis_sizes(inner)


def total_bound(size: dimensions.Expression, totals: Mapping[str, int], nrows: int) -> int:
    """A number that the sum of `max(size, 0)` over the rows cannot pass, given such `totals` for the lengths."""

    def walk(node: Any) -> tuple[float, float]:
        """Bounds on the sums of the positive and of the negative parts."""
        if not isinstance(node, tuple):
            return (totals[node], 0) if isinstance(node, str) else (node * nrows, 0)
        (high, low), (other_high, other_low) = walk(node[1]), walk(node[-1])
        match node:
            case ("USub", _):
                return low, high
            case ("Add", _, _):
                return high + other_high, low + other_low
            case ("Sub", _, _):
                return high + other_low, low + other_high
            case ("min", _, _):
                return min(high, other_high), low + other_low
            case ("max", _, _):
                return high + other_high, min(low, other_low)
            case ("Mult", int(factor), _):
                return factor * other_high, factor * other_low
            case ("Mult", ("USub", int(factor)), _):
                return factor * other_low, factor * other_high
            case ("floordiv", _, int(divisor)):
                return high / divisor, low
            case ("floordiv", _, _):
                return high + low, high + low
            case ("mod", _, _):
                return other_high, other_low
        # A product or a power. It has no bound of its own, but a `min` or a `mod` around it may have one.
        return math.inf, math.inf if low or other_low else 0

    bound = walk(size)[0]
    if bound == math.inf:
        raise NoRuleError("it needs an axis whose size is a product of lengths. Keep the two axes apart")
    return int(bound)
