"""Ops that look values up in sorted rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Ragged, is_ragged, levels, stack_ndim, wrap
from jragged._array.structure import (
    compose_offsets,
    equal_offsets,
    live_count,
    numbers,
    rebuild,
    require_ragged,
    with_flat,
)
from jragged._core import dtypes
from jragged._dispatch.broadcast import nest, share_rows
from jragged._dispatch.compiling import compiled
from jragged._dispatch.stacks import map_stack
from jragged._ops import exact
from jragged._ops.arguments import as_operand

Lookup = Callable[[Any, Array, Array, Array], Array]
"""Takes a table's values and offsets, and the queries and theirs. It gives a result for each query."""


def _in_rows(op: str, lookup: Lookup, table: Ragged, queries: Any) -> Any:
    """For one member, whose `queries` are ragged, or a scalar, `[k]` or `[nrows, k]`."""
    chain = levels(table)
    if is_ragged(queries):
        numbers(op, queries)
        if len(levels(queries)) < len(chain) or queries.nrows != table.nrows:
            raise ValueError(
                f"jragged.{op}: operands of shapes {table.shape} and {queries.shape} must have the same rows."
            )
        outer, (asked, rows) = share_rows(op, [queries, table], len(chain) - 1)
        found = lookup(rows.values, rows.offsets, asked.flat_values, compose_offsets(levels(asked)))
        return nest(outer, with_flat(asked, found))
    queries, rows = jnp.asarray(queries), chain[-1]
    if queries.ndim > 2 or (queries.ndim == 2 and len(queries) != 1 and (len(queries) != table.nrows or chain[1:])):
        raise ValueError(f"jragged.{op}: a dense operand must be a scalar, [k] or [nrows, k], not {queries.shape}.")
    width = queries.shape[-1] if queries.ndim else 1
    flat = jnp.broadcast_to(queries, (rows.nrows, width)).ravel()
    found = lookup(rows.values, rows.offsets, flat, equal_offsets(rows.nrows, width))
    return rebuild(chain[:-1], found.reshape(rows.nrows, *queries.shape[-1:]))


def _look_up(op: str, lookup: Lookup, table: Any, queries: Any) -> Any:
    """`lookup` for each query, in its own row of a ragged `table`, or in vectors that all rows share."""
    if is_ragged(table):
        if not is_ragged(queries) and 0 < jnp.ndim(queries) < 3:
            queries = queries[(None,) * stack_ndim(table)]
        return map_stack(op, lambda table, queries: _in_rows(op, lookup, table, queries), table, queries)

    def member(x: Ragged) -> Ragged:
        offsets = equal_offsets(1, wrap(table, jnp.zeros(1)).capacity)
        return with_flat(x, lookup(table, offsets, numbers(op, x), K.iota(2) * live_count(x)))

    return map_stack(op, member, require_ragged(op, queries))


def _require_scalars(op: str, name: str, table: Any) -> None:
    is_plain = numbers(op, table).ndim == 1 + stack_ndim(table) if is_ragged(table) else jnp.ndim(table) == 1
    if not is_plain:
        raise ValueError(f"jragged.{op}: {name} must be a vector, or rows of scalars, but has shape {table.shape}.")


def _search_near(table: Array, offsets: Array, near: Array, rest: Array | None, rows: Array, side: str) -> Array:
    """`K.search` for queries that lie `rest` beyond `near`, as `exact.promote_exactly` gives them."""
    if rest is None:
        return K.search(table, offsets, near, rows, side)
    left, right = (K.search(table, offsets, near, rows, own) for own in ("left", "right"))
    found = jnp.where(rest <= 0 if side == "left" else rest < 0, left, right)
    return jnp.where(jnp.isnan(rest), _around(offsets, near, rows)[1], found)


def search_exactly(table: Array, offsets: Array, queries: Array, query_offsets: Array, side: str) -> Array:
    """`K.search`, in which no integer is rounded or wrapped on the way to a common dtype."""
    table, near, rest = exact.promote_exactly(table, queries)
    return _search_near(table, offsets, near, rest, query_offsets, side)


@compiled
def _searchsorted(x: Any, v: Any, *, op: str, side: str) -> Any:
    _require_scalars(op, "x", x)
    return _look_up(op, functools.partial(search_exactly, side=side), x, v)


