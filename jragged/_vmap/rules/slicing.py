"""Primitives that cut, turn, pad and join."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged import _kernels as K
from jragged._core.jax_internals.dimensions import Expression, expression_of
from jragged._core.keys import moved
from jragged._vmap import expressions
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.bounded import bound_of, narrowed
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import rule
from jragged._vmap.interpreter.lookup import grid_over
from jragged._vmap.interpreter.values import Sorted, Type, Value, compute, local, positions, stored
from jragged._vmap.sizes import Shape, Size, is_length, length_axes, replaced, unit


class _Run(NamedTuple):
    """The hint of a value whose `data` is a slice of `source` from `start` on."""

    data: Array
    source: Value
    start: Expression


def changed_axes(old: Shape, new: Shape) -> list[int]:
    """The axes that are length axes before or after a step, and whose size it changes."""
    return [i for i, (a, b) in enumerate(zip(old, new, strict=True)) if a != b and (is_length(a) or is_length(b))]


def window(batch: Batch, x: Value, axis: int, starts: Array, size: Any, stride: int = 1) -> Value:
    """The `size` items of `x` on `axis` that lie `stride` apart from each row's start. They must exist."""
    shape = replaced(x.shape, axis, size)
    if x.axes != (axis,) or not is_length(size):
        grid, index = grid_over(batch, x, shape, [axis])
        index[axis] = grid.required(grid.per_row(starts) + stride * index[axis], x.shape[axis])
        return grid.read(x, index)[0]
    old, new, counts = batch.slots(x.shape[axis]), batch.slots(size), batch.counts(size)
    ends = starts, starts + stride * (counts - 1)
    outside = (counts > 0) & ((jnp.minimum(*ends) < 0) | (jnp.maximum(*ends) >= batch.counts(x.shape[axis])))
    zero = batch.require_long_enough(outside, "a slice")
    if abs(stride) == 1:
        return shifted(batch, x, starts, size, stride, zero)
    first, counts = old.offsets[:-1] + starts + zero, K.keep(~outside, counts)
    data = moved(lambda a: K.copy_ranges([a], first, new.offsets, new.capacity, counts=counts, step=stride), x.data)
    return Value(data, shape, True, x.axes)


def _fixed_start(start: Expression, size: Size) -> int | None:
    """The start of a slice, if it is one number for all rows in which the slice has items. `x[2:]` has `min(n, 2)`."""
    match start:
        case int(number):
            return number
        case ("min", int(number), other) | ("min", other, int(number)) if other == expression_of(size):
            return number
    return None


def _fits_empty(start: int, size: Size, whole: Size) -> bool:
    """Whether a slice fits where the row is empty. JAX has only made sure of the other rows."""
    both = expression_of(size), expression_of(whole)
    lengths = {name: 0 for own in both for name in expressions.leaves(own, str)}
    count, room = (expressions.on_ints(own, lengths) for own in both)
    return len(lengths) == 1 and (count <= 0 or start + count <= room)


def shifted(batch: Batch, x: Value, by: Array | int, size: Size, step: int = 1, zero: Array | int = 0) -> Value:
    """`x` from position `by` on, in an axis of `size`, with zeros for the items that it lacks. `zero` is a check's."""
    [axis] = x.axes
    old, new = batch.slots(x.shape[axis]).offsets, batch.slots(size)
    old = old if isinstance(zero, int) else old + zero
    data = moved(lambda a: K.shift(a, old, new.offsets, new.capacity, by, step), x.data)
    return Value(data, replaced(x.shape, axis, size), True, x.axes)


def run_from(batch: Batch, x: Value, axis: int, start: Expression, size: Size, stride: int = 1) -> Value:
    """`window`, for a slice that JAX has made to fit."""
    by = _fixed_start(start, x.shape[axis])
    if (
        isinstance(x.hint, Sorted)
        and x.hint.axis == axis
        and by is not None
        and stride > 0
        and (most := bound_of(size))
    ):
        first = x.hint.first(by + stride * (most - 1) + 1)
        return narrowed(batch, window(batch, first, axis, batch.value(by), most, stride), axis, size)
    is_shift = stride == 1 and x.axes == (axis,) and is_length(size)
    if by is not None and is_shift and _fits_empty(by, size, x.shape[axis]):
        found = shifted(batch, x, by, size)
    else:
        found = window(batch, x, axis, batch.value(start if by is None else by), size, stride)
    return found.hinted(_Run(found.data, x, start)) if is_shift else found


def is_corner(x: Value, shape: Shape) -> bool:
    """Whether a slice of `shape` has two length axes where `x` has none, as `table[:n, :n]` does."""
    return not length_axes(x.shape) and len(length_axes(shape)) == 2


