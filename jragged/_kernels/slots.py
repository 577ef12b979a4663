"""Masking, reading and writing the slots of a buffer. These are plain JAX functions, not kernels."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax


def iota(size: int) -> Array:
    """The int32 numbers below `size`."""
    return lax.iota(jnp.int32, size)


def column(vector: Array, like: Array) -> Array:
    """`vector` with trailing axes of size 1, to broadcast against the items of `like`."""
    return lax.expand_dims(vector, range(vector.ndim, like.ndim))


def keep(flags: Array, values: Array, fill: object = 0) -> Array:
    """`values` where its leading axes are flagged, and `fill` elsewhere. No gradient passes an unflagged slot."""
    return jnp.where(column(flags, values), values, lax.full_like(values, fill, shape=()))  # type: ignore[arg-type]


def keep_live(values: Array, count: Array, fill: object = 0) -> Array:
    """`values` with `fill` from slot `count` on."""
    return keep(iota(values.shape[0]) < count, values, fill)


def pick(values: Array, index: Array) -> Array:
    """`values[index]`, clamped. An empty buffer gives zeros."""
    if values.shape[0] == 0:
        values = jnp.zeros((1, *values.shape[1:]), values.dtype)
    return values.at[index].get(mode="clip", wrap_negative_indices=False)


def put(target: Array, flags: Array, index: Array, updates: Array, how: str = "set") -> Array:
    """`target` with the flagged `updates` at `index`. No two of those may meet, so the scatter is deterministic."""
    if target.shape[0] == 0:
        return target
    # Dropped updates get distinct positions too: some backends write them to a scratch slot.
    index = jnp.where(flags, index, -1 - iota(index.size).reshape(index.shape))
    return getattr(target.at[index], how)(updates, mode="drop", unique_indices=True, wrap_negative_indices=False)
