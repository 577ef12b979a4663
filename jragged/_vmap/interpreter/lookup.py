"""Reads and writes a value at computed positions. Every rule that moves items along a length axis ends here."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jragged import _fuse, _kernels as K
from jragged._checks import checks
from jragged._core import dtypes
from jragged._core.keys import moved
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter import pairs
from jragged._vmap.interpreter.batch import SHORT_ROWS, Batch
from jragged._vmap.interpreter.values import Clamped, Deferred, Value, compute, fully_stored, slots_of, stored
from jragged._vmap.sizes import Shape, Size, is_length, length_axes, unit, without

Index = Mapping[int, Array]
"""Positions on some axes of a value, among them all its length axes."""


def _table(data: Array, shape: Shape, lead: Array, index: Index) -> tuple[Array, Array, list[int]]:
    """`data` with its first axis and the indexed ones merged, the entries to read, and the order of its axes."""
    fixed = [axis for axis in sorted(index) if not is_length(shape[axis])]
    order = [0, *(1 + axis for axis in sorted(index)), *(1 + axis for axis in range(len(shape)) if axis not in index)]
    count = len(data) * math.prod(shape[axis] for axis in fixed)
    if count >= dtypes.MAX_SLOTS:
        raise OverflowError(f"jragged.vmap: f indexes {count} items, too many for int32. Work in batches.")
    for axis in fixed:
        lead = lead * shape[axis] + index[axis]
    return data.transpose(order).reshape(count, *without(shape, list(index))), lead, order


def _slots(batch: Batch, x: Value, rows: Array, index: Index) -> list[Array]:
    return [K.gather(batch.slots(x.shape[axis]).offsets, rows) + index[axis] for axis in x.axes]


def read(batch: Batch, x: Value, rows: Array, index: Index, valid: Array) -> Array:
    """The items of `x` in `rows` at `index`, or zeros where not `valid`: `[*valid.shape, *the other axes of x]`."""
    slots = _slots(batch, x, rows, index)
    if x.is_pairwise:
        rows, *slots = (jnp.broadcast_to(array, valid.shape).ravel() for array in (rows, *slots))
        data, lead = pairs.evaluate_at(x, rows, slots, valid.ravel()), K.iota(valid.size).reshape(valid.shape)
    elif x.mapped:
        data, lead = x.data, slots[0] if slots else rows
    else:
        data, lead = jnp.asarray(x.data)[None], jnp.zeros_like(rows)
    table, entries, _ = _table(data, x.shape, lead, index)
    return moved(lambda table: K.gather(table, jnp.where(valid, entries, -1)), table)


def filled(batch: Batch, items: Value, found: Value, number: Any) -> Value:
    """The results of `Grid.read`, with `number` for the items that do not exist."""

    def choose(flag: Array, item: Array) -> Array:
        return jnp.where(flag, item, jnp.asarray(number, item.dtype))

    return compute(batch, choose, [found, items], items.shape, items.dtype)


def _misread(bad: Array, rows: Array, index: Array, length: Array) -> list[Array]:
    """JAX has added the length to a negative position. The message gives the one that `f` wrote."""
    slot, row, position, count = checks.at_first(bad, rows, index, length)
    return [slot, row, jnp.where(position < 0, position - count, position), count]


class Grid:
    """The positions of a value of `shape` that is read from, or written to, another.

    Its arrays have an axis for the slots and then one for each axis of `shape` that is not `whole`.

    Args:
        batch: The rows.
        shape: Has at most one length axis.
        whole: The axes that the other value has too, in the same order, and that are copied without an index.
    """

    def __init__(self, batch: Batch, shape: Shape, whole: Sequence[int] = ()) -> None:
        self._batch, self._shape, self._whole = batch, shape, list(whole)
        self._axes = tuple(length_axes(shape))
        if len(self._axes) > 1:
            raise NoRuleError("it would move items along two length axes at once")
        self._slots = batch.slots(*(shape[axis] for axis in self._axes))
        self._indexed = [axis for axis in range(len(shape)) if axis not in whole]
        self._full = (self._slots.capacity, *unit(without(shape, whole)))
        self._rows = self.per_row(K.iota(batch.nrows))
        self._live = jnp.broadcast_to(True if self._slots.live is None else self._column(self._slots.live), self._full)

    def _column(self, vector: Array) -> Array:
        return lax.expand_dims(vector, range(1, len(self._full)))

    def per_row(self, vector: Array) -> Array:
        """An entry for each row."""
        return self._column(self._slots.spread(vector))

    def size(self, size: Size) -> Any:
        """The value of `size`."""
        return self.per_row(self._batch.size(size)) if is_length(size) else size

    def position(self, axis: int) -> Array:
        """The position on `axis`."""
        if axis in self._axes:
            return self._column(self._slots.positions())
        at = 1 + self._indexed.index(axis)
        return lax.broadcasted_iota(jnp.int32, [size if i == at else 1 for i, size in enumerate(self._full)], at)

    def load(self, x: Value, axes: Sequence[int] = ()) -> Array:
        """The integers `x`, whose first axes are `axes` of the grid. Any others stay last."""
        if x.is_pairwise:
            raise NoRuleError("its indices have two length axes")
        data = x.data if x.axes else self._slots.spread(x.data) if x.mapped else jnp.asarray(x.data)[None]
        absent = [1 + i for i, axis in enumerate(self._indexed) if axis not in axes]
        return lax.expand_dims(dtypes.to_int32(data), absent)

    def required(self, index: Array, size: Size) -> Array:
        """`index`, which raises when used unless it lies within an axis of `size`."""
        length = jnp.maximum(self.size(size), 0)
        bad = self._live & ((index < 0) | (index >= length))
        message = (
            "jragged.vmap: f reads or writes position {2} of row {1}, where that axis has {3} items. " + SHORT_ROWS
        )
        return index + checks.require(bad.any(), IndexError, message, bad, self._rows, index, length, explain=_misread)

    def checked(self, x: Value, index: Index) -> Index:
        """`index`, which raises when used unless it lies within the length axes of `x`."""
        return {
            axis: self.required(at, x.shape[axis]) if is_length(x.shape[axis]) else at for axis, at in index.items()
        }

    def _valid(self, x: Value, index: Index, where: Any) -> Array:
        inside = [(at >= 0) & (at < self.size(x.shape[axis])) for axis, at in index.items()]
        return functools.reduce(jnp.logical_and, inside, self._live & where)

    def _items(self, x: Value, index: Index, valid: Array) -> Array:
        if self._axes or len(index) != 1 or x.axes != tuple(index) or valid.size != self._batch.nrows:
            return read(self._batch, x, self._rows, index, valid)
        # One item of each row has a kernel of its own, which can be fused.
        [(axis, at)], offsets = index.items(), slots_of(self._batch, x).offsets
        items = moved(lambda a: K.pick_in_rows(a, offsets, jnp.where(valid, at, -1).ravel()), x.data)
        return items.reshape(*valid.shape, *without(x.shape, [axis]))

    def read(self, x: Value, index: Index, where: Any = True) -> tuple[Value, Value]:
        """The items of `x` at `index`, and which of them exist. The others, and those not flagged `where`, are zero."""
        valid = self._valid(x, index, where)
        order = [0, *(1 + [*self._indexed, *self._whole].index(axis) for axis in range(len(self._shape)))]
        data = self._items(x, index, valid).transpose(order)
        flags = lax.expand_dims(valid, [1 + axis for axis in self._whole])
        flag_shape = tuple(1 if axis in self._whole else size for axis, size in enumerate(self._shape))
        return Value(data, self._shape, True, self._axes), Value(flags, flag_shape, True, self._axes)

    def read_checked(self, x: Value, index: Index) -> Value:
        """The items of `x` at `index`. One that does not exist raises, unless a guard discards it."""

        def clamped(_: Any) -> Clamped:
            within = {axis: jnp.clip(at, 0, self.size(x.shape[axis]) - 1) for axis, at in index.items()}
            _, found = self.read(x, index)
            # One flag for a whole row can be passed on through any step.
            shape = () if all(size == 1 for size in found.shape) else found.shape
            outside = ~found.data.reshape(len(found.data), *unit(shape))
            return Clamped(self.read(x, within)[0], Value(outside, shape, True, found.axes))

        items, _ = self.read(x, self.checked(x, index))
        return dataclasses.replace(items, recipe=Deferred(clamped)) if length_axes(x.shape) else items

    def _tallied(self, items: Array, places: Array, bins: int) -> Array:
        """The sums of the items in each row's few bins, by steps that can be fused."""
        hits = K.column(places[:, None] == K.iota(bins)[None], items[:, None])
        return K.reduce(jnp.where(hits, items[:, None], jnp.zeros((), items.dtype)), self._slots.offsets, "sum")

    def write(self, x: Value, index: Index, updates: Value, how: str, where: Any = True) -> Value:
        """`x.at[index].<how>(updates)`. Updates out of range, or not flagged `where`, are dropped."""
        valid, x = self._valid(x, index, where), fully_stored(self._batch, x)
        [lead] = _slots(self._batch, x, self._rows, index) or [self._rows]
        table, entries, order = _table(x.data, x.shape, lead, index)
        items = stored(self._batch, updates, *self._axes).data
        items = items.transpose(0, *(1 + axis for axis in [*self._indexed, *self._whole]))
        items, entries = items.reshape(valid.size, *table.shape[1:]), jnp.where(valid, entries, len(table)).ravel()
        is_small = not x.axes and 0 < table.size <= _fuse.NARROW * self._batch.nrows
        if how == "add" and self._batch.fuses and is_small and self._axes and valid.size == len(valid):
            places = jnp.where(valid, _table(x.data, x.shape, jnp.int32(0), index)[1], -1)
            table = table + self._tallied(items, places.ravel(), len(table) // len(x.data)).reshape(table.shape)
        elif how == "add":
            table = table + K.scatter_add(items, entries, len(table))
        elif len(table):
            table = getattr(table.at[entries], how)(K.keep(valid.ravel(), items), mode="drop")
        data = table.reshape([x.data.shape[axis] for axis in order]).transpose([*map(order.index, range(len(order)))])
        return Value(data, x.shape, True, x.axes)


def grid_over(batch: Batch, x: Value, shape: Shape, axes: Sequence[int]) -> tuple[Grid, dict[int, Array]]:
    """A grid of `shape` that indexes `x` on `axes` and on its length axes, and its own positions there."""
    indexed = {*axes, *length_axes(x.shape), *length_axes(shape)}
    grid = Grid(batch, shape, [axis for axis in range(len(shape)) if axis not in indexed])
    return grid, {axis: grid.position(axis) for axis in indexed}
