"""Attention and its derivatives, as reductions over pairs.

Every product takes its operands in the dtype of the inputs and sums in at least 32 bits, which is what tensor cores do.
In the subscripts, `g` is a head of the keys and `r` one of the query heads that share it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.kernel import jvp_of
from jragged._kernels.layers.attention import dropout
from jragged._kernels.layers.pairs import Band, Tile, reduce_pairs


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


def _normalisers(peak: Array, log_total: Array) -> Array:
    return jnp.stack([peak, log_total], axis=-1)


class _Rule(NamedTuple):
    """The kernels' parameters.

    In the tiles that its methods take, the first arrays are q and k. The queries' last is their noise, if there is any.
    """

    scale: float
    before: int | None
    after: int | None
    from_end: bool
    max_length: int | None
    has_index: bool
    has_noise: bool
    is_self: bool
    score_mod: Callable[..., Array] | None

    def split(self, rest: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        """The last operands, as the noise, if there is any, and the constants of `score_mod`."""
        return rest[: self.has_noise], rest[self.has_noise :]

    def shift(self, queries: Tile, keys: Tile) -> Array | int:
        """The position of the row's first query."""
        return keys.length - queries.length if self.from_end else 0

    def visible(self, queries: Tile, keys: Tile) -> Array:
        flags = queries.live[:, None] & keys.live[None]
        ahead = keys.positions[None] - (queries.positions + self.shift(queries, keys))[:, None]
        if self.before is not None:
            flags &= ahead >= -self.before
        if self.after is not None:
            flags &= ahead <= self.after
        return flags[None, None]

    def logits(self, queries: Tile, keys: Tile) -> Array:
        return _dots(queries.arrays[0], keys.arrays[0]) * self.scale

    def modified(self, queries: Tile, keys: Tile, scores: Array, *constants: Array) -> Array:
        if self.score_mod is None:
            return scores
        modify = functools.partial(self.score_mod, *constants)
        for axes in ((0, None, None, None, 0), (0, None, None, 0, None), (0, None, 0, None, None)):
            modify = jax.vmap(modify, axes)
        # Past a row's end the function might give NaN, which would reach the gradient of its constants.
        first, second = (jnp.where(tile.live, tile.positions, tile.positions[0]) for tile in (queries, keys))
        by_head = lax.collapse(scores, 0, 2)
        found = modify(by_head, queries.row, slots.iota(len(by_head)), first + self.shift(queries, keys), second)
        return found.astype(scores.dtype).reshape(scores.shape)

    def weights(self, queries: Tile, keys: Tile, scores: Array) -> Array:
        """The exponentials of `scores` below the normalisers, which are the queries' second array.

        One bit of a large score can be worth e^100, so the peak must be taken from the very number that made it. The
        mask comes between the scale and the subtraction, or the compiler would fuse the two and round only once. If
        another pass has rounded a product otherwise, the score is still held to the peak.
        """
        peak, log_total = map(_across_keys, jnp.unstack(queries.arrays[1], axis=-1))
        visible = self.visible(queries, keys)
        gap = jnp.where(visible, scores, -jnp.inf) - peak
        gap -= lax.stop_gradient(jnp.maximum(gap, 0))
        return jnp.exp(jnp.where(visible, gap - log_total, -jnp.inf))

    def dropped(self, pairs: Array, queries: Tile, keys: Tile) -> Array:
        """`pairs` after dropout, if there is any."""
        if not self.has_noise:
            return pairs
        noise = jnp.moveaxis(queries.arrays[-1], 0, 2)[:, :, :, None]
        return dropout(pairs, noise, keys.positions[None, None, None])

    @property
    def for_each_query(self) -> Any:
        band = Band(self.before, self.after, self.from_end)
        return functools.partial(reduce_pairs, band=band, max_length=self.max_length)

    @property
    def for_each_key(self) -> Any:
        band = Band(self.before, self.after, self.from_end).mirrored()
        return functools.partial(reduce_pairs, band=band, max_length=self.max_length)


def attention(q: Array, k: Array, v: Array, q_offsets: Array, k_offsets: Array, *rest: Array, **params: Any) -> Any:
    rule, grouped, groups = _Rule(**params), _grouped(q, k.shape[1]), k.shape[1]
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
        return [_per_query(jnp.where(rule.visible(queries, keys), scores, -jnp.inf).max(-1))]

    def sums(queries: Tile, keys: Tile, *constants: Array) -> list[Array]:
        weights = rule.weights(queries, keys, rule.modified(queries, keys, rule.logits(queries, keys), *constants))
        return [_over_keys(rule.dropped(weights, queries, keys), keys, keys.arrays[1]), _per_query(weights.sum(-1))]

    [peak] = sweep(largest, [grouped], [k], "max")
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    left = [grouped, _normalisers(peak, jnp.zeros_like(peak)), *(_grouped(array, groups) for array in noise)]
    mixed, total = sweep(sums, left, [k, v], "sum")
    total = jnp.where(total == 0, 1, total)
    result = (mixed / total[..., None]).reshape(*q.shape[:2], v.shape[2])
    return result.astype(q.dtype), _normalisers(peak, jnp.log(total)).reshape(*q.shape[:2], 2)


