"""Turns a reduction over any axes into one over the rows of a buffer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged import _kernels as K
from jragged._array.ragged import Axis, Ragged, levels, stack_ndim, wrap
from jragged._array.structure import (
    axis_index,
    compose_offsets,
    equal_offsets,
    live_count,
    numbers,
    rebuild,
    require_ragged,
    with_flat,
)
from jragged._checks import checks
from jragged._core import dtypes
from jragged._dispatch.broadcast import align, nest, pad_axes
from jragged._dispatch.compiling import compiled
from jragged._dispatch.max_length import max_lengths, require_length
from jragged._dispatch.stacks import map_stack
from jragged._ops.items import as_one

Buffers = Any
"""The values, or a record of them as `first` and their mask or their weights, of the same shape, as `second`."""


class Formula(NamedTuple):
    """One reduction, in one or two forms that take the same further operands and options.

    Attributes:
        rows: `rows(values, offsets, ...)` reduces each row of a buffer.
        dense: `dense(array, axis, keepdims, where, ...)` reduces axes of an array.
        masks: Whether `dense` takes a `where` other than None. Sharded stacks are then reduced where they lie.
        takes_second: Whether `rows` takes both `Buffers`. Otherwise the second is a mask.
        overlaid: `overlaid(values, offsets, groups, kept, ...)` reduces the axis next to the innermost ragged one, as
            `overlay_sum` does. Without it, or if it gives None, the items are regrouped into rows.
    """

    rows: Callable[..., Array]
    dense: Callable[..., Array] | None = None
    masks: bool = True
    takes_second: bool = False
    overlaid: Callable[..., Array | None] | None = None


def _gives_positions(op: str) -> bool:
    return op.startswith(("arg", "nanarg"))


def _first(buffers: Buffers) -> Array:
    return jax.tree.leaves(buffers)[0]


def _chosen(values: Array, mask: Array, offsets: Array) -> tuple[Array, Array]:
    """The flagged elements, with a row for each column and row in turn."""
    width, capacity = math.prod(values.shape[1:]), values.shape[0]
    dtypes.static_int("reduce", "the number of elements to choose among", width * capacity)
    values, mask = (jnp.moveaxis(array, 0, -1).ravel() for array in (values, K.zero_spares(mask, offsets[-1])))
    if width != 1:
        offsets = jnp.append((K.iota(width)[:, None] * capacity + offsets[None, :-1]).ravel(), jnp.int32(len(mask)))
    return K.compress(values, mask), K.ranks(mask, offsets)


class _Bound(NamedTuple):
    formula: Formula
    operands: tuple[Any, ...]
    options: dict[str, Any]

    def rows(self, values: Buffers, offsets: Array) -> Array:
        if not isinstance(values, dict) or self.formula.takes_second:
            return self.formula.rows(values, offsets, *self.operands, **self.options)
        shape = (offsets.shape[0] - 1, *_first(values).shape[1:])

        def stretched(operand: Any) -> Any:
            """An `initial=` or a `fill_value=` may have the shape of the result."""
            return jnp.broadcast_to(operand, shape) if np.ndim(operand) else None

        return K.by_columns(self._masked_rows)(values, offsets, [*map(stretched, self.operands)])

    def _masked_rows(self, values: Buffers, offsets: Array, stretched: list[Array | None]) -> Array:
        shape = (offsets.shape[0] - 1, *_first(values).shape[1:])
        operands = [
            given if own is None else jnp.moveaxis(own, 0, -1).ravel()
            for given, own in zip(self.operands, stretched, strict=True)
        ]
        found = self.formula.rows(*_chosen(values["first"], values["second"], offsets), *operands, **self.options)
        return jnp.moveaxis(found.reshape(*shape[1:], shape[0]), -1, 0)

    def has_dense(self, values: Buffers) -> bool:
        return self.formula.dense is not None and not isinstance(values, dict)

    def dense(self, array: Array, axes: tuple[int, ...], keepdims: bool, where: Array | None = None) -> Array:
        assert self.formula.dense is not None
        return self.formula.dense(array, axes, keepdims, where, *self.operands, **self.options)


def _axes(op: str, x: Ragged, axis: Axis) -> list[int]:
    chosen = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = sorted(axis_index(op, x, one) for one in chosen)
    if len(set(axes)) < len(axes):
        raise ValueError(f"jragged.{op}: axis {axis} names an axis twice.")
    return axes


def _fold_in(op: str, values: Buffers, offsets: Array, items: list[int]) -> tuple[Buffers, Array]:
    """The item axes `items` made part of the length."""
    if not items:
        return values, offsets
    size = math.prod(_first(values).shape[axis] for axis in items)
    dtypes.static_int(op, "the number of elements to reduce", size * len(_first(values)))
    front = range(1, 1 + len(items))
    return jax.tree.map(
        lambda x: lax.collapse(jnp.moveaxis(x, items, front), 0, 1 + len(items)), values
    ), offsets * size


class _Overlay(NamedTuple):
    """Where the slots go when rows are laid over one another, aligned at their starts.

    Attributes:
        offsets: Those of the result's ragged axes.
        places: For each slot of the innermost buffer, its slot among the result's `capacity`, or -1.
        sources: For each of them, its position on the last axis that is reduced.
    """

    offsets: list[Array]
    places: Array
    capacity: int
    sources: Array


def _overlay(op: str, chain: list[Ragged], outer: list[int], max_length: Any) -> _Overlay:
    """It goes down the ragged axes from the first that is reduced. A later one that is kept gets its longest row."""
    start = max(outer[0] - 1, 0)
    kept, sources, has_rows = [level.offsets for level in chain[:start]], K.iota(chain[start].nrows), outer[0] > 0
    places, capacity = (sources, sources.shape[0]) if has_rows else (0 * sources, 1)
    for axis, level in enumerate(chain[start:], start + 1):
        offsets, positions = level.offsets, K.positions(level.offsets, level.capacity)
        if axis in outer:
            places, sources = K.expand(places, offsets, level.capacity), positions
        elif not has_rows:
            places, capacity, has_rows = positions + require_length(op, offsets, max_length), max_length, True
        else:
            if start + 1 == outer[0] and axis - outer[0] == sum(a < axis for a in outer):
                lengths, groups = (
                    jnp.diff(offsets),
                    compose_offsets(chain[start : axis - 1]),
                )  # They lie in their groups already.
            else:
                order, groups = K.group(places, capacity)
                lengths = K.gather(jnp.diff(offsets), order)
            kept.append(K.prefix(jnp.maximum(K.reduce(lengths, groups, "max"), 0)))
            places, capacity = K.expand(K.gather(kept[-1], places), offsets, level.capacity) + positions, level.capacity
        sources = sources if axis in outer else K.expand(sources, offsets, level.capacity)
        places = K.keep_live(places, offsets[-1], -1)
    return _Overlay(kept, places, capacity, sources)


def _reduce_outer_axis(op: str, x: Ragged, axes: list[int], keepdims: bool, max_length: Any, reduction: _Bound) -> Any:
    chain = levels(x)
    outer, items = [axis for axis in axes if axis <= len(chain)], [a - len(chain) for a in axes if a > len(chain)]
    overlaid = reduction.formula.overlaid
    if overlaid and 0 < axes[0] == axes[-1] == len(chain) - 1 and not keepdims and not isinstance(x.flat_values, dict):
        *above, groups, offsets = (level.offsets for level in chain)
        kept = K.prefix(jnp.maximum(K.reduce(jnp.diff(offsets), groups, "max"), 0))
        if (
            found := overlaid(x.flat_values, offsets, groups, kept, *reduction.operands, **reduction.options)
        ) is not None:
            return nest([*above, kept], found)
    overlay = _overlay(op, chain, outer, max_length)
    if keepdims and overlay.offsets:
        raise ValueError(
            f"jragged.{op}: keepdims would put a dense axis before a ragged one, for the axes {tuple(axes)} of shape "
            f"{x.shape}. Leave it out."
        )
    order, groups = K.group(overlay.places, overlay.capacity)
    values = jax.tree.map(lambda array: K.gather(array, order, unique=True), x.flat_values)
    result = reduction.rows(*_fold_in(op, values, groups, items))
    if _gives_positions(op):
        slots = K.column(groups[:-1], result) + dtypes.to_int32(result)
        result = jnp.where(result < 0, result, K.gather(K.gather(overlay.sources, order), slots))
    return nest(overlay.offsets, lax.expand_dims(result, axes if keepdims else ()))


def _member(op: str, x: Ragged, axes: list[int], keepdims: bool, max_length: Any, reduction: _Bound) -> Any:
    chain, values = levels(x), x.flat_values
    rank = len(chain)
    outer, items = [axis for axis in axes if axis <= rank], [axis - rank for axis in axes if axis > rank]
    if not outer:
        count = live_count(x)
        if reduction.has_dense(values):
            result = reduction.dense(K.keep_live(values, count, 1), tuple(items), keepdims)
        else:
            result = reduction.rows(*_fold_in(op, values, equal_offsets(len(_first(values)), 1, count), items))
            result = lax.expand_dims(result, items if keepdims else ())
        return with_flat(x, K.keep_live(result, count))
    if outer != list(range(outer[0], rank + 1)):
        return _reduce_outer_axis(op, x, axes, keepdims, max_length, reduction)
    if outer[0] == 0:
        total = live_count(x)
        result = reduction.rows(*_fold_in(op, values, jnp.stack([jnp.zeros_like(total), total]), items))[0]
        return lax.expand_dims(result, axes if keepdims else ())
    depth = outer[0] - 1
    result = reduction.rows(*_fold_in(op, values, compose_offsets(chain[depth:]), items))
    return rebuild(chain[:depth], lax.expand_dims(result, [axis - depth for axis in axes] if keepdims else ()))


def _as_last_axis(op: str, x: Any, axis: int) -> Any:
    """A stack with one of its axes made an item axis. The members along it must have equal rows."""
    if not isinstance(x, Ragged):
        return jax.tree.map(lambda array: jnp.moveaxis(array, axis, -1), x)
    if x.offsets.shape[axis] == 0:
        raise ValueError(f"jragged.{op}: a stack with no members has no rows to reduce. Give it one or more.")
    first = lax.slice_in_dim(x.offsets, 0, 1, axis=axis)
    message = f"jragged.{op}: reducing over a stack's axis needs members with equal row lengths. Use jragged.to_padded."
    offsets = jnp.squeeze(first, axis) + checks.require((x.offsets != first).any(), ValueError, message)
    return wrap(_as_last_axis(op, x.values, axis), offsets)


def _pair_buffers(op: str, x: Ragged, second: Any, skips_nan: bool) -> Ragged:
    """`x` over `Buffers`."""

    def member(x: Ragged, second: Any) -> Ragged:
        if isinstance(second, Ragged):
            numbers(op, second)
        chain, (values, other) = align(op, [x, second])
        if len(chain) > len(levels(x)) or jnp.broadcast_shapes(values.shape, jnp.shape(other)) != values.shape:
            raise ValueError(f"jragged.{op}: an operand of shape {second.shape} does not broadcast to {x.shape}.")
        other = jnp.broadcast_to(other, values.shape)
        return rebuild(chain, {"first": values, "second": other & (values == values) if skips_nan else other})

    return map_stack(op, member, *pad_axes(op, [x, True if second is None else second]))


def _over_stack(op: str, x: Ragged, axes: list[int], reduction: _Bound) -> Array:
    """`axes` has all of the stack's, the rows and the ragged ones."""
    depth, rank, inner = stack_ndim(x), len(levels(x)), levels(x)[-1]
    if not reduction.formula.masks or not reduction.has_dense(inner.values):
        return _member(op, as_one(x), [axis - depth for axis in axes[depth:]], False, None, reduction)
    live = lax.expand_dims(K.iota(inner.capacity), range(depth)) < map_stack(op, live_count, x)[..., None]
    flat_axes = (*range(depth), *(axis - rank for axis in axes[depth + rank :]))
    values = K.keep(live, inner.values, 1)
    return reduction.dense(values, flat_axes, False, jnp.broadcast_to(K.column(live, values), values.shape))


