"""Ops whose result at each position depends on the positions before it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jragged import _fuse, _kernels as K
from jragged._array import Ragged, is_ragged, levels
from jragged._array.structure import (
    along,
    has_ragged,
    member_axis,
    numbers,
    ragged_member_axis,
    rebuild,
    require_innermost,
    require_ragged,
    with_flat,
)
from jragged._core import dtypes
from jragged._core.dtypes import namesake_dtype
from jragged._dispatch.broadcast import nest, share_rows
from jragged._dispatch.closures import call_guarded, fill_spares, run_once
from jragged._dispatch.stacks import map_stack, rowwise


@rowwise
def _cumulative(x: Ragged, *, op: str, axis: int, reverse: bool, dtype: Any = None) -> Ragged:
    kind = op.removeprefix("cum")
    values = numbers(op, x)
    if kind in ("sum", "prod"):
        x = with_flat(x, values.astype(namesake_dtype(getattr(jnp, op), values, dtype=dtype)))

    def rows(values: Array, offsets: Array) -> Array:
        return K.scan(values, offsets, kind, reverse=reverse)

    def dense(values: Array, axis: int) -> Array:
        wide = values.astype(dtypes.accumulator(values.dtype))
        return getattr(lax, op)(wide, axis, reverse=reverse).astype(values.dtype)

    return along(op, x, axis, rows, dense)


def cumsum(x: Ragged, /, axis: int, *, dtype: DTypeLike | None = None, reverse: bool = False) -> Ragged:
    """Running sums along `axis`, from each row's start or, with `reverse`, from its end.

    Examples:
        >>> jrg.cumsum(jrg.asarray([[1, 2, 3], [], [4, 5]]), axis=1).tolist()
        [[1, 3, 6], [], [4, 9]]
    """
    return _cumulative(x, op="cumsum", axis=axis, reverse=reverse, dtype=dtypes.optional(dtype))


def cumprod(x: Ragged, /, axis: int, *, dtype: DTypeLike | None = None, reverse: bool = False) -> Ragged:
    """Running products along `axis`, from each row's start or, with `reverse`, from its end.

    Examples:
        >>> jrg.cumprod(jrg.asarray([[1, 2, 3], [], [4, 5]]), axis=1).tolist()
        [[1, 2, 6], [], [4, 20]]
    """
    return _cumulative(x, op="cumprod", axis=axis, reverse=reverse, dtype=dtypes.optional(dtype))


def cummax(x: Ragged, /, axis: int, *, reverse: bool = False) -> Ragged:
    """Running maxima along `axis`. Among equal elements of a row, the latest gets the gradient.

    Examples:
        >>> jrg.cummax(jrg.asarray([[1, 3, 2], [0]]), axis=1).tolist()
        [[1, 3, 3], [0]]
    """
    return _cumulative(x, op="cummax", axis=axis, reverse=reverse)


def cummin(x: Ragged, /, axis: int, *, reverse: bool = False) -> Ragged:
    """Running minima along `axis`. Among equal elements of a row, the latest gets the gradient.

    Examples:
        >>> jrg.cummin(jrg.asarray([[2, 3, 1], [5]]), axis=1).tolist()
        [[2, 2, 1], [5]]
    """
    return _cumulative(x, op="cummin", axis=axis, reverse=reverse)


def associative_scan(fn: Callable[[Any, Any], Any], x: Any, /, axis: int, *, reverse: bool = False) -> Any:
    """`[lax.associative_scan(fn, row) for row in x]`: running results of any associative function.

    Args:
        fn: Combines an earlier and a later element, each shaped like one element of `x`.
        x: A `Ragged`, which may hold records, or a tuple or other pytree of several with the same row lengths.
        axis: The innermost ragged axis. For one `Ragged` of numbers, an item axis will do too.
        reverse: Run from each row's end.

    Examples:
        A decaying sum, `h = a * h + b`:

        >>> a, b = jrg.asarray([[0.5, 0.5, 0.5], [0.5]]), jrg.asarray([[8.0, 0.0, 1.0], [3.0]])
        >>> _, h = jrg.associative_scan(lambda l, r: (l[0] * r[0], l[1] * r[0] + r[1]), (a, b), axis=1)
        >>> h.tolist()
        [[8.0, 4.0, 3.0], [3.0]]
    """
    op = "associative_scan"
    xs, tree = jax.tree.flatten(x, is_leaf=is_ragged)
    for one in xs or [x]:
        require_ragged(op, one)
    axis, rank = member_axis(op, xs[0], axis), len(levels(xs[0]))
    if any(len(levels(one)) != rank or has_ragged(one.flat_values) for one in xs):
        raise ValueError(f"jragged.{op}: every array and field must have the same ragged axes.")

    def scan(items: Any, rows: Array) -> Any:
        if axis > rank:
            return lax.associative_scan(fn, items, reverse, axis - rank)
        return K.scan_rows(fn, items, rows, reverse)

    def member(*xs: Ragged) -> Any:
        require_innermost(op, xs[0], axis)
        offsets, buffers = share_rows(op, xs, rank)
        count, items, running = offsets[-1][-1], jax.tree.unflatten(tree, buffers), None
        if axis == rank and _fuse.is_tracing():
            running = _fuse.scan_in_a_loop(fn, items, offsets[-1], reverse=reverse)
        if running is None:
            items = jax.tree.map(lambda buffer: fill_spares(buffer, count), items)
            running = call_guarded(scan, count, items, offsets[-1])
        return jax.tree.map(lambda _, buffer: nest(offsets, buffer), x, running, is_leaf=is_ragged)

    return run_once(op, lambda *xs: map_stack(op, member, *xs), *xs)


@rowwise
def _positions(x: Ragged, *, op: str, depth: int | None) -> Ragged:
    chain = levels(x)[:depth]
    offsets = chain[-1].offsets
    return rebuild(chain, K.keep_live(K.positions(offsets, chain[-1].capacity), offsets[-1]))


def positions(x: Ragged, /, axis: int | None = None) -> Ragged:
    """Each item's int32 position along a ragged `axis`, by default the innermost. The result ends with that axis.

    Examples:
        >>> jrg.positions(jrg.asarray([[7, 8, 9], [], [5]])).tolist()
        [[0, 1, 2], [], [0]]
    """
    return _positions(x, op="positions", depth=None if axis is None else ragged_member_axis("positions", x, axis))