def jvp(dq: Array, dk: Array, dv: Array, *others: Array, moving: tuple[int, ...], **params: Any) -> Any:
    rule, d_constants = _Rule(**params), others[: len(moving)]
    q, k, v, result, normalisers, q_offsets, k_offsets, *rest = others[len(moving) :]
    noise, constants = rule.split(rest)

    def sums(queries: Tile, keys: Tile, *shared: Array) -> list[Array]:
        (q, _, dq, *_), (k, v, dk, dv) = queries.arrays, keys.arrays
        given = dict(zip(moving, shared[len(constants) :], strict=True))
        scores, d_scores = jvp_of(
            functools.partial(rule.modified, queries, keys),
            [rule.logits(queries, keys), *shared[: len(constants)]],
            [(_dots(dq, k) + _dots(q, dk)) * rule.scale, *map(given.get, range(-len(constants), 0))],
        )
        weights = rule.weights(queries, keys, scores)
        d_weights = weights * jnp.where(rule.visible(queries, keys), d_scores, 0)
        mixed = [_over_keys(rule.dropped(a, queries, keys), keys, b) for a, b in ((d_weights, v), (weights, dv))]
        return [mixed[0] + mixed[1], _per_query(d_weights.sum(-1))]

    left = [_grouped(array, k.shape[1]) for array in (q, normalisers, dq, *noise)]
    mixed, total = rule.for_each_query(sums, left, q_offsets, [k, v, dk, dv], k_offsets, [*constants, *d_constants])
    total = total.reshape(q.shape[:2])
    d_result = mixed.reshape(result.shape) - total[..., None] * result.astype(total.dtype)
    return d_result.astype(result.dtype), _normalisers(jnp.zeros_like(total), total)


def backward(
    d_result: Array, d_normalisers: Array, *known: Array, moving: tuple[int, ...], moves_total: bool, **params: Any
) -> Any:
    rule, (q, k, v, result, normalisers, q_offsets, k_offsets, *rest) = _Rule(**params), known
    noise, constants = rule.split(rest)
    # What all the weights of one query have in common in their cotangents.
    common = d_normalisers[..., 1] - (d_result.astype(normalisers.dtype) * result.astype(normalisers.dtype)).sum(-1)

    def tile_vjp(queries: Tile, keys: Tile, constants: Sequence[Array]) -> tuple[Array, Array, list[Array]]:
        """The weights, the cotangents of the products of q and k, and those of the moving constants."""
        (_, _, d_result, common, *_), (_, v) = queries.arrays, keys.arrays
        visible = rule.visible(queries, keys)
        scores, vjp = jax.vjp(functools.partial(rule.modified, queries, keys), rule.logits(queries, keys), *constants)
        weights = rule.weights(queries, keys, scores)
        d_scores = weights * (rule.dropped(_dots(d_result, v), queries, keys) + _across_keys(common))
        found = vjp(jnp.where(visible, d_scores, 0))
        totals = [found[i].astype(dtypes.accumulator(found[i].dtype)) for i in moving]
        return weights, jnp.where(visible, found[0] * rule.scale, 0), totals

    def to_queries(queries: Tile, keys: Tile, *constants: Array) -> list[Array]:
        _, d_dots, totals = tile_vjp(queries, keys, constants)
        return [_over_keys(d_dots, keys, keys.arrays[0]), *totals]

    def to_keys(keys: Tile, queries: Tile, *constants: Array) -> list[Array]:
        weights, d_dots, _ = tile_vjp(queries, keys, constants)
        dk = _over_queries(d_dots, queries, queries.arrays[0])
        return [dk, _over_queries(rule.dropped(weights, queries, keys), queries, queries.arrays[2])]

    left = [_grouped(array, k.shape[1]) for array in (q, normalisers, d_result, common, *noise)]
    dq, *totals = rule.for_each_query(to_queries, left, q_offsets, [k, v], k_offsets, constants, totals=len(moving))
    dk, dv = rule.for_each_key(to_keys, [k, v], k_offsets, left, q_offsets, constants)
    found, primals = [dq.reshape(q.shape), dk, dv, *totals], [q, k, v, *(constants[i] for i in moving)]
    return [cotangent.astype(x.dtype) for cotangent, x in zip(found, primals, strict=True)]