def _over(op: str, x: Ragged, axes: list[int], keepdims: bool, max_length: Any, reduction: _Bound) -> Any:
    depth, rank = stack_ndim(x), len(levels(x))
    if not axes or axes[0] >= depth:
        return map_stack(op, lambda x: _member(op, x, [a - depth for a in axes], keepdims, max_length, reduction), x)
    if axes[: depth + rank + 1] == list(range(depth + rank + 1)):
        return lax.expand_dims(_over_stack(op, x, axes, reduction), axes if keepdims else ())
    last = rank + _first(x.flat_values).ndim - 1
    found = _over(
        op, _as_last_axis(op, x, axes[0]), [*(a - 1 for a in axes[1:]), last], keepdims, max_length, reduction
    )
    if not keepdims:
        return found
    found = with_flat(found, found.flat_values[..., 0]) if isinstance(found, Ragged) else found[..., 0]
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axes[0]), found)


@compiled
def _reduce(
    x: Ragged,
    second: Any,
    *operands: Any,
    op: str,
    formula: Formula,
    axis: Axis,
    keepdims: bool,
    max_length: Any,
    **options: Any,
) -> Any:
    axes = _axes(op, x, axis)
    # Dropping the NaNs would shift the positions, so those formulas see to them.
    skips_nan = dtypes.is_inexact(numbers(op, x).dtype) and op.startswith("nan") and not _gives_positions(op)
    if second is not None or skips_nan:
        if (
            not formula.takes_second
            and second is not None
            and jnp.result_type(getattr(second, "dtype", second)) != jnp.bool_
        ):
            raise TypeError(f"jragged.{op}: where must be boolean. Compare first, as in where=x > 0.")
        x = _pair_buffers(op, x, second, skips_nan)
    return _over(op, x, axes, keepdims, max_length, _Bound(formula, operands, options))


