"""Arrays of PRNG keys as items. Kernels take numbers, so they move the keys' bits."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def moved(function: Callable[[Array], Array], array: Array) -> Array:
    """`function(array)` for a function that only moves items along the first axis. They may be PRNG keys."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(function(jax.random.key_data(array)), impl=jax.random.key_impl(array))
    return function(array)
