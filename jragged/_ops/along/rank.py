"""Ranks inside rows."""

from __future__ import annotations

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._array import Ragged
from jragged._array.structure import along, equal_offsets
from jragged._core import dtypes
from jragged._dispatch.stacks import rowwise

_METHODS = ("average", "min", "max", "dense", "ordinal")


def _in_order(ordered: Array, offsets: Array, starts: Array, method: str) -> Array:
    """The ranks of sorted rows. `starts` has the first slot of each slot's row."""
    place = K.iota(ordered.shape[0]) - starts + 1
    if method == "ordinal":
        return place.astype(float)
    is_first = (place == 1) | (ordered != jnp.roll(ordered, 1))
    if method == "dense":
        return K.scan(is_first.astype(jnp.int32), offsets, "sum").astype(float)
    is_last = jnp.roll(is_first, -1) | (K.iota(ordered.shape[0]) == offsets[-1] - 1)
    least = K.scan(jnp.where(is_first, place, 0), offsets, "max").astype(float)
    if method == "min":
        return least
    most = K.scan(jnp.where(is_last, place, dtypes.MAX_SLOTS), offsets, "min", reverse=True).astype(float)
    return most if method == "max" else (least + most) / 2


def _of_scalars(values: Array, offsets: Array, method: str) -> Array:
    capacity = values.shape[0]
    starts = K.expand(offsets[:-1], offsets, capacity)
    order = K.keep_live(starts + K.argsort(values, offsets), offsets[-1], -1)
    ranks = _in_order(K.gather(values, order, unique=True), offsets, starts, method)
    if dtypes.is_inexact(values.dtype):
        has_nan = K.reduce(values != values, offsets, "count") > 0
        ranks = jnp.where(K.expand(has_nan, offsets, capacity), jnp.nan, ranks)
    return K.scatter_add(ranks, order, capacity, unique=True)


@K.by_columns
def _of_items(values: Array, offsets: Array, *, method: str) -> Array:
    column = functools.partial(_of_scalars, offsets=offsets, method=method)
    if values.ndim == 1:
        return column(values)
    columns = values.reshape(values.shape[0], math.prod(values.shape[1:]))
    return jax.vmap(column, in_axes=1, out_axes=1)(columns).reshape(values.shape)


@rowwise
def _rank(x: Ragged, *, op: str, axis: int, method: str) -> Ragged:
    def rows(values: Array, offsets: Array) -> Array:
        dtypes.require_real(op, values)
        return _of_items(lax.stop_gradient(values), offsets, method=method)

    def dense(values: Array, axis: int) -> Array:
        moved = jnp.moveaxis(values, axis, -1)
        offsets = equal_offsets(math.prod(moved.shape[:-1]), moved.shape[-1])
        return jnp.moveaxis(rows(moved.ravel(), offsets).reshape(moved.shape), -1, axis)

    return along(op, x, axis, rows, dense)


def rank(
    x: Ragged, /, axis: int = -1, *, method: Literal["average", "min", "max", "dense", "ordinal"] = "average"
) -> Ragged:
    """Each element's rank along `axis`, from 1 and as floats: `[jax.scipy.stats.rankdata(row) for row in x]`.

    Args:
        x: The rows. One that holds a NaN gives NaN throughout. To rank the rest, use `where(isnan(x), inf, x)`.
        axis: The innermost ragged axis, or an item axis.
        method: What equal elements get: the average, least or greatest of their ranks; one rank that leaves no gap
            (`"dense"`); or ranks in their order in the row (`"ordinal"`).

    Examples:
        >>> x = jrg.asarray([[30, 10, 30], [], [5]])
        >>> jrg.rank(x, axis=1).tolist()
        [[2.5, 1.0, 2.5], [], [1.0]]
        >>> jrg.rank(x, axis=1, method="dense").tolist()
        [[2.0, 1.0, 2.0], [], [1.0]]
    """
    if method not in _METHODS:
        raise ValueError(f"jragged.rank: method must be one of {_METHODS}, but is {method!r}.")
    return _rank(x, op="rank", axis=axis, method=method)
