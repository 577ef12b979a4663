"""Between a length axis that has a static bound, and a dense axis of that size."""

from __future__ import annotations

import math

from jax import Array, lax

from jragged._core.jax_internals import dimensions
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.lookup import grid_over
from jragged._vmap.interpreter.values import Type, Value, local, positions
from jragged._vmap.sizes import Size, is_length, replaced


def bound_of(size: Size) -> int | None:
    """The most that `size` can be, if its form shows that, as `min(n, 3)` does."""
    most = dimensions.bounds(size)[1] if is_length(size) else size
    return None if math.isinf(most) else int(most)


def widened(batch: Batch, x: Value, axis: int, bound: int) -> Value:
    """`x` with `bound` items on `axis`, of which those that it lacks are zero."""
    grid, index = grid_over(batch, x, replaced(x.shape, axis, bound), [axis])
    return grid.read(x, index)[0]


def narrowed(batch: Batch, x: Value, axis: int, size: Size) -> Value:
    """The first `size` items on the dense `axis` of `x`. It may then have two length axes."""
    shape = replaced(x.shape, axis, size)
    if not x.axes or not is_length(size):
        grid, index = grid_over(batch, x, shape, [axis])
        return grid.read(x, index)[0]

    def item(array: Array, position: Array) -> list[Array]:
        return [lax.dynamic_slice_in_dim(array, position.reshape(()), 1, axis)]

    return local(batch, item, [x, positions(batch, shape, axis)], [Type(shape, x.dtype)])[0]