def searchsorted(x: Ragged | ArrayLike, v: Ragged | ArrayLike, /, *, side: Literal["left", "right"] = "left") -> Any:
    """Where `v` would go in each sorted row: `[jnp.searchsorted(row, w) for row, w in zip(x, v)]`.

    Args:
        x: Sorted rows of scalars, or one sorted vector for all rows of a ragged `v`.
        v: A `Ragged` with as many rows, a dense `[nrows, k]`, or a scalar or `[k]` that is sought in every row.
        side: Whether an equal value goes to the left or the right.

    Examples:
        >>> jrg.searchsorted(jrg.asarray([[1, 3, 5], [], [2]]), 3).tolist()
        [1, 0, 1]
    """
    op = "searchsorted"
    if side not in ("left", "right"):
        raise ValueError(f"jragged.{op}: side must be 'left' or 'right', but is {side!r}.")
    return _searchsorted(*_operands(op, x, v), op=op, side=side)


def _operands(op: str, *operands: Any) -> list[Any]:
    require_ragged(op, next(filter(is_ragged, operands), operands[0]))
    first, second, *others = (as_operand(op, x) for x in operands)
    if is_ragged(first):
        second = dtypes.beside_integers(op, second, numbers(op, first).dtype)
    elif is_ragged(second):
        first = dtypes.beside_integers(op, first, numbers(op, second).dtype)
    return [first, second, *others]


def _around(offsets: Array, queries: Array, query_offsets: Array) -> list[Array]:
    """For each query, the first slot of its row in the table, and that row's length."""
    if offsets.shape[0] == 2:
        return [offsets[0], offsets[1] - offsets[0]]
    return [K.column(K.expand(x, query_offsets, queries.shape[0]), queries) for x in (offsets[:-1], jnp.diff(offsets))]


def _contains(values: Array, offsets: Array, queries: Array, query_offsets: Array) -> Array:
    size = int(np.prod(values.shape[1:]))
    values, queries, rest = exact.promote_exactly(lax.stop_gradient(values).ravel(), queries)
    found = _is_among(values, offsets * size, queries, query_offsets)
    return found if rest is None else found & (rest == 0)


def _is_among(values: Array, offsets: Array, queries: Array, query_offsets: Array) -> Array:
    if offsets.shape[0] == 2 and 0 < len(values) <= 16:  # XLA makes one quick pass of so few comparisons.
        matches = [(queries == values[i]) & (i < offsets[1]) for i in range(len(values))]
        return K.zero_spares(functools.reduce(jnp.logical_or, matches), query_offsets[-1])
    ordered, (start, length) = K.sort(values, offsets), _around(offsets, queries, query_offsets)
    place = K.search(ordered, offsets, queries, query_offsets, "left")
    return (place < length) & (K.gather(ordered, start + place) == queries)


@compiled
def _isin(x: Any, test: Any, *, op: str, invert: bool) -> Any:
    contains = (lambda *arrays: ~_contains(*arrays)) if invert else _contains
    if is_ragged(test):
        numbers(op, test)
    return _look_up(op, contains, test if is_ragged(test) else jnp.ravel(test), x)


