"""Rows over an existing buffer, perhaps with starts and strides."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jragged import _kernels as K
from jragged._array import Capacity, Ragged, wrap
from jragged._checks import checks
from jragged._core import dtypes, placement
from jragged._core.placement import Device
from jragged._dispatch.compiling import compiled
from jragged._dispatch.sizing import SizeResolver, sized
from jragged._ops.arguments import as_vector, checked_offsets
from jragged._ops.building.buffers import as_array, cannot_share, copy_for, import_array
from jragged._ops.building.from_values import over_lengths


@compiled
def _is_packed(lengths: Array, starts: Array | None, strides: Any) -> Array:
    lengths = dtypes.to_int32(lengths)
    in_place = True if starts is None else (dtypes.to_int32(starts) == K.prefix(lengths)[:-1]) | (lengths == 0)
    return jnp.all(in_place & ((strides == 1) | (lengths <= 1)))


@sized
def _strided(values: Array, lengths: Array, starts: Array | None, strides: Any, *, room: SizeResolver) -> Ragged:
    offsets, size = checked_offsets(room.op, lengths), values.shape[0]
    counts = jnp.diff(offsets)
    steps = jnp.broadcast_to(dtypes.to_int32(jnp.asarray(strides)), counts.shape)
    first = K.prefix(counts * jnp.abs(steps))[:-1] if starts is None else dtypes.to_int32(starts)

    def is_bad(first: Array, counts: Array, steps: Array) -> Array:
        # Dividing the room left, rather than multiplying up to the last item, cannot overflow.
        reach = jnp.where(steps < 0, first, size - 1 - first) // jnp.maximum(jnp.abs(steps), 1)
        return (counts > 0) & ((first < 0) | (first >= size) | ((steps != 0) & (counts - 1 > reach)))

    offsets += checks.require(
        is_bad(first, counts, steps).any(),
        ValueError,
        f"jragged.{room.op}: row {{0}}, with start {{1}}, length {{2}} and stride {{3}}, "
        f"leaves the buffer of {size} items.",
        first,
        counts,
        steps,
        explain=lambda *rows: checks.at_first(is_bad(*rows), *rows),
    )
    offsets, capacity = room.fit(offsets, 1, "the rows hold")
    index = K.expand(first, offsets, capacity) + K.expand(steps, offsets, capacity) * K.positions(offsets, capacity)
    return wrap(K.gather(values, K.keep_live(index, offsets[-1], -1)), offsets)


def _as_items(op: str, buffer: Any, dtype: DTypeLike | None, copy: bool | None) -> tuple[Any, np.dtype | None]:
    """`buffer` as an array, and the dtype to convert it to. Raw bytes are read as `dtype`."""
    array = as_array(op, buffer, copy)
    is_raw = (
        not hasattr(buffer, "dtype")
        and not hasattr(buffer, "__array__")
        and array.dtype.itemsize == 1
        and array.ndim == 1
    )
    if is_raw and dtype is not None:
        if array.nbytes % np.dtype(dtype).itemsize:
            raise ValueError(
                f"jragged.{op}: the buffer has {array.nbytes} bytes, no whole number of {np.dtype(dtype)}."
            )
        if np.dtype(dtype) == np.bool_ and array.view(np.uint8).max(initial=0) > 1:
            return array, np.dtype(bool)  # XLA's only true byte is 1, so these must be converted.
        # Narrowing integers needs no warning, because those that do not fit raise.
        return array.view(dtype), None if np.dtype(dtype).kind in "iu" else dtypes.requested(dtype)
    if array.ndim == 0:
        raise ValueError(f"jragged.{op}: the buffer must have at least one axis.")
    return array, dtypes.optional(dtype)


def frombuffer(
    buffer: Any,
    lengths: ArrayLike,
    /,
    *,
    dtype: DTypeLike | None = None,
    starts: ArrayLike | None = None,
    strides: ArrayLike | None = None,
    copy: bool | None = None,
    capacity: Capacity = None,
    device: Device | None = None,
) -> Ragged:
    """Rows over an existing buffer: row `i` is `buffer[starts[i]::strides[i]][:lengths[i]]`.

    Args:
        buffer: Bytes, a memory map, or any NumPy, JAX, DLPack or buffer-protocol array.
        lengths: The number of items in each row.
        dtype: How to read raw bytes, which are uint8 by default. A typed array is converted to it.
        starts: Each row's first item. By default each row follows the one before.
        strides: The distance between a row's items, in items: one for all, or one a row.
        copy: As in `asarray`. Only rows that lie end to end can be shared; others are gathered.
        capacity: The number of slots: by default the buffer's, or exact for gathered rows.
        device: Where to put the result, by default beside the inputs.

    Examples:
        >>> data = np.arange(6, dtype=np.int32).tobytes()
        >>> jrg.frombuffer(data, [2, 4], dtype=np.int32).tolist()
        [[0, 1], [2, 3, 4, 5]]
        >>> jrg.frombuffer(data, [3, 2], dtype=np.int32, starts=[0, 1], strides=2).tolist()
        [[0, 2, 4], [1, 3]]
    """
    op = "frombuffer"
    array, dtype = _as_items(op, buffer, dtype, copy)
    counts = as_vector(op, "lengths", lengths)
    copy = copy_for(buffer, array, copy)
    first = None if starts is None else as_vector(op, "starts", starts)
    steps = 1 if strides is None else dtypes.as_integers(op, "strides", strides)
    if (first is not None and first.shape != counts.shape) or np.shape(steps) not in ((), counts.shape):
        raise ValueError(f"jragged.{op}: there are {len(counts)} lengths, so starts and strides need as many entries.")
    if device is None:
        found = placement.committed_sharding(op, [array, counts, first, steps])
        device = None if found is None or placement.is_traced([array, counts, first, steps]) else found
    else:
        placement.require_device(op, device)
        placement.require_whole_rows(op, device, 0)
    if (
        isinstance(array, np.ndarray)
        and isinstance(first, np.ndarray)
        and isinstance(counts, np.ndarray)
        and counts.any()
    ):
        # Rows that lie end to end further into a host buffer can still be shared.
        skip = int(np.clip(first[counts > 0].min(), 0, len(array)))
        if np.all(np.asarray(steps) == 1) and np.array_equal(
            (np.cumsum(counts) - counts + skip)[counts > 0], first[counts > 0]
        ):
            array, first = array[skip:], None
    layout = placement.place(op, (counts, first, steps), device)
    is_plain = first is None and strides is None
    if is_plain or (not placement.is_traced(layout) and jax.device_get(_is_packed(*layout))):
        if copy is False and capacity not in (None, len(array), (len(array),)):
            raise cannot_share(op, f"the buffer has {len(array)} items and capacity is {capacity}")
        return over_lengths(op, import_array(op, array, dtype, copy, device), layout[0], capacity, device)
    if copy is False:
        raise cannot_share(op, "these starts and strides do not lay the rows end to end")
    return _strided(import_array(op, array, dtype, None, device), *layout, op=op, capacity=capacity)