def corner(batch: Batch, x: Value, starts: Sequence[Value], shape: Shape) -> Value:
    """Such a slice from the scalars `starts`. It is never stored: each pair of positions looks its own item up."""
    index = []
    for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
        last = (
            Value(batch.size(x.shape[axis] - size), (), True)
            if is_length(size)
            else Value(x.shape[axis] - np.int32(size), ())
        )
        at = compute(batch, lambda start, last: jnp.clip(start, 0, last), [start, last], (), jnp.int32)
        if is_length(size):
            steps = positions(batch, shape, axis)
            at = compute(batch, jnp.add, [at, steps], steps.shape, jnp.int32)
        index.append(at)

    def look_up(table: Array, *index: Array) -> list[Array]:
        return [lax.dynamic_slice(table, [at.reshape(()) for at in index], unit(shape))]

    return local(batch, look_up, [x, *index], [Type(shape, x.dtype)], linear=True)[0]


def _sliced(batch: Batch, x: Value, starts: Sequence[Any], shape: Shape, strides: Sequence[int]) -> Value:
    if is_corner(x, shape) and set(strides) == {1}:
        return corner(batch, x, [Value(batch.size(start), (), True) for start in starts], shape)
    moving = {*changed_axes(x.shape, shape), *length_axes(tuple(starts))}
    cut = tuple(
        slice(None) if axis in moving or is_length(size) else slice(start, start + size * stride, stride)
        for axis, (start, size, stride) in enumerate(zip(starts, shape, strides, strict=True))
    )
    rest = tuple(x.shape[axis] if axis in moving else size for axis, size in enumerate(shape))
    if any(part != slice(None) for part in cut):
        [x] = local(batch, lambda array: [array[cut]], [x], [Type(rest, x.dtype)])
    for axis in moving:
        x = run_from(batch, x, axis, expression_of(starts[axis]), shape[axis], strides[axis])
    return x


@rule("slice")
def _slice(batch: Batch, eqn: Equation, x: Value) -> Value:
    return _sliced(batch, x, eqn.params["start_indices"], eqn.shape, eqn.params["strides"] or [1] * len(x.shape))


@rule("split")
def _split(batch: Batch, eqn: Equation, x: Value) -> list[Value]:
    axis, zeros = eqn.params["axis"], (0,) * len(x.shape)
    starts = itertools.accumulate(eqn.params["sizes"], initial=0)
    return [
        _sliced(batch, x, replaced(zeros, axis, start), out.shape, [1] * len(zeros))
        for start, out in zip(starts, eqn.results, strict=False)
    ]


@rule("rev")
def _reverse(batch: Batch, eqn: Equation, x: Value) -> Value:
    axes = eqn.params["dimensions"]
    [x] = local(batch, eqn.bind, [x], eqn.results)
    for axis in set(axes) & set(x.axes):
        last, size = batch.size(x.shape[axis]) - 1, x.shape[axis]
        x = window(batch, x, axis, last, size, -1) if x.is_pairwise else shifted(batch, x, last, size, -1)
    return x


def _placed(batch: Batch, x: Value, axis: int, at: Size, around: Value) -> Value:
    """`around`, with the items of `x` in it from position `at` of `axis` on. These steps can be fused."""
    shape, size = around.shape, x.shape[axis]
    if is_length(size):
        parts = [(at, at + size, shifted(batch, stored(batch, x, axis), batch.size(-at), shape[axis]))]
    else:
        one = replaced(x.shape, axis, 1)
        starts = [replaced([0] * len(one), axis, i) for i in range(size)]
        parts = [(at + i, at + i + 1, _sliced(batch, x, own, one, [1] * len(one))) for i, own in enumerate(starts)]
    for start, stop, part in parts:
        bounds = [Value(batch.size(bound), (), True) for bound in (start, stop)]
        operands = [positions(batch, shape, axis), *bounds, part, around]
        around = compute(
            batch, lambda p, a, b, new, old: jnp.where((p >= a) & (p < b), new, old), operands, shape, x.dtype
        )
    return around


