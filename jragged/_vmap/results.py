"""Turns the values that a row function gives into arrays and `Ragged`."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K
from jragged._core import dtypes
from jragged._ragged.broadcast import nest
from jragged._vmap import lookup, sizes
from jragged._vmap.batch import Batch, moved
from jragged._vmap.errors import NoRuleError
from jragged._vmap.values import TIDY, Value, stored


def _nested(batch: Batch, x: Value, pair_count: int | None) -> Any:
    """A `Ragged` with a ragged axis for each axis of `x` up to its last length axis."""
    axes = sizes.length_axes(x.shape)
    if len(axes) > 2:
        raise NoRuleError("it has three length axes")
    rows, live = K.iota(batch.nrows), jnp.ones(batch.nrows, bool)
    index: list[Array] = []
    levels, count, width = [], batch.nrows, 1
    for axis, size in enumerate(x.shape[: axes[-1] + 1]):
        if axis not in axes:
            width *= size
        elif axis == axes[0]:
            count = batch.slots(size).capacity
        elif pair_count is not None:
            count = pair_count
        else:
            count *= sizes.total_bound(size, dict.fromkeys(batch.lengths, batch.max_length or 0), 1)
        if count * width >= dtypes.MAX_SLOTS:
            raise OverflowError(
                f"jragged.vmap: a result of shape {x.shape} needs {count * width} slots. Work in batches."
            )
        levels.append(K.prefix(K.keep(live, K.gather(batch.counts(size), rows))))
        rows, *index = (K.expand(array, levels[-1], count * width) for array in (rows, *index))
        index.append(K.positions(levels[-1], count * width))
        live = K.iota(count * width) < levels[-1][-1]
    return nest(levels, lookup.read(batch, x, rows, dict(enumerate(index)), live))


def finish(batch: Batch, x: Value, fill: Any, pair_count: int | None) -> Any:
    """The result for all rows.

    Args:
        batch: The rows.
        x: The result for one.
        fill: What a dense result is for a skipped row.
        pair_count: For two length axes, the sum of the products of their sizes, if that is known.
    """
    axes = sizes.length_axes(x.shape)
    if not axes:
        data = stored(batch, x).data
        if batch.kept is None:
            return data
        return jnp.where(K.column(batch.kept, data), data, jnp.broadcast_to(jnp.asarray(fill, data.dtype), data.shape))
    if axes != [0]:
        return _nested(batch, x, pair_count)
    x, slots = stored(batch, x, 0), batch.slots(x.shape[0])
    data = jnp.squeeze(x.data, 1)
    return nest([slots.offsets], data if x.hint is TIDY else moved(lambda a: K.keep_live(a, slots.offsets[-1]), data))
