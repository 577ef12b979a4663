"""Counting elements into bins."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Axis, Ragged, is_ragged
from jragged._array.structure import numbers, require_ragged
from jragged._checks import checks
from jragged._core import dtypes
from jragged._ops import exact
from jragged._ops.reducing.axes import Formula, reduce


def _bins(values: Array, edges: Array, live: Array) -> Array:
    """The bin of each element, from -1 to the number of bins. The last bin is closed."""
    bins = edges.shape[0] - 1
    values, edges, rest = exact.promote_exactly(values, edges)
    count = jnp.int32(bins + 1)
    is_last = values == edges[-1]
    if rest is not None:
        # The edges are now in the dtype of the elements. One that was just past its new place moves up to the next.
        if dtypes.is_inexact(edges.dtype):
            is_topmost = jnp.zeros(edges.shape, bool)
            following = jnp.nextafter(edges, jnp.full_like(edges, jnp.inf))
        else:
            is_topmost = edges == dtypes.identity("min", edges.dtype)
            following = edges + 1
        count -= ((rest > 0) & is_topmost).sum(dtype=jnp.int32)
        edges = jnp.where((rest > 0) & ~is_topmost, following, edges)
        is_last &= rest[-1] == 0
    place = K.search(edges, K.iota(2) * count, values, live, "right")
    return jnp.where(is_last, bins, place) - 1


def _counts(values: Array, offsets: Array, edges: Array, weights: Array | None = None) -> Array:
    dtypes.require_real("histogram", values, edges)
    dtype = dtypes.inexact(jnp.result_type(values, edges, *([] if weights is None else [weights])))
    nrows, width, bins = offsets.shape[0] - 1, math.prod(values.shape[1:]), edges.shape[0] - 1
    size = dtypes.static_int("histogram", "the number of counts", nrows * width * bins)
    message = "jragged.histogram: edges must never decrease, but edges[{0}] is followed by a smaller one. Sort them."
    falls = ~(edges[1:] >= edges[:-1])
    zero = checks.require(falls.any(), ValueError, message, falls, explain=checks.at_first)
    values = values.reshape(values.shape[0], width)
    place = _bins(values, edges, K.iota(2) * offsets[-1]) + zero
    first = (K.row_ids(offsets, values.shape[0])[:, None] * width + K.iota(width)[None]) * bins
    cells = K.keep_live(jnp.where((place >= 0) & (place < bins), first + place, -1), offsets[-1], -1).ravel()
    if weights is None:
        counter = np.float32 if values.shape[0] <= 2**24 else np.int32  # It must be exact, and a cast costs a pass.
        return K.scatter_add(jnp.ones_like(cells, counter), cells, size).astype(dtype)
    order, bounds = K.group(cells, size)  # A bin's weights are then summed in blocks.
    return K.reduce(K.gather(weights.astype(dtype).ravel(), order, unique=True), bounds, "sum")


def _rows(values: Any, offsets: Array, edges: Array) -> Array:
    values, weights = values.values() if isinstance(values, dict) else (values, None)
    counts = _counts(values, offsets, edges, weights)
    return lax.reshape(counts, (offsets.shape[0] - 1, *values.shape[1:], edges.shape[0] - 1))


_HISTOGRAM = Formula(_rows, takes_second=True)


def histogram(
    x: Ragged,
    edges: ArrayLike,
    /,
    *,
    axis: Axis = None,
    weights: Ragged | ArrayLike | None = None,
    max_length: int | None = None,
) -> Any:
    """How many elements fall in each bin, as floats: `[jnp.histogram(row, edges)[0] for row in x]` for `axis=1`.

    Args:
        x: The rows.
        edges: The bins' edges, in order. A bin holds its left edge, and the last its right one too. Elements outside
            them, and NaN, are not counted.
        axis: The axes to count over, or None for all. The bins are a new last axis.
        weights: What each element counts for. It broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.

    Examples:
        >>> jrg.histogram(jrg.asarray([[0.1, 0.6, 0.7], [], [0.2]]), [0, 0.5, 1], axis=1).tolist()
        [[1.0, 2.0], [0.0, 0.0], [1.0, 0.0]]
    """
    op = "histogram"
    bounds = dtypes.as_operand(op, edges)
    if is_ragged(bounds) or jnp.ndim(bounds) != 1 or len(bounds) < 2:
        raise ValueError(
            f"jragged.{op}: edges must be a vector of two or more numbers. For n equal bins, pass "
            "jnp.linspace(x.min(), x.max(), n + 1)."
        )
    bounds = dtypes.beside_integers(op, bounds, numbers(op, require_ragged(op, x)).dtype)
    return reduce(op, _HISTOGRAM, x, axis, False, max_length, bounds, second=weights)
