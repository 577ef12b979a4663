"""Random numbers for ragged arrays, from explicit keys.

`key` is one JAX key, or one threefry key a row. The bits never depend on capacity, device or kernel set, and with one
key a row they do not depend on the other rows either. Results lie on the key's device.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jragged import _kernels as K
from jragged._array import Capacity, Ragged, levels, wrap
from jragged._array.structure import (
    member_axis,
    numbers,
    ragged_member_axis,
    rebuild,
    require_innermost,
    require_ragged,
    with_flat,
)
from jragged._checks import checks
from jragged._core import dtypes
from jragged._dispatch.broadcast import share_rows
from jragged._dispatch.compiling import compiled
from jragged._dispatch.keys import Draws, keyed, takes_key
from jragged._dispatch.sizing import SizeResolver
from jragged._ops.elements import applying
from jragged._ops.items import gather_items
from jragged._ops.reducing.reduce import argmax
from jragged._ops.selecting.take_along import take_inside_rows

__all__ = [
    "bernoulli",
    "categorical",
    "choice",
    "dropout",
    "exponential",
    "gamma",
    "normal",
    "permutation",
    "poisson",
    "randint",
    "uniform",
]


def _float(op: str, dtype: DTypeLike | None) -> np.dtype:
    found = dtypes.requested(float if dtype is None else dtype)
    if not jnp.issubdtype(found, jnp.floating):
        raise TypeError(f"jragged.{op}: dtype must be a float, but is {found}.")
    return found


def _shape(like: Ragged) -> tuple[int, ...]:
    return getattr(like.flat_values, "shape", (levels(like)[-1].capacity,))


def _uniform_like(draws: Draws, like: Ragged, dtype: Any) -> Ragged:
    return with_flat(like, draws.uniform(levels(like), _shape(like), dtype))


def _scaled(unit: Array, low: Any, high: Any) -> Array:
    low, high = (jnp.asarray(bound).astype(unit.dtype) for bound in (low, high))
    return jnp.maximum(low, unit * (high - low) + low)


@keyed
def _uniform(draws: Draws, like: Ragged, *, dtype: Any) -> Ragged:
    return _uniform_like(draws, like, dtype)


@takes_key
def uniform(
    key: Array, like: Ragged, /, *, dtype: DTypeLike | None = None, minval: Any = 0.0, maxval: Any = 1.0
) -> Ragged:
    """Uniform numbers in `[minval, maxval)`, in the shape of `like`. The bounds broadcast against it.

    Examples:
        >>> u = jrg.random.uniform(jax.random.key(0), jrg.arange([2, 0, 3]))
        >>> u.lengths.tolist(), bool(((u >= 0) & (u < 1)).all())
        ([2, 0, 3], True)
    """
    op = "random.uniform"
    return applying.apply(op, _scaled, _uniform(key, like, op=op, dtype=_float(op, dtype)), minval, maxval)


@keyed
def _normal(draws: Draws, like: Ragged, *, dtype: Any) -> Ragged:
    wide = dtypes.accumulator(dtype)
    unit = _scaled(_uniform_like(draws, like, wide).flat_values, np.nextafter(wide.type(-1), wide.type(0)), 1)
    return with_flat(like, (math.sqrt(2) * lax.erf_inv(unit)).astype(dtype))


@takes_key
def normal(key: Array, like: Ragged, /, *, dtype: DTypeLike | None = None) -> Ragged:
    """Standard normal numbers in the shape of `like`.

    Examples:
        >>> jrg.random.normal(jax.random.key(0), jrg.arange([2, 0, 3])).lengths.tolist()
        [2, 0, 3]
    """
    op = "random.normal"
    return _normal(key, like, op=op, dtype=_float(op, dtype))


@keyed
def _words(draws: Draws, like: Ragged) -> tuple[Ragged, ...]:
    return tuple(with_flat(like, word) for word in draws.words(levels(like), _shape(like)))


def _by_jax(sampler: Callable[..., Array], high_word: Array, low_word: Array, *operands: Any) -> Array:
    """Each element's two words are a key for one of JAX's own samplers. `operands` has its parameters and a dtype."""
    *parameters, dtype = operands
    shape = jnp.broadcast_shapes(high_word.shape, *map(jnp.shape, parameters))
    high, low, *parameters = (jnp.broadcast_to(x, shape).ravel() for x in (high_word, low_word, *parameters))
    keys = jax.random.wrap_key_data(jnp.stack([high, low], axis=1), impl="threefry2x32")
    return jax.vmap(functools.partial(sampler, dtype=dtype))(keys, *parameters).reshape(shape)


_integers = functools.partial(_by_jax, lambda key, low, high, dtype: jax.random.randint(key, (), low, high, dtype))
_gamma = functools.partial(_by_jax, jax.random.gamma)
_poisson = functools.partial(_by_jax, jax.random.poisson)


@takes_key
def randint(key: Array, like: Ragged, /, minval: Any, maxval: Any, *, dtype: DTypeLike | None = None) -> Ragged:
    """Integers in `[minval, maxval)`, in the shape of `like`. The bounds broadcast against it.

    Examples:
        >>> dice = jrg.random.randint(jax.random.key(0), jrg.arange([2, 3]), 1, 7)
        >>> bool(((dice >= 1) & (dice <= 6)).all())
        True
    """
    op = "random.randint"
    static = (dtypes.requested(int if dtype is None else dtype),)
    return applying.apply(op, _integers, *_words(key, like, op=op), minval, maxval, static=static)


@takes_key
def gamma(key: Array, like: Ragged, /, a: Any, *, dtype: DTypeLike | None = None) -> Ragged:
    """Gamma numbers of scale 1, in the shape of `like`. The parameter `a` broadcasts against it, and has a gradient.

    Examples:
        >>> bool((jrg.random.gamma(jax.random.key(0), jrg.arange([2, 3]), 2.5) > 0).all())
        True
    """
    op = "random.gamma"
    return applying.apply(op, _gamma, *_words(key, like, op=op), a, static=(_float(op, dtype),))


@takes_key
def poisson(key: Array, like: Ragged, /, lam: Any, *, dtype: DTypeLike | None = None) -> Ragged:
    """Poisson counts in the shape of `like`. Their mean `lam` broadcasts against it.

    Examples:
        >>> jrg.random.poisson(jax.random.key(0), jrg.arange([2, 1]), 0.0).tolist()
        [[0, 0], [0]]
    """
    op = "random.poisson"
    static = (dtypes.requested(int if dtype is None else dtype),)
    return applying.apply(op, _poisson, *_words(key, like, op=op), lam, static=static)


@keyed
def _exponential(draws: Draws, like: Ragged, *, dtype: Any) -> Ragged:
    unit = _uniform_like(draws, like, dtypes.accumulator(dtype)).flat_values
    return with_flat(like, -jnp.log1p(-unit).astype(dtype))


@takes_key
def exponential(key: Array, like: Ragged, /, *, dtype: DTypeLike | None = None) -> Ragged:
    """Exponential numbers of mean 1, in the shape of `like`.

    Examples:
        >>> bool((jrg.random.exponential(jax.random.key(0), jrg.arange([2, 3])) >= 0).all())
        True
    """
    op = "random.exponential"
    return _exponential(key, like, op=op, dtype=_float(op, dtype))


def _is_below(unit: Array, p: Any) -> Array:
    return unit < jnp.asarray(p).astype(unit.dtype)


@takes_key
def bernoulli(key: Array, like: Ragged, /, p: Any = 0.5) -> Ragged:
    """Booleans that are true with probability `p`, in the shape of `like`. `p` broadcasts against it.

    Examples:
        >>> jrg.random.bernoulli(jax.random.key(0), jrg.arange([2, 1]), jnp.array([[0.0], [1.0]])).tolist()
        [[False, False], [True]]
    """
    op = "random.bernoulli"
    return applying.apply(op, _is_below, _uniform(key, like, op=op, dtype=_float(op, None)), p)


def _dropped(x: Array, unit: Array, rate: Any) -> Array:
    rate = jnp.asarray(rate).astype(unit.dtype)
    dtype = dtypes.inexact(x.dtype)
    scale = jnp.where(unit >= rate, 1 / jnp.where(rate < 1, 1 - rate, 1), 0)
    return jnp.where(unit >= rate, x.astype(dtype) * scale.astype(dtype), 0)


@takes_key
def dropout(key: Array, x: Ragged, /, rate: Any) -> Ragged:
    """Zero each element with probability `rate`, and scale the others by `1 / (1 - rate)`.

    Examples:
        >>> y = jrg.random.dropout(jax.random.key(0), jrg.full([2, 3], 1.0), 0.5)
        >>> bool(((y == 0) | (y == 2)).all())
        True
    """
    op = "random.dropout"
    if isinstance(rate, (int, float)) and not 0 <= rate <= 1:
        raise ValueError(f"jragged.{op}: rate is {rate}, but must lie between 0 and 1.")
    return applying.apply(op, _dropped, x, _uniform(key, x, op=op, dtype=np.dtype(np.float32)), rate)


def _shuffled(draws: Draws, chain: list[Ragged]) -> Array:
    """The slots of the last level in a random order within each row: sorted by 64 random bits, in two halves."""
    offsets, capacity = chain[-1].offsets, chain[-1].capacity
    high, low = draws.words(chain, (capacity,))
    starts = K.expand(offsets[:-1], offsets, capacity)
    order = starts + K.argsort(low, offsets)
    return K.keep_live(K.gather(order, starts + K.argsort(K.gather(high, order), offsets)), offsets[-1], -1)


@keyed
def _permutation(draws: Draws, x: Ragged, *, depth: int) -> Ragged:
    chain = levels(x)[:depth]
    return rebuild(
        chain, gather_items(chain[-1].values, _shuffled(draws, chain), SizeResolver(draws.op), depth, within=True)
    )


def _depth(op: str, x: Ragged, axis: int | None) -> int:
    return len(levels(require_ragged(op, x))) if axis is None else ragged_member_axis(op, x, axis)


@takes_key
def permutation(key: Array, x: Ragged, /, axis: int | None = None) -> Ragged:
    """Shuffle each row on its own, along a ragged `axis`, by default the innermost. Items move whole.

    Examples:
        >>> shuffled = jrg.random.permutation(jax.random.key(0), jrg.arange([4, 2]))
        >>> jrg.sort(shuffled).tolist()
        [[0, 1, 2, 3], [0, 1]]
    """
    op = "random.permutation"
    return _permutation(key, x, op=op, depth=_depth(op, x, axis))


def _gumbel(draws: Draws, chain: list[Ragged], logits: Array) -> Array:
    return K.with_gumbel(logits, draws.words(chain, logits.shape))


def _checked_weights(op: str, weights: Array, offsets: Array) -> Array:
    weights = K.keep_live(
        lax.stop_gradient(weights).astype(dtypes.accumulator(dtypes.inexact(weights.dtype))), offsets[-1]
    )
    largest, least = K.reduce(weights, offsets, "max"), K.reduce(weights, offsets, "min")
    is_bad = (offsets[1:] > offsets[:-1]) & ~((least >= 0) & (largest > 0) & jnp.isfinite(largest))
    message = f"jragged.{op}: p must be finite, not negative and not all zero in any row, but row {{0}} is not."
    zero = checks.require(is_bad.any(), ValueError, message, is_bad, explain=checks.at_first)
    return weights + jnp.asarray(zero, weights.dtype)


def _with_replacement(draws: Draws, chain: list[Ragged], weights: Array | None, k: int) -> tuple[Array, Array]:
    offsets, lengths = chain[-1].offsets, jnp.diff(chain[-1].offsets)
    size = dtypes.static_int(draws.op, "nrows * k", len(lengths) * k)
    kept = K.prefix(jnp.where(lengths > 0, k, 0).astype(jnp.int32))
    result = [*chain[:-1], wrap(K.iota(size), kept)]
    if weights is None:
        return _integers(*draws.words(result, (size,)), 0, K.expand(lengths, kept, size), jnp.int32), kept
    # The pure-JAX scan on both kernel sets, because the draws depend on its rounding.
    sums = K.scan_from_heads(jnp.add, weights, K.head_flags(offsets, len(weights)))
    sums = K.scan(jnp.where(weights > 0, sums, 0), offsets, "max")
    totals = K.expand(K.reduce(sums, offsets, "max"), kept, size)
    return K.search(sums, offsets, totals * (1 - draws.uniform(result, (size,), sums.dtype)), kept, "left"), kept


def _without_replacement(draws: Draws, chain: list[Ragged], weights: Array | None, k: int) -> tuple[Array, Array]:
    offsets, capacity = chain[-1].offsets, chain[-1].capacity
    kept = K.prefix(jnp.minimum(jnp.diff(offsets), k))
    if weights is not None:
        return K.top(_gumbel(draws, chain, jnp.log(weights)), offsets, kept)[1], kept
    slot = K.copy_ranges([_shuffled(draws, chain)], offsets[:-1], kept, capacity)
    return slot - K.expand(offsets[:-1], kept, capacity), kept


@keyed
def _chosen_positions(draws: Draws, x: Ragged, p: Ragged | None, *, depth: int, k: int, replace: bool) -> Ragged:
    op, chain, weights = draws.op, levels(x)[:depth], None
    if p is not None:
        if len(levels(p)) != depth or numbers(op, p).ndim != 1:
            raise ValueError(f"jragged.{op}: p must have one weight an item, but has shape {p.shape} for {x.shape}.")
        shared, (_, weights) = share_rows(op, [x, p], depth)
        chain = [wrap(level.values, offsets) for level, offsets in zip(chain, shared, strict=True)]
        weights = _checked_weights(op, weights, shared[-1])
    draw = _with_replacement if replace else _without_replacement
    return rebuild(chain[:-1], wrap(*draw(draws, chain, weights, k)))


@takes_key
def choice(
    key: Array,
    x: Ragged,
    /,
    k: int,
    axis: int | None = None,
    *,
    replace: bool = True,
    p: Ragged | None = None,
    capacity: Capacity = None,
) -> Ragged:
    """Draw items from each row.

    Args:
        key: One key, or one a row.
        x: The rows. Items are drawn whole.
        k: How many to draw. With replacement an empty row gives none; without, a row gives `min(k, length)`.
        axis: The ragged axis, by default the innermost.
        replace: Whether an item can be drawn twice.
        p: A weight for each item; they need not add up to 1. Without replacement, items of weight 0 come last.
        capacity: The result's capacities, as in `take_along_axis`.

    Examples:
        >>> x = jrg.asarray([[1, 2, 3], [], [4]])
        >>> jrg.random.choice(jax.random.key(0), x, 2, replace=False).lengths.tolist()
        [2, 0, 1]
    """
    op = "random.choice"
    p = None if p is None else require_ragged(op, p, "p")
    depth, k = _depth(op, x, axis), dtypes.static_int(op, "k", k)
    positions = _chosen_positions(key, x, p, op=op, depth=depth, k=k, replace=bool(replace))
    return take_inside_rows(op, x, positions, depth, capacity)


@keyed
def _drawn(draws: Draws, logits: Ragged, *, axis: int) -> Any:
    values, chain = numbers(draws.op, logits), levels(logits)
    # The kernel takes a key for each of its own rows, which are not the outermost if the rows are nested.
    if axis == len(chain) and (draws.key.ndim == 1 or len(chain) == 1):
        return rebuild(chain[:-1], K.draw(values, chain[-1].offsets, draws.key).astype(int))
    return argmax(with_flat(logits, _gumbel(draws, chain, values)), axis)


@compiled
def _categorical(key: Array, logits: Ragged, *, op: str, axis: int) -> Any:
    axis = member_axis(op, logits, axis)
    require_innermost(op, logits, axis)
    return _drawn(key, logits, op=op, axis=axis)


@takes_key
def categorical(key: Array, logits: Ragged, /, axis: int = -1) -> Any:
    """Draw a position along `axis` with probabilities `softmax(logits)`. An empty row gives -1.

    Examples:
        >>> logits = jrg.asarray([[0.0, 100.0], [], [0.0]])
        >>> jrg.random.categorical(jax.random.key(0), logits).tolist()
        [1, -1, 0]
    """
    op = "random.categorical"
    return _categorical(key, require_ragged(op, logits, "logits"), op=op, axis=axis)
