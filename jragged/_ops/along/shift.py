"""Moving items along their rows."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp

from jragged import _kernels as K
from jragged._array import Fill, Ragged, is_ragged, levels, wrap
from jragged._array.structure import (
    as_fills,
    at_axis,
    map_filling,
    ragged_member_axis,
    require_ragged,
)
from jragged._core import dtypes
from jragged._dispatch.sizing import SizeResolver
from jragged._dispatch.stacks import rowwise
from jragged._ops.items import move_items


@rowwise
def _shift(x: Ragged, fill: Any, *, op: str, depth: int, n: int) -> Ragged:
    def inside(level: Ragged, _: Any) -> Ragged:
        offsets, capacity = level.offsets, level.capacity
        by = max(-capacity, min(-n, capacity))
        move = functools.partial(K.shift, old=offsets, new=offsets, capacity=capacity, by=by)
        [values] = move_items(level.values, lambda array: [move(array)], SizeResolver(op), depth, within=True)
        is_moved = move(jnp.ones(capacity, bool))

        def filled(field: Any, number: Any) -> Any:
            if is_ragged(field):
                return field
            if number is None and not dtypes.is_inexact(field.dtype):
                raise ValueError(f"jragged.{op}: {field.dtype} cannot hold NaN. Pass fill_value=, or use floats.")
            return K.keep(is_moved, field, jnp.nan if number is None else number)

        return wrap(map_filling(filled, values, fill), offsets)

    return at_axis(x, depth, inside)


def shift(x: Ragged, /, n: int = 1, axis: int | None = None, *, fill_value: Fill | None = None) -> Ragged:
    """Move items `n` places later in their rows, or earlier if `n` is negative. Rows keep their lengths.

    Args:
        x: The rows. Records and inner rows move whole.
        n: How far.
        axis: The ragged axis, by default the innermost.
        fill_value: What the places left free get, by default NaN. Integers need one. An inner row there is empty.

    Examples:
        >>> jrg.shift(jrg.asarray([[1.0, 2.0, 3.0], [], [4.0]]), 1).tolist()
        [[nan, 1.0, 2.0], [], [nan]]
    """
    op = "shift"
    depth = len(levels(require_ragged(op, x))) if axis is None else ragged_member_axis(op, x, axis)
    return _shift(x, as_fills(op, fill_value, x.dtype), op=op, depth=depth, n=dtypes.static_int(op, "n", n, None))
