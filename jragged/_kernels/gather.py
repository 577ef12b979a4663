"""Gathering items by index, and its transpose."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels.primitive import Kernel, Spec
from jragged._kernels.xla import segments, slots, sorting


def _gather_xla(values: Array, index: Array, *, unique: bool, fused: bool) -> Array:
    return slots.keep((index >= 0) & (index < len(values)), slots.pick(values, index))


def add_in_order(updates: Array, index: Array, size: int) -> Array:
    """A scatter-add with no atomics: sort by destination, then sum each run in tiles."""
    order, offsets = sorting.group(index, nrows=size)
    return segments.reduce(slots.pick(updates, order), offsets, op="sum", dtype=updates.dtype)


def _scatter_add_xla(updates: Array, index: Array, *, size: int, unique: bool) -> Array:
    zeros = jnp.zeros((size, *updates.shape[1:]), updates.dtype)
    if unique or size == 0:
        return slots.put(zeros, index >= 0, index, updates)

    def in_sequence() -> Array:
        wide = dtypes.accumulator(updates.dtype)
        total = zeros.astype(wide).at[index].add(updates.astype(wide), mode="drop", wrap_negative_indices=False)
        return total.astype(updates.dtype)

    # A CPU scatters in sequence, so its sums repeat already, and it sorts slowly.
    return lax.platform_dependent(cpu=in_sequence, default=lambda: add_in_order(updates, index, size))


def _is_wide(items: Spec, index: Spec) -> bool:
    """Narrow items, and few, are better left to XLA, which fuses a gather into the work that reads it."""
    size = math.prod(items.shape[1:]) * items.dtype.itemsize
    return size >= 32 and size * len(index) >= 2**16


_gather = Kernel(
    "gather",
    _gather_xla,
    lambda values, index, unique, fused: Spec((len(index), *values.shape[1:]), values.dtype),
    native=lambda values, index, unique, fused: not fused and _is_wide(values, index),
)
_scatter_add = Kernel(
    "scatter_add",
    _scatter_add_xla,
    lambda updates, index, size, unique: Spec((size, *updates.shape[1:]), updates.dtype),
    native=lambda updates, index, **_: updates.dtype == np.float32 and _is_wide(updates, index),
)
_group = Kernel(
    "group", sorting.group, lambda ids, nrows: (ids, Spec((nrows + 1,), np.int32)), native=lambda *_, **__: True
)


def gather(values: Array, index: Array, *, unique: bool = False, fused: bool = False) -> Array:
    """`values[index]` for an int32 `index` of any shape, with zeros where it is negative or too large.

    `unique` promises that no slot is read twice, which makes the gradient cheaper. `fused` leaves the gather to XLA.
    """
    return _gather(values, index.ravel(), unique=unique, fused=fused).reshape(*index.shape, *values.shape[1:])


def gather_columns(values: Array, index: Array, *, unique: bool = False) -> Array:
    """`take_along_axis(values, index, 0)`, with zeros where `index` is negative or too large."""
    width = math.prod(values.shape[1:])
    if values.size >= dtypes.MAX_SLOTS:
        return jnp.take_along_axis(values, index, 0, mode="fill", fill_value=0, wrap_negative_indices=False)
    flat = jnp.clip(index, -1, len(values)) * width + slots.iota(width).reshape(1, *values.shape[1:])
    return gather(values.ravel(), flat, unique=unique)


def scatter_add(updates: Array, index: Array, size: int, *, unique: bool = False) -> Array:
    """`zeros(size).at[index].add(updates)`, the same in every run. Updates outside `[0, size)` are dropped."""
    return _scatter_add(updates, index, size=size, unique=unique)


def group(ids: Array, nrows: int) -> tuple[Array, Array]:
    """The slots in stable order of `ids`, those outside `[0, nrows)` last, and the offsets of the groups."""
    order, offsets = _group.bind(ids, nrows=nrows)
    return order, offsets


_gather.deflinear(0)
_scatter_add.deflinear(0)


@_gather.deftranspose
def _gather_transpose(cotangents: Any, values: Spec, index: Array, *, unique: bool, fused: bool) -> Any:
    return {0: scatter_add(cotangents[0], index, values.shape[0], unique=unique)}


@_scatter_add.deftranspose
def _scatter_add_transpose(cotangents: Any, updates: Spec, index: Array, *, size: int, unique: bool) -> Any:
    return {0: gather(cotangents[0], index, unique=unique)}
