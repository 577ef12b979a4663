"""Definitions that relate each element to a statistic of its row."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.along.segments import argreduce, expand, positions, reduce
from jragged._kernels.along.softmax import widened
from jragged._kernels.random.draws import random_words, with_gumbel
from jragged._kernels.xla.folds import fold
from jragged._kernels.xla.offsets import rounded_up


def with_row(values: Array, items: Array, offsets: Array, *, op: str) -> Array:
    pair = [
        slots.keep_live(x, offsets[-1], 1) for x in (values, expand(items, offsets, len(values), for_elementwise=True))
    ]
    if op.startswith("r"):
        op, pair = op.removeprefix("r"), pair[::-1]
    return slots.keep_live(getattr(jnp, op)(*pair), offsets[-1])


def centered(values: Array, centers: Array, offsets: Array, *, op: str) -> Array:
    gap = slots.keep_live(values, offsets[-1]).astype(centers.dtype) - expand(centers, offsets, len(values))
    return reduce(jnp.exp(gap) if op == "exp" else gap * gap, offsets, "sum")


def _normalised(gap: Array, total: Array, offsets: Array, log: bool) -> Array:
    totals = expand(jnp.log(total) if log else total, offsets, len(gap))
    return slots.keep_live(gap - totals if log else jnp.exp(gap) / totals, offsets[-1])


def softmax(values: Array, offsets: Array, *, log: bool) -> Array:
    wide = widened(values, offsets)
    gap = wide - expand(reduce(wide, offsets, "max"), offsets, len(values))
    total = reduce(jnp.exp(gap), offsets, "sum")
    return _normalised(gap, total, offsets, log).astype(values.dtype)


def softmax_jvp(tangent: Array, weights: Array, offsets: Array) -> Array:
    t, w = widened(tangent, offsets), widened(weights, offsets)
    return (w * (t - expand(reduce(w * t, offsets, "sum"), offsets, len(t)))).astype(tangent.dtype)


def draw(logits: Array, offsets: Array, key: Array) -> Array:
    logits = rounded_up(logits)
    counts = slots.iota(len(logits))
    if key.ndim == 2:
        key, counts = expand(key, offsets, len(logits)), positions(offsets, len(logits))
    return argreduce(with_gumbel(logits, random_words(key, counts, logits.shape[1:])), offsets, "max")


def softmax_in_one_fold(values: Array, offsets: Array, *, log: bool) -> Array:
    """Finds each row's peak and total together: more exponentials, but one pass and a dozen launches less."""
    wide = dtypes.accumulator(values.dtype)

    def combine(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        peak = jnp.maximum(left[0], right[0])
        # A part that holds the peak is not scaled, so that two empty parts do not give -inf - -inf.
        return peak, jnp.add(*(total * jnp.where(own == peak, 1, jnp.exp(own - peak)) for own, total in (left, right)))

    def read(slot: Array) -> tuple[Array, Array]:
        items = slots.pick(values, slot).astype(wide)
        return items, jnp.ones_like(items)

    peak, total = fold(read, len(values), offsets, combine, (jnp.array(-jnp.inf, wide), jnp.zeros((), wide)))
    total = jnp.where(jnp.isfinite(peak), total, jnp.nan)
    gap = values.astype(wide) - expand(peak, offsets, len(values))
    return _normalised(gap, total, offsets, log).astype(values.dtype)
