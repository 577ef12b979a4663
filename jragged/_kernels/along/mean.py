"""Each row's mean, which is a sum and a division unless the chosen kernel set does both at once."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jragged._core import dtypes, kernel_sets
from jragged._core.options import current
from jragged._kernels import slots
from jragged._kernels.along.segments import per_row, reduce
from jragged._kernels.kernel import Kernel

_mean = Kernel("mean", lambda values, fill, offsets, dtype: per_row(values, offsets, dtype))


def from_sum(values: Array, fill: ArrayLike, offsets: Array, *, dtype: np.dtype) -> Array:
    """The definition."""
    total = reduce(values, offsets, "sum", dtypes.accumulator(dtypes.inexact(dtype)))
    lengths = slots.column(jnp.diff(offsets), total)
    # Divide by at least 1: where() hides 0/0 from the value, not the gradient.
    quotient = total / jnp.maximum(lengths, 1).astype(total.dtype)
    return jnp.where(lengths > 0, quotient, jnp.full_like(quotient, fill)).astype(dtype)


def mean(values: Array, offsets: Array, fill: ArrayLike, dtype: DTypeLike) -> Array:
    """Each row's mean in `dtype`, and `fill` for an empty row: `[nrows, *item]`.

    The kernel is bound only for a set that has a form of its own, where it saves a pass over the rows. Otherwise the
    two steps stay in sight of the fuser and of eager calls, which have rules for both.
    """
    chosen = current().kernels
    has_own_form = chosen != kernel_sets.DEFINITIONS and "mean" in kernel_sets.SETS[chosen].table
    if has_own_form and np.ndim(fill) == 0 and jnp.issubdtype(dtype, jnp.floating):
        return _mean(values, jnp.asarray(fill, dtypes.accumulator(dtype)), offsets, dtype=np.dtype(dtype))
    return from_sum(values, fill, offsets, dtype=np.dtype(dtype))
