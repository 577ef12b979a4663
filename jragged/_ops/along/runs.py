"""Finds runs of consecutive items inside rows, as offsets."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K


def run_starts(arrays: Sequence[Array], offsets: Array) -> Array:
    """True in each live slot that begins a row, or differs from the one before in any of `arrays`. NaN equals NaN."""

    def differs(values: Array) -> Array:
        before = jnp.roll(values, 1, axis=0)
        return ((values != before) & ((values == values) | (before == before))).any(tuple(range(1, values.ndim)))

    flags = functools.reduce(jnp.logical_or, map(differs, arrays), K.head_flags(offsets, arrays[0].shape[0]))
    return K.keep_live(flags, offsets[-1])


def run_offsets(starts: Array, count: Array, total: Array, nrows: int) -> Array:
    """The offsets of `nrows` rows over `total` items: one from each of `count` flagged `starts`, then empty ones."""
    found = jnp.pad(K.compress(K.iota(starts.shape[0]), starts), (0, nrows + 1))[: nrows + 1]
    return jnp.where(K.iota(nrows + 1) < count, found, total)


def piece_offsets(offsets: Array, pieces: Array, nrows: int, step: int) -> Array:
    """The offsets of `nrows` rows that start `step` apart in each row of `offsets`, which has as many as `pieces`."""
    slot = K.iota(nrows + 1)
    starts = K.expand(offsets[:-1] - step * pieces[:-1], pieces, nrows + 1) + step * slot  # Any overflow cancels.
    return jnp.where(slot < pieces[-1], starts, offsets[-1])
