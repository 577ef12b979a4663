"""Keeps rows apart in kernels that multiply what they mask by zero, and so would spread a NaN to other rows."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jragged._kernels import slots

_LARGEST = 2.0**56  # A sum of products of larger numbers could overflow float32 between two rows.


def unsafe_rows(nrows: int, *sides: tuple[Array, Sequence[Array]]) -> Array:
    """Which rows hold a number that could spread. A side is the row of each slot, and arrays with those slots.

    One more flag, which is always set, stands for the spare slots.
    """
    found = []
    for rows, arrays in sides:
        # A sum of magnitudes keeps a NaN, and XLA makes one pass of it.
        size = sum(jnp.abs(array.astype(jnp.float32)).reshape(len(rows), -1).sum(1) for array in arrays)
        found.append(jnp.where(size < _LARGEST, nrows + 1, rows))
    return (slots.iota(nrows + 1) == nrows).at[jnp.concatenate(found)].set(True, mode="drop")
