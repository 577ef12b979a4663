"""Overrides whose result has a length that depends on the data."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged._array import Ragged
from jragged._core import placement
from jragged._ops.along.cumulative import positions
from jragged._ops.reshaping.pieces import repeat
from jragged._vmap import source_info
from jragged._vmap.overrides.registry import max_length, overrides
from jragged._vmap.tracing import sites
from jragged._vmap.tracing.indexing import filtered, unravelled
from jragged._vmap.tracing.lengths import has_length


@overrides(jnp.nonzero, lambda x: sites.is_own(x) or has_length(x))
def _nonzero(a: Array, *, size: Any = None, fill_value: Any = None) -> Any:
    if size is None and sites.is_own(a) and a.ndim:
        return tuple(unravelled(filtered(a).positions.astype(int), a.shape))
    if size is None or not has_length(a):
        return NotImplemented
    counts = jnp.cumsum(a.ravel().astype(bool), dtype=int)
    found, fills = jnp.searchsorted(counts, jnp.arange(size) + 1), 0 if fill_value is None else fill_value
    index = zip(
        unravelled(found.astype(int), a.shape), fills if isinstance(fills, tuple) else (fills,) * a.ndim, strict=True
    )
    # Versions of JAX differ on whether an empty array gets the fill value.
    if_empty = jnp.nonzero(np.zeros((0,) * a.ndim), size=size, fill_value=fill_value)
    return tuple(
        jnp.where(jnp.asarray(a.size) > 0, jnp.where(found < a.size, at, fill), none)
        for (at, fill), none in zip(index, if_empty, strict=True)
    )


@overrides(jnp.unique, sites.is_own)
def _unique(
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    size: int | None = None,
    fill_value: Any = None,
    sorted: bool = True,
) -> Any:
    if size is not None and not has_length(ar):
        return NotImplemented
    items = ar.ravel() if axis is None else jnp.moveaxis(ar, axis, 0)
    count, table = items.shape[0], items.reshape(items.shape[0], int(np.prod(items.shape[1:])))
    *columns, order = lax.sort([*table.T, jnp.arange(count)], num_keys=table.shape[1])
    ordered, place = jnp.stack(columns, axis=1), jnp.arange(count)
    before = jnp.pad(ordered, ((1, 0), (0, 0)))[:-1]
    is_new = ((ordered != before) & ~(equal_nan & (ordered != ordered) & (before != before))).any(1) | (place == 0)
    [starts] = jnp.nonzero(is_new, size=size, fill_value=count)
    values = jnp.pad(ordered, ((0, 1), (0, 0)))[starts if fill_value is not None else starts % jnp.maximum(count, 1)]
    values = values.reshape(starts.shape[0], *items.shape[1:])
    if fill_value is not None:
        values = jnp.where((starts < count).reshape(-1, *[1] * (items.ndim - 1)), values, fill_value)
    inverse = jnp.zeros_like(order).at[order].set(jnp.cumsum(is_new) - 1)
    found = [
        values if axis is None else jnp.moveaxis(values, 0, axis),
        jnp.append(order, 0)[starts % jnp.maximum(count, 1)],
        inverse.reshape(ar.shape if axis is None else count),
        jnp.append(starts, count)[1:] - starts,
    ]
    wanted = [x for x, flag in zip(found, (True, return_index, return_inverse, return_counts), strict=True) if flag]
    return tuple(wanted) if len(wanted) > 1 else wanted[0]


@overrides(jnp.union1d, sites.is_own)
def _union(ar1: Any, ar2: Any, **options: Any) -> Any:
    return jnp.unique(jnp.concatenate([jnp.ravel(ar1), jnp.ravel(ar2)]), **options)


@overrides(jnp.setdiff1d, sites.is_own)
def _difference(ar1: Any, ar2: Any, assume_unique: bool = False, *, size: Any = None, fill_value: Any = None) -> Any:
    if size is not None:
        return NotImplemented
    items = jnp.ravel(ar1) if assume_unique else jnp.unique(ar1)
    return items[~jnp.isin(items, ar2)]


@overrides(jnp.intersect1d, sites.is_own)
def _intersection(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False, **options: Any) -> Any:
    if return_indices or options.get("size") is not None:
        return NotImplemented
    items = jnp.unique(ar1).astype(jnp.result_type(ar1, ar2))
    return items[jnp.isin(items, ar2)]


@overrides(jnp.compress, sites.is_own)
def _compress(condition: Any, a: Any, axis: int | None = None, *, size: Any = None, **_: Any) -> Any:
    if size is not None or not sites.is_own(condition) or condition.ndim != 1:
        return NotImplemented
    items = jnp.ravel(a) if axis is None else jnp.moveaxis(a, axis, 0)
    return jnp.moveaxis(items[filtered(condition).positions], 0, axis or 0)


def _repeated_positions(counts: Ragged, *, most: int | None, line: str | None) -> Ragged:
    if most is None and placement.is_traced(counts):
        raise TypeError(
            f"jragged.vmap: f repeats items at {line}, by counts that are being traced. Pass max_length=, a Python "
            "int that no row exceeds before or after that."
        )
    capacity = counts.nrows * most if most is not None and placement.is_traced(counts) else None
    return repeat(positions(counts), counts, -1, capacity=capacity)


@overrides(jnp.repeat, sites.is_own)
def _repeat(a: Any, repeats: Any, axis: int | None = None, *, total_repeat_length: Any = None, **_: Any) -> Any:
    if not sites.is_own(repeats) or (total_repeat_length is not None and not (has_length(a) or has_length(repeats))):
        return NotImplemented
    a, axis = (jnp.ravel(a), 0) if axis is None else (jnp.asarray(a), axis)
    size = a.shape[axis]
    if total_repeat_length is None:
        resolve = functools.partial(_repeated_positions, most=max_length(), line=source_info.current_line())
        index = sites.staged(sites.Site("counts", resolve), lambda: [jnp.broadcast_to(repeats, (size,))])
    else:
        ends = jnp.cumsum(jnp.broadcast_to(repeats, (size,)))
        index = jnp.minimum(jnp.searchsorted(ends, jnp.arange(total_repeat_length), side="right"), size - 1)
    return jnp.take(a, index, axis, mode="clip")
