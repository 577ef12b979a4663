"""Attention inside each row, in memory linear in the tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._kernels.pairs import reduce_pairs
from jragged._kernels.primitive import Kernel, Spec
from jragged._kernels.xla import slots
from jragged._kernels.xla.sweep import Tile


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


def _attention_xla(q: Array, k: Array, v: Array, *offsets: Array, scale: float, before: int, after: int) -> Any:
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


def _forward_xla(dq: Array, dk: Array, dv: Array, *known: Array, scale: float, before: int, after: int) -> Any:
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


def _backward_xla(d_result: Array, d_log_total: Array, *known: Array, **params: Any) -> Any:
    pull = jax.vjp(lambda *slopes: _forward_xla(*slopes, *known, **params), *map(jnp.zeros_like, known[:3]))[1]
    return pull((d_result, d_log_total))


def _shapes(q: Spec, k: Spec, v: Spec, *_: Spec, **__: Any) -> tuple[Spec, Spec]:
    return Spec((*q.shape[:2], v.shape[2]), q.dtype), Spec(q.shape[:2], dtypes.accumulator(q.dtype))


def _is_float32(first: Spec, *_: Spec, **__: Any) -> bool:
    return dtypes.accumulator(first.dtype) == jnp.float32


_attention = Kernel("attention", _attention_xla, _shapes, native=_is_float32)
_forward = Kernel("attention_forward", _forward_xla, _shapes)
_backward = Kernel("attention_backward", _backward_xla, lambda *operands, **_: operands[2:5], native=_is_float32)


def attention(
    q: Array, k: Array, v: Array, q_offsets: Array, k_offsets: Array, *, scale: float, before: int, after: int
) -> Array:
    """Softmax attention on `[capacity, heads, dim]` arrays of one float dtype; `k` and `v` may have fewer heads.

    The query at position `p` sees the keys from `p - before` to `p + after` of its row, and gives zeros if there are
    none.
    """
    before, after = min(before, len(q)), min(after, len(k))
    return _attention.bind(q, k, v, q_offsets, k_offsets, scale=scale, before=before, after=after)[0]


@_attention.defjvp
def _attention_jvp(primals: Sequence[Array], tangents: Sequence[Array | None], **params: Any) -> Any:
    results = _attention.bind(*primals, **params)
    slopes = [jnp.zeros_like(x) if t is None else t for x, t in zip(primals[:3], tangents, strict=False)]
    return results, _forward.bind(*slopes, *primals[:3], *results, *primals[3:], **params)


@_forward.deftranspose
def _forward_transpose(cotangents: Sequence[Array], *operands: Any, **params: Any) -> Any:
    return dict(enumerate(_backward.bind(*cotangents, *operands[3:], **params)))


@_backward.deftranspose
def _backward_transpose(cotangents: Sequence[Array], *operands: Any, **params: Any) -> Any:
    return dict(enumerate(_forward.bind(*cotangents, *operands[2:], **params)))
