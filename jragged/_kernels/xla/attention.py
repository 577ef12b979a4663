"""Attention and its derivatives, as reductions over pairs.

Every product takes its operands in the dtype of the inputs and sums in at least 32 bits, which is what tensor cores do.
In the subscripts, `g` is a head of the keys and `r` one of the query heads that share it.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.pairs import Tile, reduce_pairs


def _product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=dtypes.accumulator(b.dtype))


def _grouped(array: Array, groups: int) -> Array:
    """`[slot, head, ...]` as `[slot, g, r, ...]`."""
    return array.reshape(len(array), groups, array.shape[1] // groups, *array.shape[2:])


def _dots(q: Array, k: Array) -> Array:
    return _product("qgrd,kgd->grqk", q, k)


def _over_keys(weights: Array, keys: Tile, array: Array) -> Array:
    return _product("grqk,kgd->qgrd", weights, slots.keep(keys.live, array))


def _over_queries(weights: Array, queries: Tile, array: Array) -> Array:
    return _product("grqk,qgrd->kgd", weights, slots.keep(queries.live, array))


def _per_query(array: Array) -> Array:
    """`[g, r, q]` as `[q, g, r]`."""
    return jnp.moveaxis(array, -1, 0)


def _across_keys(array: Array) -> Array:
    """`[q, g, r]` as `[g, r, q, 1]`."""
    return jnp.moveaxis(array, 0, -1)[..., None]


class _Rule(NamedTuple):
    """The kernels' parameters. In the tiles that its methods take, the first arrays are q and k."""

    scale: float
    before: int | None
    after: int | None
    max_length: int | None

    def visible(self, queries: Tile, keys: Tile) -> Array:
        flags = queries.live[:, None] & keys.live[None]
        ahead = keys.positions[None] - queries.positions[:, None]
        if self.before is not None:
            flags &= ahead >= -self.before
        if self.after is not None:
            flags &= ahead <= self.after
        return flags[None, None]

    def logits(self, queries: Tile, keys: Tile) -> Array:
        return jnp.where(self.visible(queries, keys), _dots(queries.arrays[0], keys.arrays[0]) * self.scale, -jnp.inf)

    def weights(self, queries: Tile, keys: Tile) -> Array:
        """`exp(logits - shift)`, where the shift is the queries' second array."""
        gap = _dots(queries.arrays[0], keys.arrays[0]) * self.scale - _across_keys(queries.arrays[1])
        return jnp.exp(jnp.where(self.visible(queries, keys), gap, -jnp.inf))

    @property
    def for_each_query(self) -> Any:
        return functools.partial(reduce_pairs, band=(self.before, self.after), max_length=self.max_length)

    @property
    def for_each_key(self) -> Any:
        return functools.partial(reduce_pairs, band=(self.after, self.before), max_length=self.max_length)


def attention(q: Array, k: Array, v: Array, q_offsets: Array, k_offsets: Array, **params: Any) -> Any:
    rule, grouped = _Rule(**params), _grouped(q, k.shape[1])

    def largest(queries: Tile, keys: Tile) -> list[Array]:
        return [_per_query(rule.logits(queries, keys).max(-1))]

    def sums(queries: Tile, keys: Tile) -> list[Array]:
        weights = rule.weights(queries, keys)
        return [_over_keys(weights, keys, keys.arrays[1]), _per_query(weights.sum(-1))]

    [peak] = rule.for_each_query(largest, [grouped], q_offsets, [k], k_offsets, op="max")
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    mixed, total = rule.for_each_query(sums, [grouped, peak], q_offsets, [k, v], k_offsets)
    total = jnp.where(total == 0, 1, total)
    result = (mixed / total[..., None]).reshape(*q.shape[:2], v.shape[2])
    return result.astype(q.dtype), (peak + jnp.log(total)).reshape(q.shape[:2])


def slope(dq: Array, dk: Array, dv: Array, *known: Array, **params: Any) -> Any:
    rule, (q, k, v, result, log_total, q_offsets, k_offsets) = _Rule(**params), known

    def sums(queries: Tile, keys: Tile) -> list[Array]:
        (q, _, dq), (k, v, dk, dv) = queries.arrays, keys.arrays
        weights = rule.weights(queries, keys)
        slopes = weights * ((_dots(dq, k) + _dots(q, dk)) * rule.scale)
        return [_over_keys(slopes, keys, v) + _over_keys(weights, keys, dv), _per_query(slopes.sum(-1))]

    left = [_grouped(array, k.shape[1]) for array in (q, log_total, dq)]
    mixed, total = rule.for_each_query(sums, left, q_offsets, [k, v, dk, dv], k_offsets)
    total = total.reshape(log_total.shape)
    d_result = mixed.reshape(result.shape) - total[..., None] * result.astype(total.dtype)
    return d_result.astype(result.dtype), total


def backward(d_result: Array, d_log_total: Array, *known: Array, **params: Any) -> Any:
    rule, (q, k, v, result, log_total, q_offsets, k_offsets) = _Rule(**params), known
    # What all the weights of one query have in common in their cotangents.
    common = d_log_total - (d_result.astype(log_total.dtype) * result.astype(log_total.dtype)).sum(-1)

    def d_dots(queries: Tile, keys: Tile, weights: Array) -> Array:
        (_, _, d_result, common), (_, v) = queries.arrays, keys.arrays
        d_logits = weights * (_dots(d_result, v) + _across_keys(common))
        return jnp.where(rule.visible(queries, keys), d_logits * rule.scale, 0)

    def to_queries(queries: Tile, keys: Tile) -> list[Array]:
        return [_over_keys(d_dots(queries, keys, rule.weights(queries, keys)), keys, keys.arrays[0])]

    def to_keys(keys: Tile, queries: Tile) -> list[Array]:
        weights = rule.weights(queries, keys)
        dk = _over_queries(d_dots(queries, keys, weights), queries, queries.arrays[0])
        return [dk, _over_queries(weights, queries, queries.arrays[2])]

    left = [_grouped(array, k.shape[1]) for array in (q, log_total, d_result, common)]
    [dq] = rule.for_each_query(to_queries, left, q_offsets, [k, v], k_offsets)
    dk, dv = rule.for_each_key(to_keys, [k, v], k_offsets, left, q_offsets)
    return dq.reshape(q.shape).astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype)
