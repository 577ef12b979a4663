"""Attention and its derivatives, as reductions over pairs."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.pairs import Tile, reduce_pairs


def _grouped(array: Array, groups: int) -> Array:
    """`[slot, head, ...]` as `[slot, key head, query head of that key head, ...]`, in at least 32 bits."""
    shape = (len(array), groups, array.shape[1] // groups, *array.shape[2:])
    return array.reshape(shape).astype(dtypes.accumulator(array.dtype))


def _dots(q: Array, k: Array) -> Array:
    return jnp.einsum("qgrd,kgd->grqk", q, k.astype(q.dtype))


def _mix(weights: Array, keys: Tile, v: Array) -> Array:
    return jnp.einsum("grqk,kgd->qgrd", weights, slots.keep(keys.live, v).astype(weights.dtype))


def _per_query(array: Array) -> Array:
    return jnp.moveaxis(array, -1, 0)


def _visible(queries: Tile, keys: Tile, before: int, after: int) -> Array:
    ahead = keys.positions[None] - queries.positions[:, None]
    return (queries.live[:, None] & keys.live[None] & (ahead >= -before) & (ahead <= after))[None, None]


def _weights(queries: Tile, keys: Tile, shift: Array, scale: float, before: int, after: int) -> Array:
    """`exp(logits - shift)` for the visible pairs of two tiles, whose first arrays are q and k."""
    gap = _dots(queries.arrays[0], keys.arrays[0]) * scale - jnp.moveaxis(shift, 0, -1)[..., None]
    return jnp.exp(jnp.where(_visible(queries, keys, before, after), gap, -jnp.inf))


def attention(q: Array, k: Array, v: Array, *offsets: Array, scale: float, before: int, after: int) -> Any:
    def largest(queries: Tile, keys: Tile) -> list[Array]:
        logits = _dots(queries.arrays[0], keys.arrays[0]) * scale
        return [_per_query(jnp.where(_visible(queries, keys, before, after), logits, -jnp.inf).max(-1))]

    def sums(queries: Tile, keys: Tile) -> list[Array]:
        weights = _weights(queries, keys, queries.arrays[1], scale, before, after)
        return [_mix(weights, keys, keys.arrays[1]), _per_query(weights.sum(-1))]

    wide, band = _grouped(q, k.shape[1]), (before, after)
    [peak] = reduce_pairs(largest, [wide], offsets[0], [k], offsets[1], op="max", band=band)
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    mixed, total = reduce_pairs(sums, [wide, peak], offsets[0], [k, v], offsets[1], band=band)
    total = jnp.where(total == 0, 1, total)
    result = (mixed / total[..., None]).reshape(*q.shape[:2], v.shape[2])
    return result.astype(q.dtype), (peak + jnp.log(total)).reshape(q.shape[:2])


def slope(dq: Array, dk: Array, dv: Array, *known: Array, scale: float, before: int, after: int) -> Any:
    q, k, v, result, log_total, *offsets = known

    def sums(queries: Tile, keys: Tile) -> list[Array]:
        (q, shift, dq), (k, v, dk, dv) = queries.arrays, keys.arrays
        weights = _weights(queries, keys, shift, scale, before, after)
        slopes = weights * ((_dots(dq, k) + _dots(q, dk)) * scale)
        return [_mix(slopes, keys, v) + _mix(weights, keys, dv), _per_query(slopes.sum(-1))]

    left = [_grouped(array, k.shape[1]) for array in (q, log_total, dq)]
    right = [array.astype(left[0].dtype) for array in (k, v, dk, dv)]
    mixed, total = reduce_pairs(sums, left, offsets[0], right, offsets[1], band=(before, after))
    total = total.reshape(log_total.shape)
    slope = mixed.reshape(result.shape) - total[..., None] * result.astype(total.dtype)
    return slope.astype(result.dtype), total


def backward(d_result: Array, d_log_total: Array, *known: Array, **params: Any) -> Any:
    pull = jax.vjp(lambda *slopes: slope(*slopes, *known, **params), *map(jnp.zeros_like, known[:3]))[1]
    return pull((d_result, d_log_total))
