"""Takes in other libraries' memory, sharing it where `copy=` allows."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import make_single_device_sharding
from jax.typing import DTypeLike

from jragged._checks import checks
from jragged._core import dtypes, placement, sources
from jragged._core.placement import Device
from jragged._dispatch.compiling import compiled


def cannot_share(op: str, reason: str) -> ValueError:
    """The error for `copy=False`."""
    return ValueError(f"jragged.{op}: copy=False cannot share the values, because {reason}. Pass copy=None.")


def _address(array: np.ndarray | Array) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.unsafe_buffer_pointer()


def as_array(op: str, source: Any, copy: bool | None = None) -> np.ndarray | Array:
    """`source` as an array. With `copy=False` it must be a view, which is so if reading twice gives one address."""
    array = sources.as_array(op, source)
    if (
        copy is False
        and array is not source
        and array.size
        and _address(array) != _address(sources.as_array(op, source))
    ):
        raise cannot_share(op, f"this {type(source).__name__} gives only copies of them")
    return array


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
        return adopt(dtypes.private_copy(op, array, dtype, merged=merged).reshape(shape), device)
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
