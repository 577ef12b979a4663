"""`x.at[key].set(value)` and its relatives."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged import _kernels as K
from jragged._array import Ragged, is_ragged, levels, stack_ndim, wrap
from jragged._array.structure import numbers, with_flat
from jragged._array.validity import require_valid
from jragged._core import dtypes, placement
from jragged._dispatch.broadcast import align, broadcasts_to, pad_axes
from jragged._dispatch.compiling import compiled
from jragged._dispatch.poisoning import one_op
from jragged._dispatch.stacks import map_stack, rowwise
from jragged._ops.building.records import get_field, with_field
from jragged._ops.selecting.indexing import getitem
from jragged._ops.selecting.take import take
from jragged._ops.selecting.take_along import take_along_axis


@compiled
def _addresses(x: Ragged, *, op: str, by_member: bool) -> Ragged:
    """`x` with each element replaced by its flat position plus one, so that the zeros of spare slots mean nothing."""

    def number(x: Ragged) -> Ragged:
        values = numbers(op, x)
        size = dtypes.static_int(op, "the number of elements", values.size)
        return with_flat(x, K.iota(size).reshape(values.shape) + 1)

    return map_stack(op, number, x) if by_member else number(x)


def _spans_stack(x: Ragged, key: Any) -> bool:
    """Whether `key` leaves the stack axes whole, so that each member, and each device, can update itself."""
    parts, depth = key if isinstance(key, tuple) else (key,), stack_ndim(x)
    if parts and (is_ragged(parts[0]) or (parts[0] is Ellipsis and len(parts) <= x.ndim - depth + 1)):
        return True
    if depth and any(map(_is_scalar, parts[depth : depth + 1])):
        return False  # One row of each member makes a single array.
    return all(isinstance(part, slice) and part == slice(None) for part in parts[:depth])


def _keeps_items(x: Ragged, key: Any) -> bool:
    """Whether `key` chooses whole items, so that each column, and the device that holds it, can update itself."""
    parts, lead = key if isinstance(key, tuple) else (key,), stack_ndim(x) + 1 + len(levels(x))
    if any(part is None or part is Ellipsis for part in parts):
        return False
    if any(map(is_ragged, parts)):
        return len(parts) == 1 and parts[0].ndim <= lead
    return len(parts) <= lead and all(np.ndim(part) <= 1 for part in parts)


def _updates(op: str, chosen: Any, value: Any) -> tuple[Array, Array]:
    """Equal shapes of addresses and of what goes there."""
    if not is_ragged(chosen):
        if is_ragged(value):
            raise ValueError(f"jragged.{op}: the selection is dense, of shape {chosen.shape}, but the value is ragged.")
        if not broadcasts_to(jnp.shape(value), chosen.shape):
            raise ValueError(f"jragged.{op}: a value of shape {value.shape} does not fit the selection {chosen.shape}.")
        return chosen, jnp.broadcast_to(value, chosen.shape)

    def member(chosen: Ragged, value: Any) -> tuple[Array, Array]:
        chain, (addresses, updates) = align(op, [chosen, value])
        if len(chain) > len(levels(chosen)):
            raise ValueError(f"jragged.{op}: a value of shape {value.shape} does not fit the selection {chosen.shape}.")
        return K.keep_live(addresses, chain[-1].offsets[-1]), jnp.broadcast_to(updates, addresses.shape)

    return map_stack(op, member, *pad_axes(op, [chosen, value]))


@compiled
def _scatter(
    x: Ragged, chosen: Any, value: Any, *, op: str, how: str, one_row: bool, by_member: bool, by_column: bool
) -> Ragged:
    if is_ragged(value):
        numbers(op, value)
    elif one_row and jnp.ndim(value) == chosen.ndim - 1 and len(value) != 1:
        value = wrap(value, jnp.array([0, len(value)], jnp.int32))
    operands = x, *_updates(op, chosen, value)

    def member(x: Ragged, addresses: Array, updates: Array) -> Ragged:
        values = x.flat_values
        if not by_column or values.ndim == 1 or not values.size or jax.typeof(values).sharding.mesh.empty:
            return with_flat(x, _write(values, addresses, updates, how=how))
        slots = (addresses.reshape(-1, *values.shape[1:]) - 1) // values[0].size
        return with_flat(x, _write_columns(values, slots, updates.reshape(slots.shape), how=how))

    return map_stack(op, member, *operands) if by_member else member(*operands)


@K.by_columns
def _write_columns(values: Array, slots: Array, updates: Array, *, how: str) -> Array:
    """Each update goes to its own column of the item at its slot, or nowhere if that is -1."""
    columns = K.iota(values[0].size).reshape(1, *values.shape[1:])
    return _write(values, jnp.where(slots < 0, 0, slots * columns.size + columns + 1), updates, how=how)


def _write(values: Array, addresses: Array, updates: Array, *, how: str) -> Array:
    index, updates, flat = addresses.ravel() - 1, updates.ravel().astype(values.dtype), values.ravel()
    if how == "add" and values.dtype != np.bool_:
        flat = flat + K.scatter_add(updates, index, flat.size)
    elif how == "multiply":  # JAX cannot differentiate a scatter that multiplies an element twice.
        order, groups = K.group(index, flat.size)
        flat = flat * K.reduce(K.gather(updates, order, unique=True), groups, "prod")
    elif flat.size:
        flat = getattr(flat.at[index], "max" if how == "add" else how)(
            updates, mode="drop", wrap_negative_indices=False
        )
    return flat.reshape(values.shape)


def _is_scalar(part: Any) -> bool:
    return (
        isinstance(part, (int, np.integer, np.ndarray, jax.Array)) and not isinstance(part, bool) and not np.ndim(part)
    )


def _is_vector(part: Any) -> bool:
    return isinstance(part, (list, np.ndarray, jax.Array)) and not _is_scalar(part)


@rowwise
def _rows_as_items(x: Ragged, mask: Array, *, op: str) -> Ragged:
    if mask.shape != (x.nrows,):
        raise IndexError(f"jragged.{op}: a dense mask has one entry a row, but has shape {mask.shape} for {x.shape}.")
    return wrap(K.expand(mask, x.offsets, x.capacity), x.offsets)


@one_op
def _update(x: Ragged, key: Any, value: Any, how: str) -> Ragged:
    op = f"at.{how}"
    require_valid(op, x, value)
    if isinstance(key, str):
        return with_field(x, key, _update(get_field(x, key), ..., value, how))
    if x.fields:
        given = value.fields if is_ragged(value) else tuple(sorted(value)) if isinstance(value, dict) else None
        if given != x.fields:
            raise TypeError(
                f"jragged.{op}: x has the fields {x.fields}, so the value must be a record or dict of those."
            )
        for name in x.fields:
            x = with_field(x, name, _update(get_field(x, name), key, value[name], how))
        return x
    first, *rest = key if isinstance(key, tuple) and key else (key,)
    if not rest and not stack_ndim(x) and isinstance(first, jax.core.Tracer) and first.dtype == np.bool_:
        # How many rows a traced mask selects is unknown, but which items it selects is not.
        key = _rows_as_items(x, first, op=op)
    # One row is dense only when its length is concrete; as a batch of one it can always be traced.
    keeps_ragged_axis = sum(map(_is_scalar, rest[: len(levels(x))])) < len(levels(x))
    one_row = _is_scalar(first) and not stack_ndim(x) and keeps_ragged_axis and not any(map(_is_vector, rest[:1]))
    if one_row:
        key = (dtypes.as_indices(op, first)[None], *rest)
        if is_ragged(value):
            value = _as_row(value, op=op)
    if is_ragged(value):
        dtypes.require_same_kind(op, numbers(op, value).dtype, x.dtype)
    else:
        value = dtypes.as_fill(op, value, x.dtype)
    x, value = placement.place(op, (x, value))
    by_member = _spans_stack(x, key)
    chosen = getitem(_addresses(x, op=op, by_member=by_member), key)
    return _scatter(
        x, chosen, value, op=op, how=how, one_row=one_row, by_member=by_member, by_column=_keeps_items(x, key)
    )


@rowwise
def _as_row(value: Ragged, *, op: str) -> Ragged:
    return wrap(value, jnp.array([0, value.nrows], jnp.int32))


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """The elements `x[key]`, to be updated. The value broadcasts against them, and the dtype of `x` must hold it."""

    x: Ragged
    key: Any

    def set(self, value: Any, /) -> Ragged:
        """Replace them. Which value wins where an element is named twice is unspecified."""
        return _update(self.x, self.key, value, "set")

    def add(self, value: Any, /) -> Ragged:
        """Add to them, once for each time that they are named."""
        return _update(self.x, self.key, value, "add")

    def multiply(self, value: Any, /) -> Ragged:
        """Multiply them, once for each time that they are named."""
        return _update(self.x, self.key, value, "multiply")

    def get(self, *, fill_value: Any = None) -> Any:
        """`x[key]`. A ragged index, or one along a single axis, can give a `fill_value` where it is out of range."""
        x, key = self.x, self.key
        if fill_value is None:
            return getitem(x, key)
        if is_ragged(key):
            axis = stack_ndim(x) + min(len(levels(key)), len(levels(x)))
            return take_along_axis(x, key, axis, fill_value=fill_value)
        *whole, index = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(part, slice) and part == slice(None) for part in whole) or isinstance(index, slice):
            raise IndexError("jragged.at.get: fill_value needs an index on one axis, as in x.at[:, 2]. Index in steps.")
        return take(x, index, len(whole), fill_value=fill_value)

    def min(self, value: Any, /) -> Ragged:
        """Lower them to `value`."""
        return _update(self.x, self.key, value, "min")

    def max(self, value: Any, /) -> Ragged:
        """Raise them to `value`."""
        return _update(self.x, self.key, value, "max")


@dataclasses.dataclass(frozen=True, eq=False)
class At:
    """`x.at`, which takes the same keys as `x`."""

    x: Ragged

    def __getitem__(self, key: Any) -> Selection:
        return Selection(self.x, key)
