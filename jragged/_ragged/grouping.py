"""Turns a reduction over any supported axes into one over the rows of a buffer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._core import dtypes
from jragged._ragged.array import Axis, Ragged, levels, stack_ndim
from jragged._ragged.dispatch import compiled
from jragged._ragged.items import as_one
from jragged._ragged.max_length import max_lengths, require_length
from jragged._ragged.structure import (
    axis_index,
    live_count,
    map_buffer,
    map_stack,
    numbers,
    rebuild,
    require_ragged,
    through,
)


class Formula(NamedTuple):
    """One reduction, in two forms that take the same further operands and options.

    Attributes:
        rows: `rows(values, offsets, ...)` reduces each row of a buffer.
        dense: `dense(array, axis, keepdims, where, ...)` reduces axes of an array.
        masks: Whether `dense` takes a `where` other than None. Sharded stacks are then reduced where they lie.
    """

    rows: Callable[..., Array]
    dense: Callable[..., Array]
    masks: bool = True


class _Bound(NamedTuple):
    formula: Formula
    operands: tuple[Any, ...]
    options: dict[str, Any]

    def rows(self, values: Array, offsets: Array) -> Array:
        return self.formula.rows(values, offsets, *self.operands, **self.options)

    def dense(self, array: Array, axes: tuple[int, ...], keepdims: bool, where: Array | None = None) -> Array:
        return self.formula.dense(array, axes, keepdims, where, *self.operands, **self.options)


def _axes(op: str, x: Ragged, axis: Axis) -> list[int]:
    chosen = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = sorted(axis_index(op, x, one) for one in chosen)
    if len(set(axes)) < len(axes):
        raise ValueError(f"jragged.{op}: axis {axis} names an axis twice.")
    return axes


def _unsupported(op: str, x: Ragged, axes: list[int]) -> ValueError:
    return ValueError(
        f"jragged.{op}: cannot reduce shape {x.shape} over the axes {tuple(axes)}. Choose the innermost ragged axes, "
        "item axes, all axes, or the rows of an array with one ragged axis; or use jragged.to_padded."
    )


def _fold_in(op: str, values: Array, offsets: Array, items: list[int]) -> tuple[Array, Array]:
    """The item axes `items` made part of the length."""
    if not items:
        return values, offsets
    size = math.prod(values.shape[axis] for axis in items)
    dtypes.static_int(op, "the number of elements to reduce", size * len(values))
    moved = jnp.moveaxis(values, items, range(1, 1 + len(items)))
    return lax.collapse(moved, 0, 1 + len(items)), offsets * size


def _by_column(op: str, x: Ragged, max_length: int) -> tuple[Array, Array]:
    """The slots in order of their position in the row, and the offsets of those columns."""
    offsets = x.offsets + require_length(op, x.offsets, max_length)
    return K.group(K.keep_live(K.positions(offsets, x.capacity), offsets[-1], -1), max_length)


def _member(op: str, x: Ragged, axes: list[int], keepdims: bool, max_length: Any, reduction: _Bound) -> Any:
    chain, values = levels(x), x.flat_values
    rank = len(chain)
    outer, items = [axis for axis in axes if axis <= rank], [axis - rank for axis in axes if axis > rank]
    if not outer:
        return map_buffer(x, lambda flat: reduction.dense(flat, tuple(items), keepdims))
    if outer == [0] and rank == 1:
        order, offsets = _by_column(op, x, max_length)
        result = reduction.rows(*_fold_in(op, K.gather(values, order, unique=True), offsets, items))
        if op.startswith("arg"):
            rows = K.gather(K.row_ids(x.offsets, x.capacity), order)
            result = jnp.where(
                result < 0, result, K.gather(rows, K.column(offsets[:-1], result) + dtypes.to_int32(result))
            )
        return lax.expand_dims(result, axes if keepdims else ())
    if outer != list(range(outer[0], rank + 1)):
        raise _unsupported(op, x, axes)
    if outer[0] == 0:
        total = live_count(x)
        result = reduction.rows(*_fold_in(op, values, jnp.stack([jnp.zeros_like(total), total]), items))[0]
        return lax.expand_dims(result, axes if keepdims else ())
    depth = outer[0] - 1
    result = reduction.rows(*_fold_in(op, values, through(chain[depth:]), items))
    return rebuild(chain[:depth], lax.expand_dims(result, [axis - depth for axis in axes] if keepdims else ()))


@compiled
def _reduce(
    x: Ragged, *operands: Any, op: str, formula: Formula, axis: Axis, keepdims: bool, max_length: Any, **options: Any
) -> Any:
    numbers(op, x)
    axes, depth = _axes(op, x, axis), stack_ndim(x)
    reduction = _Bound(formula, operands, options)
    own = [axis - depth for axis in axes if axis >= depth]
    if len(own) == len(axes):
        return map_stack(op, lambda x: _member(op, x, own, keepdims, max_length, reduction), x)
    rank = len(levels(x))
    if axes[: depth + rank + 1] != list(range(depth + rank + 1)):
        raise _unsupported(op, x, axes)
    if formula.masks:
        inner = levels(x)[-1]
        live = lax.expand_dims(K.iota(inner.capacity), range(depth)) < map_stack(op, live_count, x)[..., None]
        flat_axes = (*range(depth), *(axis - rank for axis in axes[depth + rank :]))
        values = K.keep(live, inner.values, 1)
        result = reduction.dense(values, flat_axes, False, jnp.broadcast_to(K.column(live, values), values.shape))
    else:
        result = _member(op, as_one(x), own, False, None, reduction)
    return lax.expand_dims(result, axes if keepdims else ())


def columns(op: str, x: Ragged, axis: Axis, max_length: int | None) -> tuple[Axis, int | None]:
    """`axis` in hashable form, and the number of columns if it combines those."""
    depth, axes = stack_ndim(x), _axes(op, x, tuple(axis) if isinstance(axis, list) else axis)
    axis = tuple(axes)
    if depth in axes and depth + 1 not in axes and len(levels(x)) == 1:
        return axis, max_lengths(op, x, max_length)[0]
    return axis, None


def reduce(
    op: str,
    formula: Formula,
    x: Ragged,
    axis: Axis,
    keepdims: bool,
    max_length: int | None,
    *operands: Any,
    **options: Any,
) -> Any:
    """Reduce `x` over `axis` by `formula`."""
    require_ragged(op, x)
    # The usual axes cannot be the rows, and skip a step that would be a large part of an eager call.
    if type(axis) is not int or (axis != -1 and axis < x._offsets.ndim):
        axis, max_length = columns(op, x, axis, max_length)
    return _reduce(x, *operands, op=op, formula=formula, axis=axis, keepdims=keepdims, max_length=max_length, **options)
