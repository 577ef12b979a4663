"""Runs each row by one of several functions, in bundles of rows that share theirs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._core.keys import moved
from jragged._core.lowering import varying


def in_bundles(
    branches: Sequence[Callable[..., Any]], branch: Array, load: Callable[[Array], Any], most: int
) -> list[Array]:
    """For each row, the results of its `branch`, or zeros if that is -1.

    A branch takes flags for the real rows of a bundle, and what `load(rows)` gives for those rows. A bundle has
    at `most` so many.
    """
    nrows = len(branch)
    size = max(min(nrows // (2 * len(branches)), most), 1)
    order, bounds = K.group(branch, len(branches))
    bundles = K.prefix(-(-jnp.diff(bounds) // size))
    total = min(nrows // size + len(branches), nrows)
    which = K.row_ids(bundles, total)
    first = K.gather(bounds, which) + (K.iota(total) - K.gather(bundles, which)) * size
    places = first[:, None] + K.iota(size)[None]
    is_real = places < K.gather(bounds, which + 1)[:, None]
    rows = K.gather(order, jnp.where(is_real, places, first[:, None]))  # A bundle is filled up with its first row.
    operands = is_real, load(rows)
    types = jax.eval_shape(branches[0], *jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), operands))

    def nothing(is_real: Array, _: Any) -> list[Array]:
        return varying([jnp.zeros(x.shape, x.dtype) for x in types], is_real)

    # Without remat, a gradient would save the values of every branch at every step.
    found = lax.map(jax.checkpoint(lambda step: lax.switch(step[0], [*branches, nothing], *step[1])), (which, operands))
    sources = K.scatter_add(K.iota(rows.size) + 1, jnp.where(is_real, rows, -1).ravel(), nrows, unique=True) - 1
    return [moved(lambda a: K.gather(lax.collapse(a, 0, 2), sources, unique=True), x) for x in found]
