"""Matrix products with one matrix a row. Both have an axis of independent heads."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._kernels.pairs import reduce_pairs
from jragged._kernels.primitive import Kernel, Spec
from jragged._kernels.xla import slots
from jragged._kernels.xla.sweep import Tile


def _tiling(capacity: int, offsets: Array, matrix_size: int) -> tuple[int, int]:
    """A tile near the mean row length, and as many lanes as keep about a million matrix elements in flight."""
    mean = capacity // max(len(offsets) - 1, 1)
    return min(max(8, 1 << mean.bit_length() >> 1), 128), min(max(1, 2**20 // max(matrix_size, 1)), 256)


def _matmul_xla(values: Array, matrices: Array, offsets: Array) -> Array:
    wide = dtypes.accumulator(values.dtype)

    def product(items: Tile, matrix: Tile) -> list[Array]:
        x = slots.keep(items.live, items.arrays[0])
        return [jnp.einsum("thm,hmn->thn", x.astype(wide), matrix.arrays[0][0].astype(wide))]

    tile, lanes = _tiling(len(values), offsets, matrices[:1].size)
    one_each = slots.iota(len(offsets))
    [result] = reduce_pairs(product, [values], offsets, [matrices], one_each, tiles=(tile, 1), lanes=lanes)
    return result.astype(values.dtype)


def _outer_xla(left: Array, right: Array, offsets: Array) -> Array:
    wide = dtypes.accumulator(left.dtype)

    def product(_: Tile, items: Tile) -> list[Array]:
        a, b = (slots.keep(items.live, array).astype(wide) for array in items.arrays)
        return [jnp.einsum("thm,thn->hmn", a, b)[None]]

    tile, lanes = _tiling(len(left), offsets, left[:1].size * right.shape[2])
    one_each = slots.iota(len(offsets))
    [result] = reduce_pairs(product, [one_each[1:]], one_each, [left, right], offsets, tiles=(1, tile), lanes=lanes)
    return result.astype(left.dtype)


def _is_float32(values: Spec, *_: Spec) -> bool:
    return values.dtype.name in ("bfloat16", "float16", "float32")


_matmul = Kernel(
    "matmul",
    _matmul_xla,
    lambda values, matrices, offsets: Spec((*values.shape[:2], matrices.shape[3]), values.dtype),
    native=_is_float32,
)
_outer = Kernel(
    "outer",
    _outer_xla,
    lambda left, right, offsets: Spec((len(offsets) - 1, *left.shape[1:], right.shape[2]), left.dtype),
    native=_is_float32,
)


def row_matmul(values: Array, matrices: Array, offsets: Array) -> Array:
    """`values[capacity, h, m]` times its row's `matrices[nrows, h, m, n]`: `[capacity, h, n]`, of their one dtype."""
    return _matmul(values, matrices, offsets)


def row_outer(left: Array, right: Array, offsets: Array) -> Array:
    """`left[capacity, h, m]` and `right[capacity, h, n]` contracted over each row's length: `[nrows, h, m, n]`."""
    return _outer(left, right, offsets)


_matmul.deflinear(0, 1)
_outer.deflinear(0, 1)


@_matmul.deftranspose
def _matmul_transpose(cotangents: Any, values: Any, matrices: Any, offsets: Array) -> Any:
    if isinstance(values, Spec):
        return {0: row_matmul(cotangents[0], matrices.swapaxes(2, 3), offsets)}
    return {1: row_outer(values, cotangents[0], offsets)}


@_outer.deftranspose
def _outer_transpose(cotangents: Any, left: Any, right: Any, offsets: Array) -> Any:
    if isinstance(left, Spec):
        return {0: row_matmul(right, cotangents[0].swapaxes(2, 3), offsets)}
    return {1: row_matmul(left, cotangents[0], offsets)}
