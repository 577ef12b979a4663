"""Attention inside each row, in memory linear in the tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._core.kernel_sets import Spec
from jragged._kernels.kernel import Kernel


def _shapes(q: Spec, k: Spec, v: Spec, *_: Spec, **__: Any) -> tuple[Spec, Spec]:
    return Spec((*q.shape[:2], v.shape[2]), q.dtype), Spec(q.shape[:2], dtypes.accumulator(q.dtype))


_attention = Kernel("attention", _shapes)
_forward = Kernel("attention_forward", _shapes)
_backward = Kernel("attention_backward", lambda *operands, **_: operands[2:5])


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
    max_length: int | None = None,
) -> Array:
    """Softmax attention on `[capacity, heads, dim]` arrays of one float dtype; `k` and `v` may have fewer heads.

    The query at position `p` sees the keys from `p - before` to `p + after` of its row, where None is no limit, and
    gives zeros if there are none. `max_length` is a bound on the rows of both, which the caller has checked.
    """
    # A limit that no row can reach is none.
    before = None if before is None or before >= len(q) else before
    after = None if after is None or after >= len(k) else after
    params = {"scale": scale, "before": before, "after": after, "max_length": max_length}
    return _attention.bind(q, k, v, q_offsets, k_offsets, **params)[0]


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
