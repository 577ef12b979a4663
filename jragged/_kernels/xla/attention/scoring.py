"""The scores of a tile of queries and a tile of keys, and the products around them.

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
from jragged._kernels.layers.attention import dropout
from jragged._kernels.layers.pairs import Band, Tile, reduce_pairs

_RUN = 16


def _product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=dtypes.accumulator(b.dtype))


def _heads_as_queries(array: Array) -> Array:
    """`[q, g, r, d]` as `[g, r * q, d]`.

    With `r` apart, XLA puts it after the keys, and then no longer makes one launch of a softmax over them.
    """
    return lax.collapse(jnp.moveaxis(array, 0, 2), 1, 3)


def _sum_in_runs(terms: Array) -> Array:
    """The sum along the first axis. XLA fuses a gather into a sum of a few terms, but writes it out for more."""
    if len(terms) <= _RUN:
        return terms.sum(0)
    padded = jnp.pad(terms, [(0, -len(terms) % _RUN)] + [(0, 0)] * (terms.ndim - 1))
    sums = padded.reshape(-1, _RUN, *terms.shape[1:]).sum(1)
    if len(sums) == 2:
        return sums[0] + sums[1]
    return lax.optimization_barrier(sums).sum(0)


def grouped(array: Array, groups: int) -> Array:
    """`[slot, head, ...]` as `[slot, g, r, ...]`."""
    return array.reshape(len(array), groups, array.shape[1] // groups, *array.shape[2:])


def dots(q: Array, k: Array) -> Array:
    if 1 in (len(q), len(k)):
        # With a key for each head these are products with vectors, which XLA fuses with the gathers of the other tile.
        return _product("qgrd,kgrd->grqk", q, jnp.repeat(k[:, :, None], q.shape[2], axis=2))
    products = _product("gqd,kgd->gqk", _heads_as_queries(q), k)
    return products.reshape(*q.shape[1:3], len(q), len(k))


def over_keys(weights: Array, keys: Tile, array: Array) -> Array:
    if weights.shape[2] == 1:
        # For a product XLA would write a transposed copy of the keys for each query. The late mask keeps this a sum.
        terms = jnp.moveaxis(weights, (3, 2), (0, 1))[..., None] * array[:, None, :, None].astype(weights.dtype)
        return _sum_in_runs(slots.keep(keys.live, terms))
    sums = _product("gqk,kgd->gqd", lax.collapse(weights, 1, 3), slots.keep(keys.live, array))
    return jnp.moveaxis(sums.reshape(*weights.shape[:3], array.shape[2]), 2, 0)


def over_queries(weights: Array, queries: Tile, array: Array) -> Array:
    array = _heads_as_queries(slots.keep(queries.live, array))
    return _product("gqk,gqd->gkd", lax.collapse(weights, 1, 3), array).swapaxes(0, 1)


def per_query(array: Array) -> Array:
    """`[g, r, q]` as `[q, g, r]`."""
    return jnp.moveaxis(array, -1, 0)


def across_keys(array: Array) -> Array:
    """`[q, g, r]` as `[g, r, q, 1]`."""
    return jnp.moveaxis(array, 0, -1)[..., None]


def normalisers_of(peak: Array, log_total: Array) -> Array:
    return jnp.stack([peak, log_total], axis=-1)


class Scoring(NamedTuple):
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
        return dots(queries.arrays[0], keys.arrays[0]) * self.scale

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
        peak, log_total = map(across_keys, jnp.unstack(queries.arrays[1], axis=-1))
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
