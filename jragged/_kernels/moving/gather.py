"""Gathering items by index, and its transpose."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._core import dtypes
from jragged._core.kernel_sets import Spec
from jragged._kernels import slots
from jragged._kernels.item_axes import by_columns
from jragged._kernels.kernel import Kernel

_gather = Kernel("gather", lambda values, index, unique: Spec((index.shape[0], *values.shape[1:]), values.dtype))
_scatter_add = Kernel(
    "scatter_add", lambda updates, index, size, unique: Spec((size, *updates.shape[1:]), updates.dtype)
)
_pick = Kernel("pick", lambda values, offsets, index: Spec((index.shape[0], *values.shape[1:]), values.dtype))
_place = Kernel("place", lambda items, *_, capacity: Spec((capacity, *items.shape[1:]), items.dtype))
_group = Kernel("group", lambda ids, nrows: (ids, Spec((nrows + 1,), np.int32)))


def gather(values: Array, index: Array, *, unique: bool = False) -> Array:
    """`values[index]` for an int32 `index` of any shape, with zeros where it is negative or too large.

    `unique` promises that no slot is read twice, which makes the gradient cheaper.
    """
    return _gather(values, index.ravel(), unique=unique).reshape(*index.shape, *values.shape[1:])


@by_columns
def gather_columns(values: Array, index: Array, *, unique: bool = False) -> Array:
    """`take_along_axis(values, index, 0)`, with zeros where `index` is negative or too large."""
    width = math.prod(values.shape[1:])
    if values.size >= dtypes.MAX_SLOTS:
        return jnp.take_along_axis(values, index, 0, mode="fill", fill_value=0, wrap_negative_indices=False)
    flat = jnp.clip(index, -1, values.shape[0]) * width + slots.iota(width).reshape(1, *values.shape[1:])
    return gather(values.ravel(), flat, unique=unique)


def pick_in_rows(values: Array, offsets: Array, index: Array) -> Array:
    """The item of each row at its own int32 position, or zeros if it has none there: `[nrows, *item]`."""
    return _pick(values, offsets, index)


def scatter_add(updates: Array, index: Array, size: int, *, unique: bool = False) -> Array:
    """`zeros(size).at[index].add(updates)`, the same in every run. Updates outside `[0, size)` are dropped."""
    return _scatter_add(updates, index, size=size, unique=unique)


def group(ids: Array, nrows: int) -> tuple[Array, Array]:
    """The slots in stable order of `ids`, those outside `[0, nrows)` last, and the offsets of the groups."""
    order, offsets = _group.bind(ids, nrows=nrows)
    return order, offsets


_gather.deflinear(0)
_scatter_add.deflinear(0)
_pick.deflinear(0)
_place.deflinear(0)
_pick.deftranspose(lambda cotangents, values, *where: {0: _place(cotangents[0], *where, capacity=len(values))})
_place.deftranspose(lambda cotangents, items, *where, capacity: {0: _pick(cotangents[0], *where)})


@_gather.deftranspose
def _gather_transpose(cotangents: Any, values: Spec, index: Array, *, unique: bool) -> Any:
    return {0: scatter_add(cotangents[0], index, values.shape[0], unique=unique)}


@_scatter_add.deftranspose
def _scatter_add_transpose(cotangents: Any, updates: Spec, index: Array, *, size: int, unique: bool) -> Any:
    return {0: gather(cotangents[0], index, unique=unique)}
