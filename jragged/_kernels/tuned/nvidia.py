"""tokamax's Mosaic kernels, for NVIDIA GPUs.

Its public functions take no range of keys for each query, so attention comes from its source, whose
version the extra pins.
"""

from __future__ import annotations

import functools
import importlib.util
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import backend

from jragged._kernels import slots
from jragged._kernels.along.segments import prefix
from jragged._kernels.moving.copy import copy_ranges
from jragged._kernels.tuned.attention import Layout

DTYPES = ("bfloat16", "float16")
_TILE = 128


def why_missing() -> str | None:
    """Why this process cannot use tokamax, or None. tokamax chooses its kernels by the default device."""
    device = backend.get_default_device()
    # Other generations have kernels of their own, which cannot be compiled or checked without such a device.
    if "NVIDIA" not in device.device_kind or str(device.compute_capability) != "9.0":
        return f"it needs an NVIDIA GPU of the Hopper generation, such as an H100, not {device.device_kind}"
    if importlib.util.find_spec("tokamax") is None:
        cure = "In your clone of jragged, with Python 3.12 or later, run: pip install '.[tuned]'"
        warnings.warn(f"jragged: the tuned kernels need tokamax, so the xla kernels run instead. {cure}", stacklevel=1)
        return "tokamax is not installed"
    return None


def _flash(q: Array, k: Array, v: Array, first: Array, stop: Array, **options: Any) -> Any:
    from tokamax._src.ops.attention.base import Mask
    from tokamax._src.ops.attention.pallas_mosaic_gpu import PallasMosaicGpuFlashAttention

    mask = Mask(k_start=first[..., None, :], k_end=stop[..., None, :])
    return PallasMosaicGpuFlashAttention()(q, k, v, mask=mask, **options)


def _padded(array: Array, before: int, size: int, **options: Any) -> Array:
    return jnp.pad(array, [(before, size - before - len(array)), *[(0, 0)] * (array.ndim - 1)], **options)


def _in_tiles(count: int) -> int:
    return max(math.ceil(count / _TILE), 1) * _TILE


def attention(q: Array, k: Array, v: Array, layout: Layout, scale: float) -> tuple[Array, Array]:
    """The result and the normalisers. Each tile of queries visits only the tiles of keys within its ranges."""
    count, size = len(q), _in_tiles(len(q))
    ranges = (_padded(x, 0, size, mode="edge") for x in (layout.first, layout.stop))
    arrays = (_padded(x, 0, _in_tiles(len(x))) for x in (q, k, v))
    result, (peak, total) = _flash(*arrays, *ranges, logits_scale=scale, return_residuals=True)
    return result[:count], jnp.stack([peak, jnp.log(total)]).T[:count]


def _in_windows(q: Array, k: Array, v: Array, first: Array, stop: Array, reach: tuple[int, int], scale: float) -> Array:
    """Attention as a batch of small ones: each run of queries, with the runs of keys before and after it."""
    size, count = _in_tiles(max(reach)), len(q)
    runs, (before, after) = math.ceil(count / size), (int(side > 0) for side in reach)

    def in_runs(array: Array, before: int = 0, after: int = 0) -> Array:
        whole = _padded(array, before * size, (before + runs + after) * size).reshape(-1, size, *array.shape[1:])
        return jnp.concatenate([whole[i : i + runs] for i in range(before + 1 + after)], axis=1)

    origin = (slots.iota(runs)[:, None] - before) * size
    ranges = (jnp.clip(in_runs(x) - origin, 0, (before + 1 + after) * size) for x in (first, stop))
    found = _flash(in_runs(q), in_runs(k, before, after), in_runs(v, before, after), *ranges, logits_scale=scale)
    return lax.collapse(found, 0, 2)[:count]


def attention_gradient(q: Array, k: Array, v: Array, d_result: Array, layout: Layout, scale: float) -> list[Array]:
    """The backward kernels visit every tile of keys, even masked ones. So they are given only windows of the buffer."""

    def gradient(attend: Any, q: Array, k: Array, v: Array, d_result: Array) -> list[Array]:
        return list(jax.vjp(attend, q, k, v)[1](d_result))

    first, stop, longest, room = layout.first, layout.stop, layout.max_length, len(q) + len(k)
    if (reach := layout.reach) and 3 * _in_tiles(max(reach)) < len(k):
        return gradient(lambda q, k, v: _in_windows(q, k, v, first, stop, reach, scale), q, k, v, d_result)
    if longest is None or 3 * _in_tiles(longest) * room >= len(q) * len(k):
        return gradient(lambda q, k, v: attention(q, k, v, layout, scale)[0], q, k, v, d_result)

    # In cross-attention, a row's queries and keys are first moved to start at the same slot.
    q_offsets, k_offsets = layout.q_offsets, layout.k_offsets
    common = prefix(jnp.maximum(jnp.diff(q_offsets), jnp.diff(k_offsets)))
    shift = slots.pick(common - k_offsets, layout.q_rows)

    def spread(offsets: Array, *arrays: Array) -> list[Array]:
        return [copy_ranges([array], offsets[:-1], common, room, counts=jnp.diff(offsets)) for array in arrays]

    moved, d_moved, first, stop = spread(q_offsets, q, d_result, first + shift, stop + shift)
    attend = functools.partial(_in_windows, first=first, stop=stop, reach=(longest, longest), scale=scale)
    keys, values = spread(k_offsets, k, v)
    found = gradient(attend, moved, keys, values, d_moved)
    sides = zip(found, (q_offsets, k_offsets, k_offsets), (q, k, v), strict=True)
    return [copy_ranges([array], common[:-1], offsets, len(like)) for array, offsets, like in sides]


def ragged_dot(left: Array, right: Array, lengths: Array, dimensions: lax.RaggedDotDimensionNumbers) -> Array:
    """`lax.ragged_dot_general`, with sums in float32."""
    import tokamax

    return tokamax.ragged_dot_general(left, right, lengths, dimensions, implementation="mosaic")
