"""Builders that make up their values."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jragged import _kernels as K
from jragged._array import Capacity, Ragged, is_ragged, wrap
from jragged._array.structure import as_fills, map_filling, require_ragged
from jragged._core import dtypes
from jragged._core.placement import Device
from jragged._dispatch.compiling import compiled
from jragged._dispatch.sizing import SizeResolver, sized, with_capacity
from jragged._dispatch.stacks import map_stack
from jragged._ops.arguments import as_vector, checked_offsets, placed
from jragged._ops.elements.applying import apply


@sized
def _generate(item: Array | None, lengths: Array, *, room: SizeResolver, dtype: Any) -> Ragged:
    offsets, capacity = room.fit(checked_offsets(room.op, lengths), 1, "the rows hold")
    if item is None:
        values = K.positions(offsets, capacity).astype(dtype)
    else:
        values = jnp.full((capacity, *jnp.shape(item)), item, dtype or jnp.result_type(item))
    return wrap(K.keep_live(values, offsets[-1]), offsets)


def arange(
    lengths: ArrayLike, /, *, dtype: DTypeLike | None = None, capacity: Capacity = None, device: Device | None = None
) -> Ragged:
    """`[jnp.arange(n) for n in lengths]`. Traced lengths need `capacity`.

    Examples:
        >>> jrg.arange([3, 0, 2]).tolist()
        [[0, 1, 2], [], [0, 1]]
    """
    op = "arange"
    [vector] = placed(op, device, as_vector(op, "lengths", lengths))
    return _generate(None, vector, op=op, capacity=capacity, dtype=dtypes.requested(int if dtype is None else dtype))


def _converted(op: str, item: Any, dtype: np.dtype | None) -> Any:
    """`item` in a `dtype` that the caller asked for, whatever it loses. Integers that do not fit are still refused."""
    item = dtypes.as_operand(op, item)
    if dtype is None or isinstance(item, dict) or is_ragged(item):
        return item
    if isinstance(item, jax.Array):
        return item.astype(dtype) if dtypes.is_inexact(item.dtype) else item
    numbers = np.asarray(item)
    if numbers.dtype.kind == "f" and dtype.kind in "iu":
        return np.trunc(numbers)
    return dtypes.private_copy(op, numbers, dtype) if numbers.dtype.kind in "iuf" else item


def full(
    lengths: ArrayLike,
    fill_value: ArrayLike,
    /,
    *,
    dtype: DTypeLike | None = None,
    capacity: Capacity = None,
    device: Device | None = None,
) -> Ragged:
    """Rows of the given lengths in which every item is `fill_value`. Traced lengths need `capacity`.

    Examples:
        >>> jrg.full([2, 0, 1], 7).tolist()
        [[7, 7], [], [7]]
    """
    op, dtype = "full", dtypes.optional(dtype)
    if fill_value is None or is_ragged(fill_value):
        raise TypeError(f"jragged.{op}: fill_value must be a number or an array, but is {type(fill_value).__name__}.")
    if dtype is None and type(fill_value) is float:
        dtypes.private_copy(op, np.array([fill_value]))  # It refuses what the default dtype would destroy.
    item = dtypes.as_fill(op, _converted(op, fill_value, dtype), dtype)
    item, vector = placed(op, device, item, as_vector(op, "lengths", lengths))
    return _generate(item, vector, op=op, capacity=capacity, dtype=dtype)


@compiled
def _fill(x: Ragged, item: Any, *, op: str, dtype: Any) -> Ragged:
    def member(x: Ragged, item: Any = item) -> Ragged:
        def one(field: Any, item: Any) -> Any:
            if is_ragged(field):
                return member(field, item)
            return K.keep_live(jnp.full_like(field, item, dtype or field.dtype), x.offsets[-1])

        return wrap(map_filling(one, x.values, item), x.offsets)

    return map_stack(op, member, x)


def _stretched(values: Array, item: Array, dtype: Any) -> Array:
    return jnp.full_like(values, item, dtype)


def _like(op: str, x: Ragged, item: Any, dtype: Any, capacity: Capacity, device: Device | None) -> Ragged:
    require_ragged(op, x)
    dtype = dtypes.optional(dtype)
    target = jax.tree.map(lambda own: own if dtype is None else dtype, x.dtype)
    x, item = placed(op, device, x, as_fills(op, _converted(op, item, dtype), target))
    if not x.fields and jnp.ndim(item):
        return with_capacity(apply(op, _stretched, x, item, static=(dtype,)), capacity, op)
    return with_capacity(_fill(x, item, op=op, dtype=dtype), capacity, op)


def full_like(
    x: Ragged,
    fill_value: ArrayLike,
    /,
    *,
    dtype: DTypeLike | None = None,
    capacity: Capacity = None,
    device: Device | None = None,
) -> Ragged:
    """The rows of `x` with `fill_value`, which broadcasts against `x`, for every item.

    Examples:
        >>> jrg.full_like(jrg.asarray([[1, 2], [3]]), 9).tolist()
        [[9, 9], [9]]
    """
    return _like("full_like", x, fill_value, dtype, capacity, device)


def zeros_like(
    x: Ragged, /, *, dtype: DTypeLike | None = None, capacity: Capacity = None, device: Device | None = None
) -> Ragged:
    """The rows of `x`, filled with zeros.

    Examples:
        >>> jrg.zeros_like(jrg.asarray([[1, 2], [3]])).tolist()
        [[0, 0], [0]]
    """
    return _like("zeros_like", x, 0, dtype, capacity, device)


def ones_like(
    x: Ragged, /, *, dtype: DTypeLike | None = None, capacity: Capacity = None, device: Device | None = None
) -> Ragged:
    """The rows of `x`, filled with ones.

    Examples:
        >>> jrg.ones_like(jrg.asarray([[1, 2], [3]]), dtype=float).tolist()
        [[1.0, 1.0], [1.0]]
    """
    return _like("ones_like", x, 1, dtype, capacity, device)
