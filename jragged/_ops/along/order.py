"""Ordering inside rows."""

from __future__ import annotations

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Ragged, is_ragged, levels, wrap
from jragged._array.structure import along, map_buffer, numbers, rebuild, require_innermost
from jragged._core import dtypes, placement
from jragged._dispatch.broadcast import for_each_row
from jragged._dispatch.stacks import rowwise
from jragged._ops.along.runs import run_offsets, run_starts
from jragged._ops.arguments import as_index, require_not_negative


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
def _top_k(x: Ragged, each: Any, *, op: str, axis: int, k: int) -> tuple[Ragged, Ragged]:
    values, chain = numbers(op, x), levels(x)
    require_innermost(op, x, axis)
    if axis > len(chain):
        if each is not None:
            raise TypeError(f"jragged.{op}: on an item axis, k must be a Python int.")
        axis -= len(chain)
        k = min(k, values.shape[axis])
        return tuple(map_buffer(x, lambda flat, i=i: lax.top_k(flat, k, axis=axis)[i]) for i in (0, 1))  # type: ignore
    counts = k if each is None else require_not_negative(op, "k", for_each_row(op, x, each, axis, "k"))
    kept = K.prefix(jnp.minimum(jnp.diff(chain[-1].offsets), counts))
    largest, positions = K.top(values, chain[-1].offsets, kept)
    return rebuild(chain[:-1], wrap(largest, kept)), rebuild(chain[:-1], wrap(positions, kept))


def top_k(x: Ragged, /, k: int | Ragged | ArrayLike, axis: int = -1) -> tuple[Ragged, Ragged]:
    """The `min(k, length)` largest elements along `axis`, largest first, and their int32 positions.

    On a ragged axis, `k` may also be an array with an entry for each row, or a `Ragged` with one for each inner row.

    Examples:
        >>> values, positions = jrg.top_k(jrg.asarray([[1, 9, 5], [], [4]]), 2)
        >>> values.tolist(), positions.tolist()
        ([[9, 5], [], [4]], [[1, 2], [], [0]])
    """
    op = "top_k"
    if is_ragged(k) or placement.is_traced(k) or np.ndim(k):
        return _top_k(x, as_index(op, k), op=op, axis=axis, k=0)
    return _top_k(x, None, op=op, axis=axis, k=dtypes.static_int(op, "k", k))


def _item_order(values: Array, offsets: Array) -> Array:
    """The slots of each row's items in lexicographic order, and then -1: a stable sort by each column, last first."""
    table = lax.stop_gradient(values).reshape(values.shape[0], math.prod(values.shape[1:]))
    starts = K.expand(offsets[:-1], offsets, values.shape[0])

    def step(order: Array, column: Array) -> tuple[Array, None]:
        return K.gather(order, starts + K.argsort(K.gather(column, order), offsets)), None

    if table.shape[1] == 1:
        order = starts + K.argsort(table[:, 0], offsets)
    else:
        order, _ = lax.scan(step, K.iota(len(values)) + 0 * starts, table.T, reverse=True)
    return K.keep_live(order, offsets[-1], -1)


@rowwise
def _unique(x: Ragged, *, op: str, axis: int, wanted: tuple[bool, ...]) -> list[Ragged]:
    values, chain = numbers(op, x), levels(x)
    if axis != len(chain):
        raise ValueError(f"jragged.{op}: axis must be the innermost ragged axis of shape {x.shape}, but is {axis}.")
    offsets, size = chain[-1].offsets, values.shape[0]
    order = _item_order(values, offsets)
    ordered = K.sort(values, offsets) if values.ndim == 1 else K.gather(values, order, unique=True)
    is_new = run_starts([ordered], offsets)
    kept = K.ranks(is_new, offsets)
    index = K.compress(order - K.expand(offsets[:-1], offsets, size), is_new)
    inverse = K.scatter_add(K.scan(is_new.astype(jnp.int32), offsets, "sum") - 1, order, size, unique=True)
    counts = jnp.diff(run_offsets(is_new, kept[-1], offsets[-1], size))
    extras = itertools.compress([(index, kept), (inverse, offsets), (counts, kept)], wanted)
    found = [wrap(K.compress(ordered, is_new), kept), *(wrap(array.astype(int), rows) for array, rows in extras)]
    return [rebuild(chain[:-1], level) for level in found]


def unique(
    x: Ragged, /, axis: int, *, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """The distinct items of each row, sorted: `[jnp.unique(row, axis=0) for row in x]`. All NaNs count as one.

    Args:
        x: The rows.
        axis: The innermost ragged axis.
        return_index: Give a tuple, with the position in its row at which each distinct item first occurs.
        return_inverse: Likewise, with the position of each item of `x` among the distinct ones.
        return_counts: Likewise, with how often each distinct item occurs.

    Examples:
        >>> x = jrg.asarray([[4, 9, 4], [], [2, 1, 1, 2, 3]])
        >>> jrg.unique(x, axis=1).tolist()
        [[4, 9], [], [1, 2, 3]]
        >>> values, counts = jrg.unique(x, axis=1, return_counts=True)
        >>> values[counts == counts.max(axis=1, keepdims=True)].tolist()
        [[4], [], [1, 2]]
    """
    wanted = bool(return_index), bool(return_inverse), bool(return_counts)
    found = _unique(x, op="unique", axis=axis, wanted=wanted)
    return tuple(found) if any(wanted) else found[0]
