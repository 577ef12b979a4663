"""JAX's splash attention and ragged product, for TPUs.

Splash's constructors read a mask that is static, or as large as the square of the capacity. So its tables of the blocks
to visit are made here, from the rows, with two classes that its modules do not export.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._kernels import slots
from jragged._kernels.layers.pairs import Band
from jragged._kernels.tuned.attention import TPU_BLOCK, Layout

DTYPES = ("bfloat16",)
_LANES = 128


def why_missing() -> str | None:
    """These kernels come with JAX."""
    return None


def _in_band(band: Band, level: Array, slot: Array) -> Array:
    limits = [(band.before, level - slot), (band.after, slot - level)]
    return functools.reduce(operator.and_, [gap <= limit for limit, gap in limits if limit is not None])


def _visits(begin: Array, end: Array, width: int) -> tuple[Array, Array]:
    """For blocks that each visit those from `begin` to `end`: at each step, the one to hold and whether to use it."""
    visited = begin[:, None] + slots.iota(width)
    # A step that holds the same block as the last fetches nothing.
    return jnp.minimum(visited, jnp.maximum(end - 1, 0)[:, None]), (visited < end[:, None]).astype(jnp.int32)


def _splash(q: Array, k: Array, v: Array, layout: Layout, scale: float, *, save_residuals: bool) -> Any:
    from jax.experimental.pallas.ops.tpu.splash_attention import (
        splash_attention_kernel as splash,
        splash_attention_mask_info as tables,
    )

    q_block, k_block = (min(TPU_BLOCK, math.ceil(len(x) / _LANES) * _LANES) for x in (q, k))

    def in_blocks(array: Array, block: int, **options: Any) -> Array:
        return jnp.pad(array, [(0, -len(array) % block), *[(0, 0)] * (array.ndim - 1)], **options)

    first, stop, level = (in_blocks(x, q_block, mode="edge") for x in (layout.first, layout.stop, layout.level))
    q_blocks, k_blocks = len(first) // q_block, math.ceil(len(k) / k_block)
    # Each block of queries visits at least one of the keys, or it would divide by zero.
    begin = jnp.minimum(first[::q_block] // k_block, k_blocks - 1)
    end = jnp.maximum(-(-stop[q_block - 1 :: q_block] // k_block), begin + 1)
    most = math.inf if layout.reach is None else 1 + sum(math.ceil(side / k_block) for side in layout.reach)
    by_query = _visits(begin, end, int(min(most, k_blocks)))
    each = slots.iota(k_blocks)[:, None]
    by_key = _visits((end <= each).sum(1), (begin <= each).sum(1), int(min(most, q_blocks)))

    has_band = layout.band[:2] != (None, None)
    sequence: Any = level if has_band else None
    forward, backward = (
        tables.MaskInfo(held[None], None, used[None], None, sequence)
        for held, used in (by_query, [x.T for x in by_key])
    )
    kernel = splash.SplashAttentionKernel(
        forward,
        forward,
        backward,
        block_sizes=splash.BlockSizes(q_block, k_block, k_block, q_block, k_block, k_block, q_block, k_block),
        is_mqa=False,
        save_residuals=save_residuals,
        mask_value=splash.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=None,
        mask_function=functools.partial(_in_band, layout.band) if has_band else None,
        interpret=False,
    )
    scaled = (q.astype(jnp.float32) * scale).astype(q.dtype)
    arrays = (in_blocks(x, block).swapaxes(0, 1) for x, block in ((scaled, q_block), (k, k_block), (v, k_block)))
    rows = (
        in_blocks(x, block, constant_values=-1) for x, block in ((layout.q_rows, q_block), (layout.k_rows, k_block))
    )
    return jax.tree.map(lambda x: x.swapaxes(0, 1)[: len(q)], kernel(*arrays, splash.SegmentIds(*rows)))


def attention(q: Array, k: Array, v: Array, layout: Layout, scale: float) -> tuple[Array, Array]:
    """The result and the normalisers, of which splash gives only the sum."""
    result, (log_total,) = _splash(q, k, v, layout, scale, save_residuals=True)
    return result, jnp.stack([log_total, jnp.zeros_like(log_total)], axis=-1)


def attention_gradient(q: Array, k: Array, v: Array, d_result: Array, layout: Layout, scale: float) -> list[Array]:
    """The cotangents of `q`, `k` and `v`."""
    return list(
        jax.vjp(functools.partial(_splash, layout=layout, scale=scale, save_residuals=False), q, k, v)[1](d_result)
    )


def ragged_dot(left: Array, right: Array, lengths: Array, dimensions: lax.RaggedDotDimensionNumbers) -> Array:
    """`lax.ragged_dot_general`, with sums in float32."""
    product = lax.ragged_dot_general(left, right, lengths, dimensions, preferred_element_type=jnp.float32)
    return product.astype(left.dtype)