@rule("pad", always=True)
def _pad(batch: Batch, eqn: Equation, x: Value, filler: Value) -> Value | list[Value]:
    if 0 in unit(x.shape):
        # JAX cannot differentiate by the filler alone, and the case of the empty rows often has a constant here.
        return compute(batch, lambda value: value, [filler], eqn.shape, eqn.dtype)
    config = eqn.params["padding_config"]
    axes = [axis for axis, widths in enumerate(config) if any(width != 0 for width in widths)]
    if not any(is_length(size) for axis in axes for size in (x.shape[axis], *config[axis])):
        return local(batch, eqn.bind, [x, filler], eqn.results)
    if x.axes == tuple(axes) and is_length(eqn.shape[axes[0]]):
        (axis,), (low, _, between) = axes, config[axes[0]]
        if between == 0:
            return _placed(batch, x, axis, low, compute(batch, lambda value: value, [filler], eqn.shape, eqn.dtype))
    (grid, index), on_item = grid_over(batch, x, eqn.shape, axes), jnp.bool_(True)
    for axis in axes:
        low, _, between = config[axis]
        index[axis], gap = jnp.divmod(index[axis] - grid.size(low), between + 1)
        on_item &= gap == 0
    items, found = grid.read(x, index, on_item)
    return compute(batch, jnp.where, [found, items, filler], eqn.shape, eqn.dtype)


def _runs(batch: Batch, x: Value, axis: int) -> tuple[Array, Array]:
    """A buffer with the positions on `axis` as its slots, and where each row begins in it."""
    size = x.shape[axis]
    if is_length(size):
        return stored(batch, x, axis).data, batch.slots(size).offsets[:-1]
    data = jnp.moveaxis(stored(batch, x).data, 1 + axis, 1)
    return data.reshape(batch.nrows * size, *replaced(unit(x.shape), axis, 1)), K.iota(batch.nrows) * size


def _joined_in_a_loop(batch: Batch, xs: Sequence[Value], axis: int, size: Size) -> Value:
    """The first part that is a row, with the others placed over it. Unfused, one copy would be faster."""
    starts = list(itertools.accumulate((x.shape[axis] for x in xs), initial=0))
    first = next(i for i, x in enumerate(xs) if is_length(x.shape[axis]))
    found = shifted(batch, stored(batch, xs[first], axis), -starts[first], size)
    for i, x in enumerate(xs):
        found = found if i == first else _placed(batch, x, axis, starts[i], found)
    return found


def _rolled(batch: Batch, xs: Sequence[Value], axis: int, total: Size) -> Value | None:
    """The join of `xs`, if they are the end of a row and then its start, as in `jnp.roll`."""
    runs = [x.hint for x in xs if isinstance(x.hint, _Run) and x.hint.data is x.data and x.axes == (axis,)]
    if len(runs) != 2 or len(xs) != 2 or (x := runs[0].source) is not runs[1].source:
        return None
    size, start = expression_of(x.shape[axis]), runs[0].start
    if (start, 0, size) != (expression_of(xs[1].shape[axis]), runs[1].start, expression_of(total)):
        return None
    is_periodic = isinstance(start, tuple) and start[0] == "mod" and start[2] == size  # The kernel wraps round itself.
    by = -batch.value(start[1] if is_periodic else start)  # type: ignore[index]
    return Value(moved(lambda a: K.roll(a, batch.slots(total).offsets, by), x.data), x.shape, True, x.axes)


@rule("concatenate")
def _concatenate(batch: Batch, eqn: Equation, *xs: Value) -> Value | list[Value]:
    axis = eqn.params["dimension"]
    parts, total = [x.shape[axis] for x in xs], eqn.shape[axis]
    if not any(map(is_length, parts)):
        return local(batch, eqn.bind, xs, eqn.results)
    if found := _rolled(batch, xs, axis, total):
        return found
    is_few = sum(map(is_length, parts)) <= 2 and sum(size for size in parts if not is_length(size)) <= 4
    if batch.fuses and is_few and length_axes(eqn.shape) == [axis]:
        return _joined_in_a_loop(batch, xs, axis, total)
    buffers, starts = zip(*(_runs(batch, x, axis) for x in xs), strict=True)
    bases = itertools.accumulate(map(len, buffers), initial=0)
    firsts = jnp.stack([base + start for base, start in zip(bases, starts, strict=False)], axis=1)
    counts = jnp.stack([batch.counts(part) for part in parts], axis=1)
    slots = batch.slots(total) if is_length(total) else None
    heads = K.iota(batch.nrows + 1) * total if slots is None else slots.offsets
    offsets = jnp.append(heads[:-1, None] + jnp.cumsum(counts, 1, jnp.int32) - counts, heads[-1])
    capacity = batch.nrows * total if slots is None else slots.capacity
    data = K.copy_ranges(buffers, firsts.ravel(), offsets, capacity, counts=counts.ravel())
    if slots is not None:
        return Value(data, eqn.shape, True, (axis,))
    data = jnp.squeeze(data, 1 + axis)
    return Value(jnp.moveaxis(data.reshape(batch.nrows, total, *data.shape[1:]), 1, 1 + axis), eqn.shape, True)
