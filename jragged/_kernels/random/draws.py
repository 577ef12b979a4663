"""Random numbers that depend on an element's slot and its place in the item, and categorical draws from them."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.along.segments import per_row
from jragged._kernels.kernel import Kernel
from jragged._kernels.random.threefry import threefry


def random_words(key: Array, counts: Array, item: tuple[int, ...]) -> tuple[Array, Array]:
    """Two uint32 for each element of items that are numbered `counts`. `key` is two words, or two for each item."""
    slot = lax.expand_dims(counts.astype(jnp.uint32), range(1, 1 + len(item)))
    within = slots.iota(math.prod(item)).astype(jnp.uint32).reshape(1, *item)
    first, second = (slots.column(key[..., i], slot) if key.ndim == 2 else key[i] for i in (0, 1))
    return threefry(first, second, within, slot)


def as_uniform(words: tuple[Array, Array], dtype: Any) -> Array:
    """Floats in `[0, 1)`, with as many random bits as `dtype` has after the point."""
    high, low = words
    bits = jnp.finfo(dtype).nmant
    if bits <= 32:
        whole = ((high ^ low) >> np.uint32(32 - bits)).astype(jnp.int32)
        return (whole.astype(jnp.float32) * 2.0**-bits).astype(dtype)
    return high.astype(dtype) * 2.0**-32 + (low >> np.uint32(64 - bits)).astype(dtype) * 2.0**-bits


def with_gumbel(logits: Array, words: tuple[Array, Array]) -> Array:
    """`logits` plus Gumbel noise, whose largest entries are a draw without replacement."""
    wide = dtypes.accumulator(dtypes.inexact(logits.dtype))
    unit = jnp.maximum(as_uniform(words, wide), jnp.finfo(wide).tiny)
    return lax.stop_gradient(logits).astype(wide) - jnp.log(-jnp.log(unit))


_draw = Kernel("draw", lambda logits, offsets, key: per_row(logits, offsets, np.int32))


def draw(logits: Array, offsets: Array, key: Array) -> Array:
    """The int32 position in each row of the greatest of `with_gumbel`, or -1 in an empty row.

    `key` is two words, or two for each row.
    """
    return _draw(logits, offsets, key)
