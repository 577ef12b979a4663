"""Takes in other libraries' memory, sharing it where `copy=` allows."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import make_single_device_sharding
from jax.typing import ArrayLike, DTypeLike

from jragged import _kernels as K
from jragged._core import checks, dtypes, placement
from jragged._core.dispatch import compiled
from jragged._core.placement import Device
from jragged._ops.build import as_vector, checked_offsets, over_lengths
from jragged._ops.capacity import Room, sized
from jragged._ragged import Capacity, Ragged, wrap


def cannot_share(op: str, reason: str) -> ValueError:
    """The error for `copy=False`."""
    return ValueError(f"jragged.{op}: copy=False cannot share the values, because {reason}. Pass copy=None.")


def as_array(op: str, source: Any) -> np.ndarray | Array:
    """A view of a NumPy, JAX, DLPack or buffer-protocol object."""
    if isinstance(source, np.ma.MaskedArray):
        raise TypeError(f"jragged.{op}: a masked array's mask would be lost. Use jragged.from_padded(data, mask=...).")
    if isinstance(source, (np.ndarray, jax.Array)):
        return source if isinstance(source, jax.Array) else np.asarray(source)
    if hasattr(source, "__dlpack__"):
        source = source.detach() if getattr(source, "requires_grad", False) else source
        try:
            return np.from_dlpack(source)
        except (BufferError, RuntimeError, TypeError, ValueError):
            # It is on an accelerator, or of a dtype that NumPy lacks.
            array = jax.dlpack.from_dlpack(source.contiguous() if hasattr(source, "contiguous") else source)
            return np.asarray(array) if all(one.platform == "cpu" for one in array.devices()) else array
    try:
        return np.asarray(memoryview(source))
    except TypeError:
        if hasattr(source, "__array__"):
            return np.asarray(source)
        raise TypeError(
            f"jragged.{op}: cannot read a {type(source).__name__}. Pass lists, an array or a buffer."
        ) from None


def copy_for(source: Any, array: np.ndarray | Array, copy: bool | None) -> bool | None:
    """`copy`, for an `array` that views `source`: a JAX array over another library's memory is not immutable."""
    return True if copy is None and isinstance(array, jax.Array) and array is not source else copy


def _is_immutable(array: np.ndarray) -> bool:
    base: Any = array
    while isinstance(base, (np.ndarray, memoryview)):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    return isinstance(base, bytes)


def adopt(array: np.ndarray, device: Device | None) -> Array:
    """Put an aligned host array that nobody will write to on `device`. A CPU device takes it without a copy."""
    with placement.outside_traces():
        return jax.device_put(array, device)


def _share_host(op: str, array: np.ndarray, dtype: np.dtype, device: Device | None) -> Array:
    if array.dtype != dtype:
        raise cannot_share(op, f"they are {array.dtype} and must become {dtype}")
    if not array.flags.c_contiguous:
        raise cannot_share(op, "they are not contiguous")
    shared = adopt(array, device)
    if any(one.platform != "cpu" for one in shared.devices()) or len(shared.devices()) > 1:
        raise cannot_share(op, f"they are on the host and must move to {shared.device}")
    if array.size and shared.unsafe_buffer_pointer() != array.ctypes.data:
        raise cannot_share(op, "their address is not aligned to 64 bytes, as XLA requires")
    return shared


def _is_on(array: Array, device: Device | None) -> bool:
    if device is None:
        return True
    return array.sharding == (make_single_device_sharding(device) if isinstance(device, jax.Device) else device)


@compiled
def _converted(array: Array, *, op: str, dtype: np.dtype, merged: int) -> Array:
    if array.dtype.kind in "iu" and dtype.kind in "iu" and not np.can_cast(array.dtype, dtype):
        own, limits = jnp.iinfo(array.dtype), jnp.iinfo(dtype)
        low, high = (np.array(n, array.dtype) for n in (max(own.min, limits.min), min(own.max, limits.max)))
        message = f"jragged.{op}: some integers do not fit in {dtype}. Choose a wider dtype, or wrap with astype."
        array += jnp.asarray(
            checks.require(jnp.any((array < low) | (array > high)), OverflowError, message), array.dtype
        )
    return jnp.copy(jax.lax.collapse(array, 0, merged).astype(dtype))


