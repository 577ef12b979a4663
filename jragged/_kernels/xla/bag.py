"""Embedding bags, as reductions over pairs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.pairs import Tile, reduce_pairs

_TILE, _LANES = 8, 256


def _weighted(items: Tile, table: Array) -> Array:
    ids, weights = items.arrays[:2]
    return slots.pick(table, ids).astype(weights.dtype) * weights[..., None]


def _over_rows(function: Any, per_row: Array, items: Sequence[Array], offsets: Array, table: Array, op: str) -> Array:
    one_each = slots.iota(len(offsets))
    return reduce_pairs(function, [per_row], one_each, items, offsets, [table], op=op, tiles=(1, _TILE), lanes=_LANES)[
        0
    ]


def bag_sum(table: Array, weights: Array, ids: Array, offsets: Array) -> Array:
    def total(_: Tile, items: Tile, table: Array) -> list[Array]:
        return [slots.keep(items.live, _weighted(items, table)).sum(0, keepdims=True)]

    return _over_rows(total, offsets[1:], [ids, weights], offsets, table, "sum").astype(table.dtype)


def bag_max(table: Array, weights: Array, ids: Array, offsets: Array) -> tuple[Array, Array]:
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


def bag_dots(table: Array, rows: Array, ids: Array, offsets: Array) -> Array:
    wide = dtypes.accumulator(table.dtype)

    def dots(items: Tile, row: Tile, table: Array) -> list[Array]:
        return [(slots.pick(table, items.arrays[0]).astype(wide) * row.arrays[0].astype(wide)).sum(2)]

    one_each = slots.iota(len(offsets))
    return reduce_pairs(dots, [ids], offsets, [rows], one_each, [table], tiles=(_TILE, 1), lanes=_LANES)[0]
