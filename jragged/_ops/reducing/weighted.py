"""Sums in which each element has a weight: averages and integrals."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jragged import _fuse, _kernels as K
from jragged._array import Axis, Ragged, is_ragged, levels, stack_ndim
from jragged._array.structure import axis_index, numbers, require_innermost, require_ragged
from jragged._core import dtypes
from jragged._dispatch.broadcast import nest, share_rows
from jragged._dispatch.poisoning import one_op
from jragged._dispatch.stacks import rowwise
from jragged._ops import exact
from jragged._ops.arguments import as_operand
from jragged._ops.reducing import calls
from jragged._ops.reducing.axes import Formula, reduce


def _weighted(buffers: dict[str, Array], offsets: Array, fill: Any, *, gives_weight: bool) -> Array:
    dtype = jnp.result_type(*(dtypes.inexact(buffer.dtype) for buffer in buffers.values()))
    values, weights = (K.keep_live(x.astype(dtypes.accumulator(dtype)), offsets[-1]) for x in buffers.values())
    weight = K.reduce(weights, offsets, "sum")
    if gives_weight:
        return weight.astype(dtype)
    # Divide by at least something: where() hides 0/0 from the value, not the gradient.
    mean = K.reduce(values * weights, offsets, "sum") / jnp.where(weight == 0, 1, weight)
    return jnp.where(weight == 0, jnp.full_like(mean, jnp.nan if fill is None else fill), mean).astype(dtype)


_AVERAGE = Formula(_weighted, takes_second=True)


@one_op
def _average(x: Ragged, weights: Any, fill: Any, common: tuple[Any, ...], returned: bool) -> Any:
    def one(gives_weight: bool) -> Any:
        return reduce("average", _AVERAGE, x, *common, fill, second=weights, gives_weight=gives_weight)

    return (one(False), one(True)) if returned else one(False)


def average(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    weights: Ragged | ArrayLike | None = None,
    returned: bool = False,
    fill_value: ArrayLike = jnp.nan,
    keepdims: bool = False,
    max_length: int | None = None,
) -> Any:
    """The weighted mean along `axis`; `axis=1` gives `[jnp.average(row, 0, w) for row, w in zip(x, weights)]`.

    Args:
        x: The rows.
        axis: The axes to remove, or None for all.
        weights: It broadcasts against `x`. A `Ragged` without the item axes has one weight an item, and a vector
            lies along `axis`.
        returned: Give a tuple, with the sums of the weights.
        fill_value: The result where the weights add up to 0, as in an empty row.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.

    Examples:
        >>> x, weights = jrg.asarray([[1.0, 5.0], [], [2.0]]), jrg.asarray([[3, 1], [], [9]])
        >>> jrg.average(x, axis=1, weights=weights).tolist()
        [2.0, nan, 2.0]
    """
    op = "average"
    require_ragged(op, x)
    given = True if weights is None else as_operand(op, weights)
    if isinstance(given, Ragged):
        if given.ndim < x.ndim and given.shape == x.shape[: given.ndim] and len(levels(given)) == len(levels(x)):
            given = given[(..., *[None] * (x.ndim - given.ndim))]
    elif jnp.ndim(given) == 1 and axis is not None and not isinstance(axis, (tuple, list)):
        given = given.reshape(-1, *[1] * (x.ndim - 1 - axis_index(op, x, axis)))  # type: ignore[union-attr]
    return _average(x, given, calls.fill(op, fill_value), (axis, keepdims, max_length), bool(returned))


def _areas(earlier: Array, later: Array, widths: Array) -> Array:
    return (earlier + later) * 0.5 * widths


@rowwise
def _trapezoid(y: Ragged, x: Any, dx: Any, *, op: str, axis: int) -> Any:
    numbers(op, y)
    require_innermost(op, y, axis)
    rank = len(levels(y))
    offsets, (values, *others) = share_rows(op, [y, x] if is_ragged(x) else [y], rank)
    points = others[0] if others else x
    dtype = jnp.result_type(dtypes.inexact(values.dtype), dx if x is None else dtypes.inexact(points.dtype))
    wide, live = dtypes.accumulator(dtype), offsets[-1][-1]
    values = K.keep_live(values.astype(wide), live)
    if is_ragged(x):
        points = K.column(K.keep_live(points, live), values)
    if axis > rank:
        values = jnp.moveaxis(values, axis - rank, -1)
        if x is not None:
            points = jnp.moveaxis(points, axis - rank, -1) if is_ragged(x) else points[(None,) * (values.ndim - 1)]
            dx = exact.difference(points[..., 1:], points[..., :-1], wide)
        return nest(offsets, _areas(values[..., :-1], values[..., 1:], dx).sum(-1).astype(dtype))
    follows = K.keep_live(K.positions(offsets[-1], values.shape[0]) > 0, live)

    def earlier(array: Array) -> Array:
        if _fuse.is_tracing():  # A loop can only move items inside their rows, which XLA would not fuse.
            return K.shift(array, offsets[-1], offsets[-1], array.shape[0], -1)
        return jnp.roll(array, 1, axis=0)

    if x is not None:
        dx = K.keep(follows, exact.difference(points, earlier(points), wide))
    areas = _areas(K.keep(follows, earlier(values)), K.keep(follows, values), dx)
    return nest(offsets[:-1], K.reduce(areas, offsets[-1], "sum").astype(dtype))


def trapezoid(y: Ragged, /, x: Ragged | ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1) -> Any:
    """Integrate along `axis` by the trapezoidal rule: `[jnp.trapezoid(row, t) for row, t in zip(y, x)]`.

    Args:
        y: The rows. One with fewer than two items gives 0.
        x: Where each item lies, as a `Ragged` with the same rows. For an item axis it may be a vector.
        dx: Without `x`, the distance between neighbours.
        axis: The innermost ragged axis, or an item axis.

    Examples:
        >>> jrg.trapezoid(jrg.asarray([[1.0, 3.0, 3.0], [5.0]]), jrg.asarray([[0, 1, 11], [4]])).tolist()
        [32.0, 0.0]
    """
    op = "trapezoid"
    points: Any = as_operand(op, x)
    size = require_ragged(op, y, "y").shape[axis_index(op, y, axis)]
    if isinstance(points, Ragged):
        numbers(op, points)
        fits = points.shape == y.shape or (size is None and points.shape == y.shape[: axis_index(op, y, axis) + 1])
    else:
        fits = points is None or jnp.shape(points) == (size,)
    if not fits or jnp.ndim(dx):
        raise ValueError(
            f"jragged.{op}: for y of shape {y.shape}, x must be a Ragged with the same rows, or along an item axis a "
            "vector, and dx must be a scalar."
        )
    if points is not None and not is_ragged(points):
        points = points[(None,) * stack_ndim(y)]
    return _trapezoid(y, points, dx, op=op, axis=axis)
