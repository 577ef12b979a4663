"""Checks and places the arguments that describe rows: values, lengths and indices."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged import _kernels as K
from jragged._array.ragged import Ragged, Values, is_ragged, slot_count, stack_ndim
from jragged._array.structure import numbers, require_ragged
from jragged._array.validity import require_valid
from jragged._checks import checks
from jragged._core import dtypes, narrowing, placement
from jragged._core.placement import Device
from jragged._ops.building.buffers import adopt


def as_values(op: str, values: Any, depth: int = 0) -> Values:
    """`values` as an array, a `Ragged` or a dict of those with one capacity, after `depth` stack axes."""
    if isinstance(values, dict):
        if not values or not all(isinstance(name, str) for name in values):
            raise TypeError(f"jragged.{op}: a record needs one or more fields with str names, but has {list(values)}.")
        fields = {name: as_values(op, values[name], depth) for name in sorted(values)}
        sizes = {name: slot_count(field, depth) for name, field in fields.items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"jragged.{op}: the fields must have one capacity, but have {sizes}.")
        return fields
    values = dtypes.as_operand(op, values)
    require_valid(op, values)
    if not isinstance(values, (Ragged, jax.Array, np.ndarray)):
        raise TypeError(f"jragged.{op}: values must be an array, a Ragged or a dict, but is {type(values).__name__}.")
    if values.ndim <= depth or (isinstance(values, Ragged) and stack_ndim(values) != depth):
        raise ValueError(f"jragged.{op}: values has shape {values.shape}, but needs {depth} stack axes and then slots.")
    dtypes.static_int(op, "the number of slots", slot_count(values, depth))
    return values


def as_operand(op: str, value: Any) -> Any:
    """`value` as a valid `Ragged`, an array or a number."""
    return require_ragged(op, value) if is_ragged(value) else dtypes.as_operand(op, value)


def placed(op: str, device: Device | None, *operands: Any) -> Any:
    """The operands of a builder, on `device` or beside one another."""
    require_valid(op, *operands)
    if device is not None:
        depth = max((stack_ndim(x) for x in operands if is_ragged(x)), default=0)
        placement.require_whole_rows(op, device, depth)
    try:
        return placement.place(op, operands, device)
    except narrowing.NarrowingError:
        for values in operands:
            narrowed_fields(op, values)  # This raises too, and knows the field's name.
        raise


def narrowed_fields(op: str, values: Any, merged: int = 1) -> Any:
    """`values` with each host array of 64-bit floats narrowed. Its items lie along the first `merged` axes."""
    if isinstance(values, dict):
        fields = {}
        for name, field in values.items():
            with narrowing.in_column(name):
                fields[name] = narrowed_fields(op, field, merged)
        return fields
    if isinstance(values, np.ndarray) and values.dtype == np.float64 != dtypes.canonical(np.float64):
        return adopt(dtypes.private_copy(op, values, merged=merged), None)
    return values


def as_vector(op: str, name: str, value: Any) -> Any:
    """`value` as an array of integers with one axis."""
    array = dtypes.as_integers(op, name, value)
    if array.ndim != 1:
        raise ValueError(f"jragged.{op}: {name} must have one axis, but has shape {array.shape}.")
    if isinstance(array, jax.Array):
        return array
    try:
        return dtypes.private_copy(op, array, np.int32)
    except OverflowError:
        extreme = max(int(array.min()), int(array.max()), key=abs)
        raise OverflowError(
            f"jragged.{op}: {name} holds {extreme}, which does not fit in int32, as it must even with x64 on. "
            "Work in batches."
        ) from None


def require_not_negative(op: str, name: str, counts: Array) -> Array:
    """The vector `counts` as int32, which raises when used if one is negative."""
    counts = dtypes.to_int32(counts)
    message = f"jragged.{op}: {name} must not be negative, but {name}[{{0}}] is {{1}}."
    zero = checks.require(jnp.any(counts < 0), ValueError, message, counts, explain=lambda n: checks.at_first(n < 0, n))
    return jnp.maximum(counts, 0) + zero


def checked_offsets(op: str, lengths: Array, name: str = "lengths") -> Array:
    """The offsets of `lengths`, which raise when used if one is negative."""
    return K.prefix(require_not_negative(op, name, lengths))


def _outside(index: Array, size: Any) -> Array:
    return (index < -size) | (index >= size)


def in_range(op: str, index: Array, size: Any, what: str, *, live: Any = None, check: bool = True) -> Array:
    """`index` counted from 0, with -1 where it is out of range or from slot `live` on.

    With `check`, a live index that is out of range raises. `what` describes the thing indexed; `{2}` is its size.
    """
    index = dtypes.to_int32(jnp.asarray(index))
    position = jnp.where(_outside(index, size), -1, jnp.where(index < 0, index + size, index))
    if live is not None:
        position = K.keep_live(position, live, -1)
    if not check:
        return position

    def is_bad(index: Array, size: Array, live: Array) -> Array:
        return K.keep_live(_outside(index, size), live) if index.ndim else _outside(index, size)

    operands: tuple[Any, Any, Any] = index, size, dtypes.MAX_SLOTS if live is None else live
    return position + checks.require(
        K.any_true(is_bad(*operands)),
        IndexError,
        f"jragged.{op}: index {{1}} is out of range for {what}. Mend the index, or to read a default there, pass "
        "fill_value= to jragged.take, or for positions that differ by row, to jragged.take_along_axis.",
        *operands,
        explain=lambda *operands: checks.at_first(is_bad(*operands), *operands[:2]),
    )


def as_index(op: str, index: Any) -> Any:
    """`index` as a `Ragged` or an array of integers."""
    if is_ragged(index):
        dtypes.as_integers(op, "the index", numbers(op, require_ragged(op, index)))
        return index
    return index if type(index) is int and abs(index) <= dtypes.MAX_SLOTS else dtypes.as_indices(op, index)
