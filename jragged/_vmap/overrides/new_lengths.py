"""Stand-ins whose result has a length that depends on the data. Each finds positions at a site, and reads them."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged._array import Ragged
from jragged._core import placement
from jragged._core.jax_internals.dimensions import expression_of
from jragged._ops.along.cumulative import positions
from jragged._ops.reshaping.pieces import repeat
from jragged._vmap import source_info
from jragged._vmap.overrides.registry import has_length, max_length, overrides
from jragged._vmap.tracing import sites


def mask_site(mask: Array) -> list[Array]:
    """The flat positions of the non-zero elements, and perhaps the very flags that those were found from."""
    site = sites.Site("mask", lambda flags, *again: [positions(flags)[flags], *again], expression_of(mask.size))
    return sites.staged(site, lambda: [mask.ravel().astype(bool)], same_for=mask)


def unravelled(flat: Array, shape: tuple[Any, ...]) -> list[Array]:
    """The position on each axis of `shape`, for the positions `flat`."""
    index = []
    for size in shape[:0:-1]:
        flat, rest = jnp.divmod(flat, jnp.maximum(size, 1))
        index.append(rest)
    return [flat, *index[::-1]]


@overrides(jnp.nonzero, lambda x: sites.is_own(x) or has_length(x))
def _nonzero(a: Array, *, size: Any = None, fill_value: Any = None) -> Any:
    if size is None and sites.is_own(a) and a.ndim:
        return tuple(unravelled(mask_site(a)[0].astype(int), a.shape))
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
        resolve = functools.partial(_repeated_positions, most=max_length.get(), line=source_info.current_line())
        index = sites.staged(sites.Site("counts", resolve), lambda: [jnp.broadcast_to(repeats, (size,))])
    else:
        ends = jnp.cumsum(jnp.broadcast_to(repeats, (size,)))
        index = jnp.minimum(jnp.searchsorted(ends, jnp.arange(total_repeat_length), side="right"), size - 1)
    return jnp.take(a, index, axis, mode="clip")
