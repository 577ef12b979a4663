"""Products with one matrix or vector a row. Those with matrices are one batched product over the rows' tiles."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.along.segments import reduce, row_ids
from jragged._kernels.xla.offsets import near_mean_length
from jragged._kernels.xla.tiling import Side, Tiling, cut

_ROUND = 16  # Tensor cores want a multiple of this.


def _tiles(arrays: list[Array], offsets: Array) -> tuple[Tiling, list[Array]]:
    """The arrays as `[tile, slot, head, dim]`, with zeros past each row's end.

    A tile is at most the mean row, so padding at most doubles the work, and there are about two tiles for each row.
    """
    mean = max(len(arrays[0]) // max(len(offsets) - 1, 1), 1)
    tiling = cut(Side(arrays, offsets, mean - mean % _ROUND if mean > 2 * _ROUND else mean))
    tiles, _ = tiling.side.load(tiling.rows, tiling.positions)
    return tiling, [slots.keep(tiles.live, array) for array in tiles.arrays]


def matmul(values: Array, matrices: Array, offsets: Array) -> Array:
    tiling, [tiles] = _tiles([values], offsets)
    wide = dtypes.accumulator(values.dtype)
    product = jnp.einsum("bthm,bhmn->bthn", tiles, slots.pick(matrices, tiling.rows), preferred_element_type=wide)
    return tiling.to_slots(product.astype(values.dtype))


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