def import_array(
    op: str,
    array: np.ndarray | Array,
    dtype: DTypeLike | None,
    copy: bool | None,
    device: Device | None,
    merged: int = 1,
) -> Array:
    """`array` on `device` with its first `merged` axes as one, shared or copied as the Array API's `copy` says."""
    if copy not in (None, True, False):
        raise TypeError(f"jragged.{op}: copy must be True, False or None, but is {copy!r}.")
    shape = (int(np.prod(array.shape[:merged], dtype=np.int64)), *array.shape[merged:])
    dtypes.static_int(op, "the number of items", shape[0])
    if isinstance(array, np.ndarray):
        dtypes.require_numeric(op, array.dtype)
        target = dtypes.canonical(array.dtype.newbyteorder("=") if dtype is None else dtype)
        if copy is False or (copy is None and _is_immutable(array)):
            try:
                return _share_host(op, array.reshape(shape) if array.flags.c_contiguous else array, target, device)
            except ValueError:
                if copy is False:
                    raise
        return adopt(dtypes.private_copy(op, array, target).reshape(shape), device)
    target = dtypes.canonical(array.dtype if dtype is None else dtype)
    is_concrete = not isinstance(array, jax.core.Tracer)
    if copy is False and target != array.dtype:
        raise cannot_share(op, f"they are {array.dtype} and must become {target}")
    if copy is False and is_concrete and not _is_on(array, device):
        raise cannot_share(op, f"they are on {array.device} and must move to {device}")
    if not copy and target == array.dtype:
        if merged == 1:
            return placement.place(op, array, device)
        if is_concrete and _is_on(array, device):
            if len(array.devices()) == 1 and next(iter(array.devices())).platform == "cpu":
                # JAX's reshape copies. NumPy's does not, and its view keeps the buffer alive.
                with jax.default_device(array.device):
                    return adopt(np.asarray(array).reshape(shape), array.device if array.committed else device)
            if copy is False:
                raise cannot_share(op, "JAX copies to reshape on this device; jragged.from_lengths shares a flat array")
    return _converted(placement.place(op, array, device), op=op, dtype=target, merged=merged)


@compiled
def _is_packed(lengths: Array, starts: Array | None, strides: Any) -> Array:
    lengths = dtypes.to_int32(lengths)
    in_place = True if starts is None else (dtypes.to_int32(starts) == K.prefix(lengths)[:-1]) | (lengths == 0)
    return jnp.all(in_place & ((strides == 1) | (lengths <= 1)))


@sized
def _strided(values: Array, lengths: Array, starts: Array | None, strides: Any, *, room: Room) -> Ragged:
    offsets, size = checked_offsets(room.op, lengths), len(values)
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


def _as_items(op: str, buffer: Any, dtype: DTypeLike | None) -> np.ndarray | Array:
    """`buffer` as an array. Raw bytes are read as `dtype`; an array of another dtype is left to be converted."""
    array = as_array(op, buffer)
    is_raw = not hasattr(buffer, "dtype") and array.dtype.itemsize == 1 and array.ndim == 1
    if is_raw and dtype is not None:
        if array.nbytes % np.dtype(dtype).itemsize:
            raise ValueError(
                f"jragged.{op}: the buffer has {array.nbytes} bytes, no whole number of {np.dtype(dtype)}."
            )
        return array.view(dtype)
    if array.ndim == 0:
        raise ValueError(f"jragged.{op}: the buffer must have at least one axis.")
    return array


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
    array, counts = _as_items(op, buffer, dtype), as_vector(op, "lengths", lengths)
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
