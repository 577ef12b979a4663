"""Changing and checking the capacity of an array."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jragged._array.ragged import Capacity, Ragged, Values, is_ragged, wrap
from jragged._array.structure import has_ragged, map_fields
from jragged._checks import checks
from jragged._core import dtypes


def parse(op: str, capacity: Any) -> Capacity:
    """A `capacity=` argument as None, an int or a tuple of those."""
    if isinstance(capacity, (tuple, list)):
        return tuple(None if one is None else dtypes.static_int(op, "capacity", one) for one in capacity)
    return None if capacity is None else dtypes.static_int(op, "capacity", capacity)


def too_many(op: str, what: str) -> str:
    """The message for a total that overflows."""
    return f"jragged.{op}: {what} {dtypes.MAX_SLOTS} items or more, too many for int32 offsets. Work in batches."


def require_room(op: str, total: Array, size: int, what: str, name: str = "capacity", entry: int = 0) -> Array | int:
    """A check that `total` items fit in `size` slots. If the argument `name` must be a tuple, `entry` is the place."""
    zero = checks.require(total == dtypes.MAX_SLOTS, OverflowError, too_many(op, what))
    subject, fix = name, "{0}"
    if entry:
        subject, fix = f"the {name} of ragged axis {entry + 1}", f"({'None, ' * entry}{{0}})"
    message = f"jragged.{op}: {what} {{0}} items, but {subject} is {size}. Pass {name}={fix} or more."
    return zero + checks.require((total > size) & (total < dtypes.MAX_SLOTS), ValueError, message, total)


def resize(values: Values, size: int) -> Values:
    """`values` cut or padded to `size` slots, unchecked."""

    def one(field: Any) -> Any:
        if isinstance(field, Ragged):
            return wrap(field.values, resize_offsets(field.offsets, size))
        widths = [(0, size - field.shape[0], 0)] + [(0, 0, 0)] * (field.ndim - 1)
        return field if field.shape[0] == size else lax.pad(field, jnp.zeros((), field.dtype), widths)

    return map_fields(one, values)


def resize_offsets(offsets: Array, nrows: int) -> Array:
    """`offsets` cut to `nrows` rows, or padded with empty ones."""
    extra = nrows + 1 - len(offsets)
    if extra > 0:
        return jnp.pad(offsets, (0, extra), mode="edge")
    return offsets[: nrows + 1] if extra else offsets


def refit(op: str, x: Ragged, capacity: Capacity, entry: int = 0) -> Ragged:
    """One member with the given capacities, checked. `entry` counts the ragged axes outside it."""
    sizes = capacity if isinstance(capacity, tuple) else (capacity,)
    if not sizes:
        return x
    values = x.values
    if len(sizes) > 1:
        if not has_ragged(values):
            raise ValueError(f"jragged.{op}: capacity has more entries than there are ragged axes. Drop the last.")
        values = map_fields(lambda x: refit(op, x, sizes[1:], entry + 1) if is_ragged(x) else x, values)
    if sizes[0] is None:
        return wrap(values, x.offsets)
    if sizes[0] >= x.capacity:
        return wrap(resize(values, sizes[0]), x.offsets)
    zero = require_room(op, x.offsets[-1], sizes[0], "the rows hold", entry=entry)
    return wrap(resize(values, sizes[0]), x.offsets + zero)
