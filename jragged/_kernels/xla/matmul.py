"""Products with one matrix a row, as reductions over pairs."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.pairs import Tile, reduce_pairs


def _tiling(capacity: int, offsets: Array, matrix_size: int) -> tuple[int, int]:
    """A tile near the mean row length, and as many lanes as keep about a million matrix elements in flight."""
    mean = capacity // max(len(offsets) - 1, 1)
    return min(max(8, 1 << mean.bit_length() >> 1), 128), min(max(1, 2**20 // max(matrix_size, 1)), 256)


def matmul(values: Array, matrices: Array, offsets: Array) -> Array:
    wide = dtypes.accumulator(values.dtype)

    def product(items: Tile, matrix: Tile) -> list[Array]:
        x = slots.keep(items.live, items.arrays[0])
        return [jnp.einsum("thm,hmn->thn", x.astype(wide), matrix.arrays[0][0].astype(wide))]

    tile, lanes = _tiling(len(values), offsets, matrices[:1].size)
    one_each = slots.iota(len(offsets))
    [result] = reduce_pairs(product, [values], offsets, [matrices], one_each, tiles=(tile, 1), lanes=lanes)
    return result.astype(values.dtype)


def outer(left: Array, right: Array, offsets: Array) -> Array:
    wide = dtypes.accumulator(left.dtype)

    def product(_: Tile, items: Tile) -> list[Array]:
        a, b = (slots.keep(items.live, array).astype(wide) for array in items.arrays)
        return [jnp.einsum("thm,thn->hmn", a, b)[None]]

    tile, lanes = _tiling(len(left), offsets, left[:1].size * right.shape[2])
    one_each = slots.iota(len(offsets))
    [result] = reduce_pairs(product, [one_each[1:]], one_each, [left, right], offsets, tiles=(1, tile), lanes=lanes)
    return result.astype(left.dtype)
