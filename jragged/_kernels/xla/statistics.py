"""Definitions that relate each element to a statistic of its row."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jragged._kernels import slots
from jragged._kernels.draws import random_words, with_gumbel
from jragged._kernels.segments import argreduce, expand, positions, reduce
from jragged._kernels.softmax import widened
from jragged._kernels.xla.offsets import rounded_up


def with_row(values: Array, items: Array, offsets: Array, centers: Array | None = None, *, op: str) -> Array:
    if centers is not None:
        values = with_row(values, centers, offsets, op="subtract")
    pair = [
        slots.keep_live(x, offsets[-1], 1) for x in (values, expand(items, offsets, len(values), for_elementwise=True))
    ]
    if op.startswith("r"):
        op, pair = op.removeprefix("r"), pair[::-1]
    return slots.keep_live(getattr(jnp, op)(*pair), offsets[-1])


def centered(values: Array, centers: Array, offsets: Array, *, op: str) -> Array:
    gap = slots.keep_live(values, offsets[-1]).astype(centers.dtype) - expand(centers, offsets, len(values))
    return reduce(jnp.exp(gap) if op == "exp" else gap * gap, offsets, "sum")


def softmax(values: Array, offsets: Array, *, log: bool) -> Array:
    wide = widened(values, offsets)
    gap = wide - expand(reduce(wide, offsets, "max"), offsets, len(values))
    total = reduce(jnp.exp(gap), offsets, "sum")
    if log:
        result = gap - expand(jnp.log(total), offsets, len(values))
    else:
        result = jnp.exp(gap) / expand(total, offsets, len(values))
    return slots.keep_live(result, offsets[-1]).astype(values.dtype)


def softmax_slope(tangent: Array, weights: Array, offsets: Array) -> Array:
    t, w = widened(tangent, offsets), widened(weights, offsets)
    return (w * (t - expand(reduce(w * t, offsets, "sum"), offsets, len(t)))).astype(tangent.dtype)


def draw(logits: Array, offsets: Array, key: Array) -> Array:
    logits = rounded_up(logits)
    counts = slots.iota(len(logits))
    if key.ndim == 2:
        key, counts = expand(key, offsets, len(logits)), positions(offsets, len(logits))
    return argreduce(with_gumbel(logits, random_words(key, counts, logits.shape[1:])), offsets, "max")