def columns(op: str, x: Ragged, axis: Axis, max_length: int | None) -> tuple[Axis, int | None]:
    """`axis` in hashable form. If it has the rows, the first ragged axis that is left becomes dense, with this size."""
    depth, axes = stack_ndim(x), tuple(_axes(op, x, tuple(axis) if isinstance(axis, list) else axis))
    left = [level for own, level in enumerate(levels(x), depth + 1) if own not in axes]
    if depth not in axes or not left:
        return axes, None
    return axes, max_lengths(op, wrap((), left[0].offsets), max_length)[0]


def reduce(
    op: str,
    formula: Formula,
    x: Ragged,
    axis: Axis,
    keepdims: bool,
    max_length: int | None,
    *operands: Any,
    second: Any = None,
    **options: Any,
) -> Any:
    """Reduce `x` over `axis` by `formula`, with `second` as its mask or its weights. An op `nan…` leaves NaN out."""
    require_ragged(op, x)
    # The usual axes cannot be the rows, and skip a step that would be a large part of an eager call.
    if type(axis) is not int or (axis != -1 and axis < x._offsets.ndim):
        axis, max_length = columns(op, x, axis, max_length)
    second = second if second is None else dtypes.as_operand(op, second)
    return _reduce(
        x, second, *operands, op=op, formula=formula, axis=axis, keepdims=keepdims, max_length=max_length, **options
    )
