"""Attention and its derivatives on an accelerator, for rows that have a bound.

A query meets all its keys at once, so one pass finds its softmax, and one more finds all three gradients. The
derivatives find the softmax again and read no normaliser, so XLA drops the pass that makes those.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels.kernel import jvp_of
from jragged._kernels.layers.pairs import Tile
from jragged._kernels.xla.attention import in_tiles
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
from jragged._kernels.xla.buckets import Shares, Visit, over_whole_rows
from jragged._kernels.xla.sweep import FEW_PARTNERS, suits_single_items
from jragged._kernels.xla.tiling import Side

_MOST_SCORES = 3 * 2**25  # How many are held at once. Each takes 6 to 16 bytes.


def _suits(rule: Scoring, q: Array, k: Array, offsets: Array) -> bool:
    """Whether padding whole rows is less work than a sweep of tiles."""
    if rule.max_length is None or rule.has_index or not q.size or not k.size:
        return False
    if suits_single_items(len(q), offsets, min(rule.max_length, len(k))):
        return False
    if rule.before is not None and rule.after is not None and 4 * (rule.before + rule.after) < rule.max_length:
        return False
    # The bound says little of queries that are far fewer than their keys.
    return len(k) <= 8 * len(q)


def _run(
    rule: Scoring, visit: Visit, left: list[Array], right: list[Array], offsets: Sequence[Array], results: Shares
) -> Shares:
    assert rule.max_length is not None
    heads = left[0].shape[1]
    groups = right[0].shape[1]
    queries = Side([grouped(array, groups) for array in left], offsets[0], tile=1)

    def visit_in_groups(queries: Tile, keys: Tile) -> Shares:
        shares = visit(queries, keys)
        return shares._replace(of_queries=[lax.collapse(part, 1, 3) for part in shares.of_queries])

    return over_whole_rows(
        visit_in_groups,
        queries,
        Side(right, offsets[1], tile=1),
        Shares(*([jnp.zeros(x.shape, x.dtype) for x in arrays] for arrays in results)),
        max_length=rule.max_length,
        is_self=rule.is_self,
        most_pairs=max(_MOST_SCORES // heads, 1),
    )


def _softmax(visible: Array, scores: Array) -> tuple[Array, Array]:
    """The weights and the normalisers. A query that sees no key has no weights."""
    scores = jnp.where(visible, scores, -jnp.inf)
    # XLA makes one launch of a softmax only if nothing comes between a reduction and its use. So the reductions start
    # from the numbers that keep a query with no keys from -inf - -inf and from 0 / 0.
    limits = jnp.finfo(scores.dtype)
    peak = lax.reduce(scores, limits.min, lax.max, [3])
    weights = jnp.exp(scores - peak[..., None])
    total = lax.reduce(weights, limits.tiny, lax.add, [3])
    return weights / total[..., None], normalisers_of(per_query(peak), per_query(jnp.log(total)))


def attention(q: Array, k: Array, v: Array, q_offsets: Array, k_offsets: Array, *rest: Array, **params: Any) -> Any:
    rule = Scoring(**params)
    if not _suits(rule, q, k, q_offsets):
        return in_tiles.attention(q, k, v, q_offsets, k_offsets, *rest, **params)
    noise, constants = rule.split(rest)

    def visit(queries: Tile, keys: Tile) -> Shares:
        scores = rule.modified(queries, keys, rule.logits(queries, keys), *constants)
        weights, normalisers = _softmax(rule.visible(queries, keys), scores)
        return Shares([over_keys(rule.dropped(weights, queries, keys), keys, keys.arrays[1]), normalisers])

    result = jnp.zeros((*q.shape[:2], v.shape[2]), q.dtype)
    normalisers = jnp.zeros((*q.shape[:2], 2), dtypes.accumulator(q.dtype))
    return _run(rule, visit, [q, *noise], [k, v], (q_offsets, k_offsets), Shares([result, normalisers])).of_queries


def jvp(dq: Array, dk: Array, dv: Array, *others: Array, moving: tuple[int, ...], **params: Any) -> Any:
    rule = Scoring(**params)
    q, k, v, result, normalisers, q_offsets, k_offsets, *rest = others[len(moving) :]
    if not _suits(rule, q, k, q_offsets):
        return in_tiles.jvp(dq, dk, dv, *others, moving=moving, **params)
    noise, constants = rule.split(rest)
    d_constants = dict(zip(moving, others, strict=False))

    def visit(queries: Tile, keys: Tile) -> Shares:
        q, dq, *_ = queries.arrays
        k, v, dk, dv = keys.arrays
        visible = rule.visible(queries, keys)
        scores, d_scores = jvp_of(
            functools.partial(rule.modified, queries, keys),
            [rule.logits(queries, keys), *constants],
            [(dots(dq, k) + dots(q, dk)) * rule.scale, *map(d_constants.get, range(-len(constants), 0))],
        )
        weights, _ = _softmax(visible, scores)
        d_scores = jnp.where(visible, d_scores, 0)
        mean = (weights * d_scores).sum(-1)
        d_weights = weights * (d_scores - mean[..., None])
        d_result = over_keys(rule.dropped(d_weights, queries, keys), keys, v)
        d_result += over_keys(rule.dropped(weights, queries, keys), keys, dv)
        return Shares([d_result, normalisers_of(jnp.zeros_like(per_query(mean)), per_query(mean))])

    left = [q, dq, *noise]
    return _run(rule, visit, left, [k, v, dk, dv], (q_offsets, k_offsets), Shares([result, normalisers])).of_queries


def backward(
    d_result: Array, d_normalisers: Array, *known: Array, moving: tuple[int, ...], moves_total: bool, **params: Any
) -> Any:
    rule = Scoring(**params)
    q, k, v, _, _, q_offsets, k_offsets, *rest = known
    if not _suits(rule, q, k, q_offsets):
        longest = min(rule.max_length or 0, len(k))
        kept = longest if longest <= FEW_PARTNERS else 0
        options = {"moving": moving, "moves_total": moves_total, "kept": kept, **params}
        return in_tiles.backward(d_result, d_normalisers, *known, **options)
    noise, constants = rule.split(rest)

    def visit(queries: Tile, keys: Tile) -> Shares:
        q, d_result, d_log_total, *_ = queries.arrays
        k, v = keys.arrays
        visible = rule.visible(queries, keys)
        scores, vjp = jax.vjp(functools.partial(rule.modified, queries, keys), rule.logits(queries, keys), *constants)
        weights, _ = _softmax(visible, scores)
        d_weights = dots(d_result, v)
        if v.dtype == jnp.bfloat16:
            # These are written in the weights' own dtype, as JAX's attention does. In float16 they could overflow.
            d_weights = lax.optimization_barrier(d_weights.astype(v.dtype)).astype(weights.dtype)
        d_weights = jnp.where(visible, rule.dropped(d_weights, queries, keys), 0)
        mean = (weights * d_weights).sum(-1, keepdims=True)
        if moves_total:
            mean -= across_keys(d_log_total)
        found = vjp(jnp.where(visible, weights * (d_weights - mean), 0))
        d_dots = jnp.where(visible, found[0] * rule.scale, 0)
        dv = over_queries(rule.dropped(weights, queries, keys), queries, d_result)
        return Shares(
            of_queries=[over_keys(d_dots, keys, k)],
            of_keys=[over_queries(d_dots, queries, q), dv],
            totals=[found[i].astype(dtypes.accumulator(found[i].dtype)) for i in moving],
        )

    totals = [constants[i].astype(dtypes.accumulator(constants[i].dtype)) for i in moving]
    left = [q, d_result, d_normalisers[..., 1], *noise]
    found = _run(rule, visit, left, [k, v], (q_offsets, k_offsets), Shares([q], [k, v], totals))
    d_constants = [total.astype(constants[i].dtype) for total, i in zip(found.totals, moving, strict=True)]
    return [*found.of_queries, *found.of_keys, *d_constants]
