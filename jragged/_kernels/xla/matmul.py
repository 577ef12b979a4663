"""Products with one matrix or vector a row. Those with matrices are one batched product over the rows' tiles."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.along.segments import reduce, row_ids
from jragged._kernels.xla.folds import fold
from jragged._kernels.xla.offsets import near_mean_length
from jragged._kernels.xla.tiling import Side, Tiling, cut, tiles_for

_ROUND = 16  # Tensor cores want a multiple of this.
_SHORT = 8  # In rows shorter than this on average, a copy of the matrix for each tile costs more than the product.
_MOST_GATHERED = 3 * 2**28  # The bytes of such copies that are held at once.


def _mean_length(values: Array, offsets: Array) -> int:
    return max(len(values) // max(len(offsets) - 1, 1), 1)


def _tiles(arrays: list[Array], offsets: Array) -> tuple[Tiling, list[Array]]:
    """The arrays as `[tile, slot, head, dim]`, with zeros past each row's end.

    A tile is at most the mean row, so padding at most doubles the work, and there are about two tiles for each row.
    """
    mean = _mean_length(arrays[0], offsets)
    tiling = cut(Side(arrays, offsets, mean - mean % _ROUND if mean > 2 * _ROUND else mean))
    tiles, _ = tiling.side.load(tiling.rows, tiling.positions)
    return tiling, [slots.keep(tiles.live, array) for array in tiles.arrays]


def matmul(values: Array, matrices: Array, offsets: Array) -> Array:
    """Copies each tile's matrix, a bounded number at a time."""
    tiling, [tiles] = _tiles([values], offsets)
    wide = dtypes.accumulator(values.dtype)

    def product(tiles: Array, rows: Array) -> Array:
        sums = jnp.einsum("bthm,bhmn->bthn", tiles, slots.pick(matrices, rows), preferred_element_type=wide)
        return sums.astype(values.dtype)

    steps = min(tiles_for(len(tiles) * math.prod(matrices.shape[1:]) * matrices.itemsize, _MOST_GATHERED), len(tiles))
    if steps <= 1:
        return tiling.to_slots(product(tiles, tiling.rows))

    def in_steps(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -len(array) % steps)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(steps, -1, *array.shape[1:])

    products = lax.map(lambda step: product(*step), (in_steps(tiles), in_steps(tiling.rows)))
    return tiling.to_slots(lax.collapse(products, 0, 2))


def matmul_on_gpu(values: Array, matrices: Array, offsets: Array) -> Array:
    """In short rows each item is a product with a vector. XLA fuses that with the gather, and copies no matrix."""
    if _mean_length(values, offsets) >= _SHORT or len(values) == 0:
        return matmul(values, matrices, offsets)
    own = slots.pick(matrices, row_ids(offsets, len(values)))
    product = jnp.einsum("thm,thmn->thn", values, own, preferred_element_type=dtypes.accumulator(values.dtype))
    return slots.keep_live(product.astype(values.dtype), offsets[-1])


def matmul_on_cpu(values: Array, matrices: Array, offsets: Array) -> Array:
    """A few tiles at a time, so that they and their matrices stay in the cache."""
    tiling = cut(Side([values], offsets, near_mean_length(len(values), offsets, 1, 128)))

    def product(where: tuple[Array, Array]) -> Array:
        [tile] = tiling.side.load(*where)[0].arrays
        return jnp.einsum("thm,hmn->thn", tile, slots.pick(matrices, where[0]))

    run = min(max(2**18 // max(matrices[:1].size, 1), 1), 256, len(tiling.rows))
    return tiling.to_slots(lax.map(product, (tiling.rows, tiling.positions), batch_size=run))


def outer(left: Array, right: Array, offsets: Array) -> Array:
    tiling, tiles = _tiles([left, right], offsets)
    products = jnp.einsum("bthm,bthn->bhmn", *tiles, preferred_element_type=dtypes.accumulator(left.dtype))
    return reduce(products, tiling.offsets, "sum", left.dtype)


def outer_on_gpu(left: Array, right: Array, offsets: Array) -> Array:
    """Short rows are a fold of their items' outer products, so that no matrix is written for each tile."""
    if _mean_length(left, offsets) >= _SHORT or len(left) == 0:
        return outer(left, right, offsets)
    wide = dtypes.accumulator(left.dtype)

    def read(slot: Array) -> Array:
        return slots.pick(left, slot).astype(wide)[..., None] * slots.pick(right, slot).astype(wide)[..., None, :]

    return fold(read, len(left), offsets, jnp.add, jnp.zeros((), wide)).astype(left.dtype)


def _suits_ragged_dot(values: Array) -> bool:
    return values.shape[1] == 1 and values.size > 0 and jnp.issubdtype(values.dtype, jnp.floating)


def matmul_on_tpu(values: Array, matrices: Array, offsets: Array) -> Array:
    """`lax.ragged_dot` is a kernel of its own on a TPU. Elsewhere it multiplies every item by every matrix."""
    if not _suits_ragged_dot(values) or matrices.size == 0:
        return matmul(values, matrices, offsets)
    wide = dtypes.accumulator(values.dtype)
    product = lax.ragged_dot(values[:, 0], matrices[:, 0], jnp.diff(offsets), preferred_element_type=wide)
    return slots.keep_live(product.astype(values.dtype), offsets[-1])[:, None]


def bag_dots(table: Array, rows: Array, ids: Array, offsets: Array, *, run: int | None = None) -> Array:
    """XLA on a CPU writes the gathered rows out, so there they are taken a `run` of slots at a time."""
    wide = dtypes.accumulator(table.dtype)

    def dot(where: tuple[Array, Array]) -> Array:
        return (slots.pick(table, where[0]).astype(wide) * slots.pick(rows, where[1]).astype(wide)).sum(-1)

    where = ids, row_ids(offsets, len(ids))
    return slots.keep_live(lax.map(dot, where, batch_size=run) if run and len(ids) > run else dot(where), offsets[-1])
