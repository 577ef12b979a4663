"""The sum over an outer ragged axis, which lays rows over one another, aligned at their starts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jragged._core.kernel_sets import Spec
from jragged._kernels import slots
from jragged._kernels.along.segments import expand
from jragged._kernels.kernel import Kernel
from jragged._kernels.moving.copy import copy_ranges

_overlay_sum = Kernel("overlay_sum", lambda values, offsets, groups, kept: values)
_overlay_sum.deflinear(0)


def overlay_sum(values: Array, offsets: Array, groups: Array, kept: Array) -> Array:
    """For each group of rows, the sum of their first items, that of their second items, and so on.

    Args:
        values: The items. They are summed as `reduce` sums them.
        offsets: Their rows.
        groups: Offsets that group those rows.
        kept: The rows of the result, each as long as the longest row of its group. Spare slots get zeros.
    """
    return _overlay_sum(values, offsets, groups, kept)


@_overlay_sum.deftranspose
def _transpose(cotangents: Sequence[Array], values: Spec, offsets: Array, groups: Array, kept: Array) -> Any:
    """Each row gets a copy of the start of its group's row."""
    counts = slots.keep_live(jnp.diff(offsets), groups[-1])
    starts = expand(kept[:-1], groups, counts.shape[0])
    return {0: copy_ranges(cotangents, starts, offsets, values.shape[0], counts=counts)}
