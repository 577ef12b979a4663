"""Between a length axis that has a static bound, and a dense axis of that size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jragged._core.jax_internals import dimensions
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.lookup import grid_over
from jragged._vmap.interpreter.values import Type, Value, local, positions, slots_of
from jragged._vmap.sizes import Size, is_length, replaced


def bound_of(size: Size) -> int | None:
    """The most that `size` can be, if its form shows that, as `min(n, 3)` does."""
    most = dimensions.bounds(size)[1] if is_length(size) else size
    return None if math.isinf(most) else int(most)


def widened(batch: Batch, x: Value, axis: int, bound: int) -> Value:
    """`x` with `bound` items on `axis`, of which those that it lacks are zero."""
    if x.is_pairwise and x.data.widened:
        return x.data.widened(axis, bound)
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


def _parts_along(x: Value, axis: int) -> Iterator[tuple[Value, Any]]:
    """The operands of a value with two length axes, each with its own axis that becomes `axis`, if it has one."""
    for part, to in zip(x.data.operands, x.data.maps, strict=True):
        yield part, next((own for own in part.axes if to[own] == axis), None)


class Stepwise:
    """Values that a loop reads one position at a time, along their first axis.

    Read from its buffer inside the loop, an item would have a gradient as large as that buffer in each step.

    Attributes:
        tables: All that the values store along that axis, as `[steps, slots, ...]`.
    """

    def __init__(self, batch: Batch, xs: Sequence[Value], steps: int) -> None:
        self._xs = xs
        self._dense: dict[tuple[Value, int], Value] = {}
        queue = [(x, 0) for x in xs if 0 in x.axes]
        for x, axis in queue:
            if x.is_pairwise and not x.data.widened:
                queue += [part for part in _parts_along(x, axis) if part[1] is not None and part not in queue]
            else:
                self._dense[x, axis] = widened(batch, x, axis, steps)
        self.tables = [jnp.moveaxis(x.data, 1 + axis, 0) for (_, axis), x in self._dense.items()]

    def at(self, batch: Batch, entries: Sequence[Array]) -> list[Value]:
        """The values with size 1 on that axis, given the entry of each table for one position."""
        done = {
            (x, axis): Value(jnp.expand_dims(entry, 1 + axis), replaced(x.shape, axis, 1), True, dense.axes)
            for ((x, axis), dense), entry in zip(self._dense.items(), entries, strict=True)
        }

        def gated(x: Value) -> Value:
            """A row that has ended is given zeros, and no NaN from those may reach a gradient."""
            return Value(slots_of(batch, x).gated(x.data), x.shape, True, x.axes) if x.mapped else x

        def cut(x: Value, axis: int) -> Value:
            result = Type(replaced(x.shape, axis, 1), x.dtype)
            if axis not in x.axes:
                return Value(x.data, result.shape, x.mapped, x.axes)
            if (x, axis) not in done:
                function, _, maps, linear, *_ = x.data
                parts = [gated(part if own is None else cut(part, own)) for part, own in _parts_along(x, axis)]
                [done[x, axis]] = local(batch, lambda *xs: [function(*xs)], parts, [result], maps, linear=linear)
            return done[x, axis]

        return [cut(x, 0) for x in self._xs]
