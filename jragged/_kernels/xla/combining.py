"""What scans and folds share: functions that combine items, which are pytrees."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._core import lowering
from jragged._kernels import slots

Combine = Callable[[Any, Any], Any]

Join = Callable[[Array, Any, Any], Any]
"""`join(flags, earlier, later)` is the two combined where flagged, and `later` elsewhere."""

Read = Callable[[Array], Any]
"""Gives the items in an array of slots. XLA fuses it into whatever combines them."""

Fold = Callable[[Read, int, Array, Combine, Any], Any]
"""`fold(read, capacity, offsets, combine, identity)` combines each row's items by a commutative function."""

COMBINE: dict[str, Combine] = {"sum": jnp.add, "prod": jnp.multiply, "max": jnp.maximum, "min": jnp.minimum}


def choose(flags: Array, chosen: Any, other: Any) -> Any:
    """`where` on pytrees whose leading axes are those of `flags`."""
    return jax.tree.map(lambda a, b: jnp.where(slots.column(flags, a), a, b), chosen, other)


def joining(combine: Combine, ndim: int) -> Join:
    """The `Join` of a function of two single items, for flags with `ndim` axes."""
    # Under `jit` it is traced once for each shape, however many steps call it.
    mapped = jax.jit(lowering.vmap_leading(combine, ndim), inline=True)

    def join(flags: Array, earlier: Any, later: Any) -> Any:
        # Where the result is unused, another row's item must not enter: its NaN would reach this row's gradient.
        return choose(flags, mapped(choose(flags, earlier, lax.stop_gradient(later)), later), later)

    return join
