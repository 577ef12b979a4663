"""Attention inside each row, in memory linear in the tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._core import dtypes
from jragged._core.kernel_sets import Spec
from jragged._kernels.kernel import Kernel, jvp_of, or_zeros
from jragged._kernels.moving.gather import gather
from jragged._kernels.slots import keep_live

NOISE_BITS = 24
"""A weight is dropped with the probability `threshold / 2**NOISE_BITS`."""


def _shapes(q: Spec, k: Spec, v: Spec, *_: Spec, **__: Any) -> tuple[Spec, Spec]:
    """The result, and a normaliser for each query and head: its peak score, and the log of its total below that.

    Their sum would lose the logarithm beside a large peak, and the derivatives' weights would not add up to 1. The peak
    counts as a constant, so the logarithm has all of the sum's derivative.
    """
    return Spec((*q.shape[:2], v.shape[2]), q.dtype), Spec((*q.shape[:2], 2), dtypes.accumulator(q.dtype))


def _backward_shapes(*operands: Spec, moving: tuple[int, ...], **_: Any) -> list[Spec]:
    return [*operands[2:5], *(operands[i] for i in moving)]


_attention = Kernel("attention", _shapes)
# The derivative by q, k, v and the constants that are `moving`, whose positions count from the last operand.
_forward = Kernel("attention_forward", _shapes)
_backward = Kernel("attention_backward", _backward_shapes)


def attention(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: Array,
    k_offsets: Array,
    *,
    scale: float,
    before: int | None,
    after: int | None,
    from_end: bool = False,
    max_length: int | None = None,
    index: Array | None = None,
    noise: Array | None = None,
    score_mod: Callable[..., Array] | None = None,
    constants: Sequence[Array] = (),
) -> Array:
    """Softmax attention on `[capacity, heads, dim]` arrays of one float dtype; `k` and `v` may have fewer heads.

    The query at position `p` sees the keys from `p - before` to `p + after` of its row, where None is no limit, and
    gives zeros if there are none.

    Args:
        q: Queries.
        k: Keys.
        v: Values.
        q_offsets: The rows of `q`.
        k_offsets: The rows of `k` and `v`.
        scale: The factor on the products.
        before: See above.
        after: See above.
        from_end: The last query has the position of the last key. Otherwise the first has that of the first.
        max_length: A bound on the rows of both sides, which the caller has checked.
        index: As long as `k`. The keys and values are then `k[index]` and `v[index]`.
        noise: `uint32[capacity, heads, 3]`, from which `dropout` tells the weights that are dropped.
        score_mod: A hashable `function(*constants, score, row, head, query_position, key_position)` on scalars.
        constants: Its first arguments.
    """
    # A limit that no row can reach is none.
    most = max(len(q), len(k))
    before = None if before is None or before >= (most if from_end else len(q)) else before
    after = None if after is None or after >= (most if from_end else len(k)) else after
    operands = [q, k, v, q_offsets, k_offsets, *(x for x in (index, noise) if x is not None), *constants]
    flags = {"from_end": from_end, "has_index": index is not None, "has_noise": noise is not None}
    flags["is_self"] = q_offsets is k_offsets and len(q) == len(k)
    params = {"scale": scale, "before": before, "after": after, "max_length": max_length, "score_mod": score_mod}
    return _attention.bind(*operands, **flags, **params)[0]


def dropout(pairs: Array, noise: Array, position: Array) -> Array:
    """`pairs`, dropped or scaled up, for the keys at `position`. `noise` ends in two random words and a threshold.

    The words come from Threefry, once for each query and head. Running it for each key too would cost as much as the
    attention, so the keys take two rounds of a multiplying hash. `attention.h` does the same.
    """
    bits = noise[..., 0] + position.astype(np.uint32) * np.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x21F0AAAD) + noise[..., 1]
    bits = (bits ^ (bits >> 15)) * np.uint32(0x735A2D97)
    gain = 2.0**NOISE_BITS / jnp.maximum(2.0**NOISE_BITS - noise[..., 2].astype(pairs.dtype), 1)
    return jnp.where(bits >> (32 - NOISE_BITS) >= noise[..., 2], pairs * gain, 0)


@_attention.defjvp
def _attention_jvp(primals: Sequence[Array], tangents: Sequence[Array | None], **params: Any) -> Any:
    def gathered(q: Array, k: Array, v: Array, q_offsets: Array, k_offsets: Array, index: Array, *rest: Array) -> Any:
        index = keep_live(index, k_offsets[-1], -1)
        k, v = gather(k, index), gather(v, index)
        return _attention.bind(q, k, v, q_offsets, k_offsets, *rest, **(params | {"has_index": False}))

    if params["has_index"]:
        return jvp_of(gathered, primals, tangents)
    results = _attention.bind(*primals, **params)
    dense_tangents = or_zeros(tangents[:3], primals[:3])
    moving = tuple(i for i in range(5 - len(primals), 0) if tangents[i] is not None)
    known = *primals[:3], *results, *primals[3:]
    return results, _forward.bind(*dense_tangents, *(tangents[i] for i in moving), *known, moving=moving, **params)


@_forward.deftranspose
def _forward_transpose(cotangents: Sequence[Array | None], *operands: Any, **params: Any) -> Any:
    known = operands[3 + len(params["moving"]) :]
    # Only a second derivative has a cotangent for the normalisers.
    moves_total = cotangents[1] is not None
    return dict(enumerate(_backward.bind(*or_zeros(cotangents, known[3:5]), *known, moves_total=moves_total, **params)))


@_backward.deftranspose
def _backward_transpose(cotangents: Sequence[Array | None], *operands: Any, moves_total: bool, **params: Any) -> Any:
    dense_tangents = or_zeros(cotangents, _backward_shapes(*operands, **params))
    return dict(enumerate(_forward.bind(*dense_tangents, *operands[2:], **params)))
