"""Definitions that are a fold of each row. Each takes the `Fold` that suits the platform."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.along import segments
from jragged._kernels.moving.gather import gather, group
from jragged._kernels.xla.combining import COMBINE, Fold, Read


def _total(fold: Fold, op: str, read: Read, capacity: int, offsets: Array, dtype: Any) -> Array:
    """The `"sum"`, `"prod"`, `"max"` or `"min"` of each row, computed in `dtype`."""
    identity = jnp.asarray(dtypes.identity(op, dtype))
    return fold(lambda slot: read(slot).astype(dtype), capacity, offsets, COMBINE[op], identity)


def _find(fold: Fold, op: str, read: Read, capacity: int, offsets: Array, dtype: Any) -> tuple[Array, Array]:
    """Each row's first NaN, or else its first `"max"` or `"min"`, and the slot of that. An empty row gets slot -1."""

    def combine(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        (a, a_slot), (b, b_slot) = left, right
        is_better = ((b > a) if op == "max" else (b < a)) | ((b != b) & (a == a))
        is_tie = (a == b) | ((a != a) & (b != b))
        wins = is_better | (is_tie & (b_slot < a_slot))
        return jnp.where(wins, b, a), jnp.where(wins, b_slot, a_slot)

    def with_slots(slot: Array) -> tuple[Array, Array]:
        items = read(slot)
        return items, jnp.broadcast_to(slots.column(slot, items), items.shape)

    identity = jnp.asarray(dtypes.identity(op, dtype)), jnp.int32(dtypes.MAX_SLOTS)
    best, slot = fold(with_slots, capacity, offsets, combine, identity)
    return best, slots.keep(offsets[1:] > offsets[:-1], slot, -1)


def reduce(fold: Fold, values: Array, offsets: Array, *, op: str, dtype: np.dtype) -> Array:
    if op == "count":
        values, op = values != 0, "sum"
    wide = dtypes.accumulator(dtype) if op in ("sum", "prod") else values.dtype
    return _total(fold, op, lambda slot: slots.pick(values, slot), len(values), offsets, wide).astype(dtype)


def argreduce(fold: Fold, values: Array, offsets: Array, *, op: str) -> Array:
    _, slot = _find(fold, op, lambda slot: slots.pick(values, slot), len(values), offsets, values.dtype)
    return jnp.where(slot < 0, -1, slot - slots.column(offsets[:-1], slot))


def overlay_sum(values: Array, offsets: Array, groups: Array, kept: Array) -> Array:
    """The items are grouped by their slot in the result, and each such group is a row to reduce."""
    capacity = values.shape[0]
    starts = slots.keep_live(segments.expand(kept[:-1], groups, offsets.shape[0] - 1), groups[-1], -dtypes.MAX_SLOTS)
    places = segments.expand(starts, offsets, capacity) + segments.positions(offsets, capacity)
    order, by_place = group(slots.keep_live(places, offsets[-1], -1), capacity)
    return segments.reduce(gather(values, order, unique=True), by_place, "sum")


def _weighted(table: Array, weights: Array, ids: Array) -> Read:
    def read(slot: Array) -> Array:
        return slots.pick(table, slots.pick(ids, slot)).astype(weights.dtype) * slots.pick(weights, slot)[..., None]

    return read


def bag_sum(fold: Fold, table: Array, weights: Array, ids: Array, offsets: Array) -> Array:
    return _total(fold, "sum", _weighted(table, weights, ids), len(ids), offsets, weights.dtype).astype(table.dtype)


def bag_max(fold: Fold, table: Array, weights: Array, ids: Array, offsets: Array) -> tuple[Array, Array]:
    peak, slot = _find(fold, "max", _weighted(table, weights, ids), len(ids), offsets, weights.dtype)
    return peak.astype(table.dtype), slot
