"""Ordering inside rows."""

from __future__ import annotations

import math
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._core import dtypes
from jragged._ragged import Ragged, is_ragged, levels, stack_ndim, wrap
from jragged._ragged.broadcast import nest, share_rows
from jragged._ragged.structure import (
    along,
    equal_offsets,
    map_buffer,
    numbers,
    rebuild,
    require_innermost,
    require_ragged,
    rowwise,
)


@rowwise
def _sort(x: Ragged, *, op: str, axis: int, descending: bool) -> Ragged:
    def rows(values: Array, offsets: Array) -> Array:
        if op == "sort":
            return K.sort(values, offsets, descending=descending)
        return K.argsort(values, offsets, descending=descending).astype(int)

    return along(op, x, axis, rows, lambda values, axis: getattr(jnp, op)(values, axis, descending=descending))


def sort(x: Ragged, /, axis: int = -1, *, descending: bool = False) -> Ragged:
    """Sort along `axis`. NaN counts as the largest value.

    Examples:
        >>> jrg.sort(jrg.asarray([[3, 1, 2], [], [5, 4]])).tolist()
        [[1, 2, 3], [], [4, 5]]
    """
    return _sort(x, op="sort", axis=axis, descending=descending)


def argsort(x: Ragged, /, axis: int = -1, *, descending: bool = False) -> Ragged:
    """The positions that sort `x` along `axis`. Ties keep their order.

    Examples:
        Order records by one field:

        >>> x = jrg.asarray([[{"id": 1, "pt": 5}, {"id": 2, "pt": 9}]])
        >>> x[jrg.argsort(x["pt"], descending=True)]["id"].tolist()
        [[2, 1]]
    """
    return _sort(x, op="argsort", axis=axis, descending=descending)


@rowwise
def _top_k(x: Ragged, *, op: str, axis: int, k: int) -> tuple[Ragged, Ragged]:
    values, chain = numbers(op, x), levels(x)
    require_innermost(op, x, axis)
    if axis > len(chain):
        axis -= len(chain)
        k = min(k, values.shape[axis])
        return tuple(map_buffer(x, lambda flat, i=i: lax.top_k(flat, k, axis=axis)[i]) for i in (0, 1))  # type: ignore
    kept = K.prefix(jnp.minimum(jnp.diff(chain[-1].offsets), k))
    largest, positions = K.top(values, chain[-1].offsets, kept)
    return rebuild(chain[:-1], wrap(largest, kept)), rebuild(chain[:-1], wrap(positions, kept))


def top_k(x: Ragged, /, k: int, axis: int = -1) -> tuple[Ragged, Ragged]:
    """The `min(k, length)` largest elements along `axis`, largest first, and their int32 positions.

    Examples:
        >>> values, positions = jrg.top_k(jrg.asarray([[1, 9, 5], [], [4]]), 2)
        >>> values.tolist(), positions.tolist()
        ([[9, 5], [], [4]], [[1, 2], [], [0]])
    """
    return _top_k(x, op="top_k", axis=axis, k=dtypes.static_int("top_k", "k", k))


def _sort_items(values: Array, offsets: Array) -> Array:
    """Each row's items in lexicographic order: a stable sort by each column in turn, last first."""
    if values.ndim == 1:
        return K.sort(values, offsets)
    table = values.reshape(len(values), math.prod(values.shape[1:]))
    starts = K.expand(offsets[:-1], offsets, len(values))

    def step(order: Array, column: Array) -> tuple[Array, None]:
        return K.gather(order, starts + K.argsort(K.gather(column, order), offsets)), None

    order, _ = lax.scan(step, K.iota(len(values)) + 0 * starts, lax.stop_gradient(table).T, reverse=True)
    return K.gather(values, K.keep_live(order, offsets[-1], -1), unique=True)


@rowwise
def _unique(x: Ragged, *, op: str, axis: int) -> Ragged:
    values, chain = numbers(op, x), levels(x)
    if axis != len(chain):
        raise ValueError(f"jragged.{op}: axis must be the innermost ragged axis of shape {x.shape}, but is {axis}.")
    offsets = chain[-1].offsets
    ordered = _sort_items(values, offsets)
    before = jnp.roll(ordered, 1, axis=0)
    differs = ((ordered != before) & ((ordered == ordered) | (before == before))).any(tuple(range(1, values.ndim)))
    is_new = K.keep_live(differs | (K.positions(offsets, len(values)) == 0), offsets[-1])
    return rebuild(chain[:-1], wrap(K.compress(ordered, is_new), K.ranks(is_new, offsets)))


