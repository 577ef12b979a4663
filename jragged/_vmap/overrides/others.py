"""Overrides for indexing where the row's tracer does not see it, and for the number of rows."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jragged._core.jax_internals import tracing as jax_tracing
from jragged._vmap.overrides.registry import overrides
from jragged._vmap.tracing import indexing
from jragged._vmap.tracing.lengths import has_length

overrides(jax_tracing.get_item, lambda x: has_length(x) or indexing.is_mask(x), fails_in=jax_tracing.INDEX_PARSERS)(
    indexing.get_item
)


@overrides(jax_tracing.key_as_tuple, fails_in=())
def _key_as_tuple(key: Any) -> Any:
    return indexing.with_arrays(jax_tracing.key_as_tuple(key))


_psum = lax.psum


@overrides(lax.psum, lambda x: True)
def _count(x: Any, axis_name: Any, **options: Any) -> Any:
    """JAX multiplies a constant by the size of the axis, as `pmean` needs. Where rows are skipped, that is no int."""

    def traced(leaf: Any) -> Any:
        return leaf if isinstance(leaf, jax.core.Tracer) else jnp.add(leaf, 0)

    return _psum(jax.tree.map(traced, x), axis_name, **options)
