"""Attention and its derivatives, as reductions over pairs of tiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.kernel import jvp_of
from jragged._kernels.layers.pairs import Tile
from jragged._kernels.xla.attention.scoring import (
    Scoring,
    across_keys,
    dots,
    grouped,
    normalisers_of,
    over_keys,
    over_queries,
    per_query,
)


def attention(q: Array, k: Array, v: Array, q_offsets: Array, k_offsets: Array, *rest: Array, **params: Any) -> Any:
    rule = Scoring(**params)
    groups = k.shape[1]
    by_group = grouped(q, groups)
    index, (noise, constants) = rest[: rule.has_index], rule.split(rest[rule.has_index :])

    def sweep(function: Callable[..., list[Array]], left: list[Array], right: list[Array], op: str) -> list[Array]:
        if not index:
            return rule.for_each_query(function, left, q_offsets, right, k_offsets, constants, op=op)

        def looking_up(queries: Tile, keys: Tile, *shared: Array) -> list[Array]:
            arrays = [slots.pick(array, keys.arrays[0]) for array in shared[: len(right)]]
            return function(queries, keys._replace(arrays=arrays), *shared[len(right) :])

        return rule.for_each_query(looking_up, left, q_offsets, index, k_offsets, [*right, *constants], op=op)

    def largest(queries: Tile, keys: Tile, *constants: Array) -> list[Array]:
        scores = rule.modified(queries, keys, rule.logits(queries, keys), *constants)
        return [per_query(jnp.where(rule.visible(queries, keys), scores, -jnp.inf).max(-1))]

    def sums(queries: Tile, keys: Tile, *constants: Array) -> list[Array]:
        weights = rule.weights(queries, keys, rule.modified(queries, keys, rule.logits(queries, keys), *constants))
        return [over_keys(rule.dropped(weights, queries, keys), keys, keys.arrays[1]), per_query(weights.sum(-1))]

    [peak] = sweep(largest, [by_group], [k], "max")
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    left = [by_group, normalisers_of(peak, jnp.zeros_like(peak)), *(grouped(array, groups) for array in noise)]
    mixed, total = sweep(sums, left, [k, v], "sum")
    total = jnp.where(total == 0, 1, total)
    result = (mixed / total[..., None]).reshape(*q.shape[:2], v.shape[2])
    return result.astype(q.dtype), normalisers_of(peak, jnp.log(total)).reshape(*q.shape[:2], 2)


def jvp(dq: Array, dk: Array, dv: Array, *others: Array, moving: tuple[int, ...], **params: Any) -> Any:
    rule = Scoring(**params)
    d_constants = others[: len(moving)]
    q, k, v, result, normalisers, q_offsets, k_offsets, *rest = others[len(moving) :]
    noise, constants = rule.split(rest)

    def sums(queries: Tile, keys: Tile, *shared: Array) -> list[Array]:
        (q, _, dq, *_), (k, v, dk, dv) = queries.arrays, keys.arrays
        given = dict(zip(moving, shared[len(constants) :], strict=True))
        scores, d_scores = jvp_of(
            functools.partial(rule.modified, queries, keys),
            [rule.logits(queries, keys), *shared[: len(constants)]],
            [(dots(dq, k) + dots(q, dk)) * rule.scale, *map(given.get, range(-len(constants), 0))],
        )
        weights = rule.weights(queries, keys, scores)
        d_weights = weights * jnp.where(rule.visible(queries, keys), d_scores, 0)
        mixed = [over_keys(rule.dropped(a, queries, keys), keys, b) for a, b in ((d_weights, v), (weights, dv))]
        return [mixed[0] + mixed[1], per_query(d_weights.sum(-1))]

    left = [grouped(array, k.shape[1]) for array in (q, normalisers, dq, *noise)]
    mixed, total = rule.for_each_query(sums, left, q_offsets, [k, v, dk, dv], k_offsets, [*constants, *d_constants])
    total = total.reshape(q.shape[:2])
    d_result = mixed.reshape(result.shape) - total[..., None] * result.astype(total.dtype)
    return d_result.astype(result.dtype), normalisers_of(jnp.zeros_like(total), total)


def backward(
    d_result: Array,
    d_normalisers: Array,
    *known: Array,
    moving: tuple[int, ...],
    moves_total: bool,
    kept: int = 0,
    **params: Any,
) -> Any:
    """With `kept`, which bounds the rows, the sweep from the keys reads the logits that the one from the queries found.

    Tiles of one item need that. Their two sweeps would round a product in two ways, and miss a large peak.
    """
    rule = Scoring(**params)
    q, k, v, result, normalisers, q_offsets, k_offsets, *rest = known
    noise, constants = rule.split(rest)
    # What all the weights of one query have in common in their cotangents.
    common = d_normalisers[..., 1] - (d_result.astype(normalisers.dtype) * result.astype(normalisers.dtype)).sum(-1)

    def tile_vjp(
        queries: Tile, keys: Tile, logits: Array, constants: Sequence[Array]
    ) -> tuple[Array, Array, list[Array]]:
        """The weights, the cotangents of the products of q and k, and those of the moving constants."""
        (_, _, d_result, common, *_), (_, v) = queries.arrays, keys.arrays
        visible = rule.visible(queries, keys)
        scores, vjp = jax.vjp(functools.partial(rule.modified, queries, keys), logits, *constants)
        weights = rule.weights(queries, keys, scores)
        d_scores = weights * (rule.dropped(dots(d_result, v), queries, keys) + across_keys(common))
        found = vjp(jnp.where(visible, d_scores, 0))
        totals = [found[i].astype(dtypes.accumulator(found[i].dtype)) for i in moving]
        return weights, jnp.where(visible, found[0] * rule.scale, 0), totals

    def to_queries(queries: Tile, keys: Tile, *constants: Array) -> list[Array]:
        _, d_dots, totals = tile_vjp(queries, keys, rule.logits(queries, keys), constants)
        return [over_keys(d_dots, keys, keys.arrays[0]), *totals]

    def by_position(queries: Tile, keys: Tile) -> list[Array]:
        is_there = (keys.positions[:, None] == slots.iota(kept)[None]) & keys.live[:, None]
        logits = jnp.moveaxis(rule.logits(queries, keys), 2, 0)
        return [jnp.where(is_there[None, None, None], logits[..., None], 0).sum(3)]

    def to_keys(keys: Tile, queries: Tile, *constants: Array) -> list[Array]:
        if kept:
            logits = jnp.moveaxis(queries.arrays[4].at[..., keys.positions].get(mode="clip"), 0, 2)
        else:
            logits = rule.logits(queries, keys)
        weights, d_dots, _ = tile_vjp(queries, keys, logits, constants)
        dk = over_queries(d_dots, queries, queries.arrays[0])
        return [dk, over_queries(rule.dropped(weights, queries, keys), queries, queries.arrays[2])]

    left = [grouped(array, k.shape[1]) for array in (q, normalisers, d_result, common, *noise)]
    dq, *totals = rule.for_each_query(to_queries, left, q_offsets, [k, v], k_offsets, constants, totals=len(moving))
    if kept:
        left.insert(4, *rule.for_each_query(by_position, left[:1], q_offsets, [k], k_offsets))
    dk, dv = rule.for_each_key(to_keys, [k, v], k_offsets, left, q_offsets, constants)
    found, primals = [dq.reshape(q.shape), dk, dv, *totals], [q, k, v, *(constants[i] for i in moving)]
    return [cotangent.astype(x.dtype) for cotangent, x in zip(found, primals, strict=True)]
