"""Gather-reduce: combine a table's rows by ragged ids without writing the gathered rows out.

A table is `[rows, heads, dim]`, and weights are `[capacity, heads]`, in the table's accumulator dtype.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._kernels.gather import gather, gather_columns, group
from jragged._kernels.pairs import reduce_pairs
from jragged._kernels.primitive import Kernel, Spec, jvp_of
from jragged._kernels.segments import row_ids
from jragged._kernels.xla import slots
from jragged._kernels.xla.sweep import Tile

_TILE, _LANES = 8, 256


def _weighted(items: Tile, table: Array) -> Array:
    ids, weights = items.arrays[:2]
    return slots.pick(table, ids).astype(weights.dtype) * weights[..., None]


def _over_rows(function: Any, per_row: Array, items: Sequence[Array], offsets: Array, table: Array, op: str) -> Array:
    one_each = slots.iota(len(offsets))
    return reduce_pairs(function, [per_row], one_each, items, offsets, [table], op=op, tiles=(1, _TILE), lanes=_LANES)[
        0
    ]


def _sum_xla(table: Array, weights: Array, ids: Array, offsets: Array) -> Array:
    def total(_: Tile, items: Tile, table: Array) -> list[Array]:
        return [slots.keep(items.live, _weighted(items, table)).sum(0, keepdims=True)]

    return _over_rows(total, offsets[1:], [ids, weights], offsets, table, "sum").astype(table.dtype)


def _max_xla(table: Array, weights: Array, ids: Array, offsets: Array) -> tuple[Array, Array]:
    # Slots past a row's end repeat an earlier one, so they change neither the maximum nor its first slot.
    def largest(_: Tile, items: Tile, table: Array) -> list[Array]:
        return [_weighted(items, table).max(0, keepdims=True)]

    def first(row: Tile, items: Tile, table: Array) -> list[Array]:
        found = _weighted(items, table)
        wins = (found == row.arrays[0]) | (found != found)
        return [jnp.where(wins, items.arrays[2][:, None, None], dtypes.MAX_SLOTS).min(0, keepdims=True)]

    peak = _over_rows(largest, offsets[1:], [ids, weights], offsets, table, "max")
    slot = _over_rows(first, peak, [ids, weights, slots.iota(len(ids))], offsets, table, "min")
    return peak.astype(table.dtype), slots.keep(offsets[1:] > offsets[:-1], slot, -1)


def _dots_xla(table: Array, rows: Array, ids: Array, offsets: Array) -> Array:
    wide = dtypes.accumulator(table.dtype)

    def dots(items: Tile, row: Tile, table: Array) -> list[Array]:
        return [(slots.pick(table, items.arrays[0]).astype(wide) * row.arrays[0].astype(wide)).sum(2)]

    one_each = slots.iota(len(offsets))
    return reduce_pairs(dots, [ids], offsets, [rows], one_each, [table], tiles=(_TILE, 1), lanes=_LANES)[0]


def _pooled(table: Spec, weights: Spec, ids: Spec, offsets: Spec) -> Spec:
    return Spec((offsets.shape[0] - 1, *table.shape[1:]), table.dtype)


def _is_float32(table: Spec, *_: Spec) -> bool:
    return dtypes.accumulator(table.dtype) == jnp.float32


_sum = Kernel("bag_sum", _sum_xla, _pooled, native=_is_float32)
_max = Kernel("bag_max", _max_xla, lambda *xs: (_pooled(*xs), Spec(_pooled(*xs).shape, jnp.int32)), native=_is_float32)
_dots = Kernel(
    "bag_dots",
    _dots_xla,
    lambda table, rows, ids, offsets: Spec((len(ids), table.shape[1]), dtypes.accumulator(table.dtype)),
    native=_is_float32,
)


def bag_sum(table: Array, weights: Array, ids: Array, offsets: Array) -> Array:
    """Each row's sum of `weights[j] * table[ids[j]]`."""
    return _sum(table, weights, ids, offsets)


def bag_max(table: Array, weights: Array, ids: Array, offsets: Array) -> Array:
    """Each row's maximum of `weights[j] * table[ids[j]]`. The gradient goes to the first item that reaches it."""
    return _max.bind(table, weights, ids, offsets)[0]


def _by_id(rows: Array, weights: Array, ids: Array, offsets: Array, size: int) -> Array:
    """The transpose of `bag_sum` in its table, which is a `bag_sum` of `rows` over the slots grouped by id."""
    order, groups = group(slots.keep_live(ids, offsets[-1], -1), size)
    return bag_sum(rows, gather(weights, order, unique=True), gather(row_ids(offsets, len(ids)), order), groups)


_sum.deflinear(0, 1)
_dots.deflinear(0, 1)


@_sum.deftranspose
def _sum_transpose(cotangents: Any, table: Any, weights: Any, ids: Array, offsets: Array) -> Any:
    if isinstance(table, Spec):
        return {0: _by_id(cotangents[0], weights, ids, offsets, table.shape[0])}
    return {1: _dots(table, cotangents[0], ids, offsets)}


@_dots.deftranspose
def _dots_transpose(cotangents: Any, table: Any, rows: Any, ids: Array, offsets: Array) -> Any:
    if isinstance(table, Spec):
        return {0: _by_id(rows, cotangents[0], ids, offsets, table.shape[0])}
    return {1: bag_sum(table, cotangents[0], ids, offsets)}


@_max.defjvp
def _max_jvp(primals: Sequence[Array], tangents: Sequence[Array | None]) -> Any:
    peak, slot = _max.bind(*primals)
    winners = jnp.where(slot < 0, -1, gather(primals[2], slot))

    def won(table: Array, weights: Array) -> Array:
        heads = weights.shape[1]
        factors = gather(weights.ravel(), slot * heads + slots.iota(heads)[None, :, None])
        return (gather_columns(table, winners).astype(weights.dtype) * factors).astype(table.dtype)

    return (peak, slot), (jvp_of(won, primals[:2], tangents[:2])[1], None)
