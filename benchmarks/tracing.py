"""The time to trace a two-layer transformer under `jragged.vmap`, beside the same model padded and masked.

Run it as `python -m benchmarks.tracing`. Each round has a new width, so that neither side finds a trace in a cache.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

import jragged as jrg

ROWS, LONGEST, CAPACITY = 64, 256, 8192


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        width = x.shape[-1]
        for _ in range(2):
            x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=mask)
            x = x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))
        return nn.LayerNorm()(x)


def _seconds_to_trace(function: Callable[..., Any], *operands: Any) -> float:
    start = time.perf_counter()
    jax.jit(function).trace(*operands)
    return time.perf_counter() - start


def _one_round(width: int) -> tuple[float, float]:
    model = Transformer()
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((5, width)))

    def ragged(params: Any, x: jrg.Ragged) -> Any:
        return jrg.vmap(lambda row: model.apply(params, row))(x)

    def padded(params: Any, rows: Array, masks: Array) -> Any:
        return jax.vmap(lambda row, mask: model.apply(params, row, mask[None, None]))(rows, masks)

    x = jrg.from_lengths(jnp.zeros((CAPACITY, width)), jnp.full(ROWS, CAPACITY // ROWS))
    rows = jax.ShapeDtypeStruct((ROWS, LONGEST, width), jnp.float32)
    masks = jax.ShapeDtypeStruct((ROWS, LONGEST), bool)
    return _seconds_to_trace(ragged, params, x), _seconds_to_trace(padded, params, rows, masks)


if __name__ == "__main__":
    ours, theirs = map(min, zip(*map(_one_round, range(32, 256, 32)), strict=True))
    print(f"jragged.vmap {ours:.3f} s, padded {theirs:.3f} s: {ours / theirs:.1f} times as long")