def _possible(test: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Those of the host numbers `test` that an element of `dtype` could equal."""
    if dtype.kind not in "iu" or test.dtype.kind not in "iuf":
        return test
    test = test[(test >= np.iinfo(dtype).min) & (test < np.iinfo(dtype).max + 1)]
    return test[test.astype(dtype) == test].astype(dtype)


def isin(x: Ragged | ArrayLike, test: Ragged | ArrayLike, /, *, invert: bool = False) -> Any:
    """Whether each element of `x` is among `test`. NaN never is.

    Args:
        x: A `Ragged`. With a ragged `test` it may be dense, as the `v` of `searchsorted` may.
        test: An array or a set for all rows, or a `Ragged` with the values for each.
        invert: Give whether it is not.

    Examples:
        >>> x = jrg.asarray([[1, 2, 3], [2]])
        >>> jrg.isin(x, [2, 9]).tolist()
        [[False, True, False], [True]]
        >>> jrg.isin(x, jrg.asarray([[3, 1], []])).tolist()
        [[True, False, True], [False]]
    """
    op = "isin"
    test = as_operand(op, [*test] if isinstance(test, (set, frozenset)) else test)
    if is_ragged(x) and isinstance(test, (int, float, np.ndarray, np.generic)):
        test = _possible(np.ravel(test), numbers(op, x).dtype)  # type: ignore[arg-type]
    return _isin(*_operands(op, x, test), op=op, invert=bool(invert))


def _interpolated(table: Any, offsets: Array, points: Array, point_offsets: Array, left: Any, right: Any) -> Array:
    dtype = dtypes.inexact(jnp.result_type(points, table["x"]))
    fp = table["f"].astype(jnp.promote_types(dtypes.inexact(table["f"].dtype), dtype))
    xp, points, rest = exact.promote_exactly(table["x"], K.keep_live(points, point_offsets[-1]))
    start, length = _around(offsets, points, point_offsets)
    upper = jnp.minimum(jnp.maximum(_search_near(xp, offsets, points, rest, point_offsets, "right"), 1), length - 1)
    slots = [
        K.keep_live(jnp.where(length > 0, start + at, -1), point_offsets[-1], -1)
        for at in (jnp.maximum(upper - 1, 0), upper)
    ]
    x0, x1 = (K.gather(xp, slot) for slot in slots)
    f0, f1 = (K.gather(fp, slot) for slot in slots)
    past_x0, past_x1 = (exact.difference(points, knot, dtype) for knot in (x0, x1))
    if rest is not None:
        past_x0 += rest.astype(dtype)
        past_x1 += rest.astype(dtype)
    width = exact.difference(x1, x0, dtype)
    is_step = abs(width) <= np.spacing(jnp.finfo(dtype).eps)
    share = jnp.where(is_step, 0, past_x0 / jnp.where(is_step, 1, width))
    found = exact.between(f0, f1, jnp.where((past_x0 < 0) | (past_x1 > 0), 0, share).astype(fp.dtype))
    found = jnp.where(past_x0 < 0, f0 if left is None else left, found)
    return jnp.where(length > 0, jnp.where(past_x1 > 0, f1 if right is None else right, found), jnp.nan)


@compiled
def _interp(points: Any, xp: Any, fp: Any, left: Any, right: Any, *, op: str) -> Any:
    _require_scalars(op, "xp", xp)
    _require_scalars(op, "fp", fp)
    dtypes.require_real(op, *(x.flat_values if is_ragged(x) else jnp.asarray(x) for x in (points, xp)))
    if xp.shape != fp.shape:
        raise ValueError(f"jragged.{op}: xp and fp must have one shape, but have {xp.shape} and {fp.shape}.")

    def joined(xp: Ragged, fp: Ragged) -> Ragged:
        offsets, (x, f) = share_rows(op, [xp, fp], len(levels(xp)))
        return nest(offsets, {"x": x, "f": f})

    table = map_stack(op, joined, xp, fp) if is_ragged(xp) else {"x": xp, "f": fp}
    return _look_up(op, functools.partial(_interpolated, left=left, right=right), table, points)


def interp(
    points: Ragged | ArrayLike,
    xp: Ragged | ArrayLike,
    fp: Ragged | ArrayLike,
    /,
    *,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
) -> Any:
    """Interpolate linearly: `[jnp.interp(p, x, f) for p, x, f in zip(points, xp, fp)]`. An empty row gives NaN.

    Args:
        points: A `Ragged`, a dense `[nrows, k]`, or a scalar or `[k]` for all rows. The result has its form.
        xp: Rows in rising order, or one such vector for all rows of ragged `points`.
        fp: The value at each of `xp`.
        left: The result before a row's first point, by default its first value.
        right: The result after its last point, by default its last value.

    Examples:
        >>> hours, wind = jrg.asarray([[0, 6, 12], [0, 4]]), jrg.asarray([[30.0, 60.0, 40.0], [10.0, 50.0]])
        >>> jrg.interp([3, 9], hours, wind).tolist()
        [[45.0, 50.0], [40.0, 50.0]]
    """
    op = "interp"
    if any(np.ndim(side) for side in (left, right) if side is not None):
        raise ValueError(f"jragged.{op}: left and right must be scalars. For a value a row, use jragged.where.")
    operands: list[Any] = [*_operands(op, points, xp, fp), left, right]
    return _interp(*operands, op=op)