def unique(x: Ragged, /, axis: int) -> Ragged:
    """The distinct items of each row, sorted: `[jnp.unique(row, axis=0) for row in x]`. All NaNs count as one.

    Examples:
        >>> jrg.unique(jrg.asarray([[3, 1, 3], [], [2, 2]]), axis=1).tolist()
        [[1, 3], [], [2]]
    """
    return _unique(x, op="unique", axis=axis)


def search_rows(values: Array, offsets: Array, queries: Array, query_offsets: Array, side: str) -> Array:
    """For each query, how many elements of its sorted row come before it."""
    dtype = jnp.result_type(values, queries)
    values, queries = lax.stop_gradient((values.astype(dtype), queries.astype(dtype)))
    starts, stops = (K.expand(bound, query_offsets, len(queries)) for bound in (offsets[:-1], offsets[1:]))
    low, high = (jnp.broadcast_to(K.column(bound, queries), queries.shape) for bound in (starts, stops))

    def is_less(a: Array, b: Array) -> Array:
        return (a < b) | ((b != b) & (a == a))

    def step(_: Any, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        found = K.gather(values, middle)
        goes_right = (low < high) & (is_less(found, queries) if side == "left" else ~is_less(queries, found))
        return jnp.where(goes_right, middle + 1, low), jnp.where(goes_right, high, middle)

    return lax.fori_loop(0, len(values).bit_length(), step, step(0, (low, high)))[0] - low


@rowwise
def _searchsorted(x: Ragged, v: Any, *, op: str, side: str) -> Any:
    values, chain = numbers(op, x), levels(x)
    if values.ndim > 1:
        raise ValueError(f"jragged.{op}: x must have no item axes, but has shape {x.shape}.")
    if is_ragged(v):
        numbers(op, v)
        if len(levels(v)) != len(chain) or v.nrows != x.nrows:
            raise ValueError(
                f"jragged.{op}: x has shape {x.shape} and v has {v.shape}, but they must have the same rows."
            )
        outer, (queries, rows) = share_rows(op, [v, x], len(chain) - 1)
        found = search_rows(rows.values, rows.offsets, queries.values, queries.offsets, side)
        return nest([*outer, queries.offsets], found)
    v, rows = jnp.asarray(v), chain[-1]
    if v.ndim > 2 or (v.ndim == 2 and len(v) != 1 and (len(v) != x.nrows or len(chain) > 1)):
        raise ValueError(f"jragged.{op}: a dense v must be a scalar, [k] or [nrows, k], but has shape {v.shape}.")
    width = v.shape[-1] if v.ndim else 1
    queries = jnp.broadcast_to(v, (rows.nrows, width)).ravel()
    found = search_rows(values, rows.offsets, queries, equal_offsets(rows.nrows, width), side)
    return rebuild(chain[:-1], found.reshape(rows.nrows, *v.shape[-1:]))


def searchsorted(x: Ragged, v: Ragged | ArrayLike, /, *, side: Literal["left", "right"] = "left") -> Any:
    """Where `v` would go in each sorted row: `[jnp.searchsorted(row, w) for row, w in zip(x, v)]`.

    Args:
        x: Sorted rows of scalars.
        v: A `Ragged` with as many rows, a dense `[nrows, k]`, or a scalar or `[k]` that is sought in every row.
        side: Whether an equal value goes to the left or the right.

    Examples:
        >>> jrg.searchsorted(jrg.asarray([[1, 3, 5], [], [2]]), 3).tolist()
        [1, 0, 1]
    """
    op = "searchsorted"
    if side not in ("left", "right"):
        raise ValueError(f"jragged.{op}: side must be 'left' or 'right', but is {side!r}.")
    queries = dtypes.as_operand(op, v)
    if not is_ragged(queries) and 0 < jnp.ndim(queries) < 3 and stack_ndim(require_ragged(op, x)):
        queries = queries[(None,) * stack_ndim(x)]
    return _searchsorted(x, queries, op=op, side=side)
