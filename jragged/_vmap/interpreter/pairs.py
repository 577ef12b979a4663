"""Evaluates values that have two length axes: tile by tile in a reduction, or at chosen pairs of positions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._core import dtypes
from jragged._core.keys import moved
from jragged._core.lowering import varying
from jragged._vmap.interpreter.batch import Batch, Slots
from jragged._vmap.interpreter.gradient_mask import gated
from jragged._vmap.interpreter.values import Constant, Elementwise, Value, map_slots
from jragged._vmap.sizes import Size, length_axes, replaced, unit, without

LEFT, RIGHT, SHARED = range(3)

Sides = Mapping[int, int]
"""For each axis along which a value varies, `LEFT` or `RIGHT`."""

_NAN_RANK = 2**23


class Block(NamedTuple):
    """A value on two tiles. Its array begins with an axis for each of the `sides` along which it varies."""

    array: Array
    sides: tuple[int, ...]


def _fold(
    x: Value,
    sides: Sides,
    leaf: Callable[..., Any],
    node: Callable[..., Any],
    done: dict[Any, Any],
    whole: Callable[..., Any] | None = None,
) -> Any:
    """Walk the formula of `x`, visiting each part once for each way round that it is used.

    `whole` takes the place of the walk for a part that exists padded.
    """
    key = x, *(sides[axis] for axis in x.axes)
    if key not in done:
        if whole and x.is_pairwise and x.data.padded is not None:
            done[key] = whole(x, sides)
        elif x.is_pairwise:
            parts = [
                _fold(part, {axis: sides[to[axis]] for axis in part.axes}, leaf, node, done, whole)
                for part, to in zip(x.data.operands, x.data.maps, strict=True)
            ]
            done[key] = node(x.data, parts)
        else:
            done[key] = leaf(x, sides[x.axes[0]] if x.axes else None)
    return done[key]


def evaluate_at(x: Value, rows: Array, slots: Sequence[Array], live: Array) -> Array:
    """The items of `x` at these `slots` of its two length axes, which lie in `rows`: `[len(rows), *unit shape]`."""
    chosen = Slots(len(rows), None, live)

    def leaf(part: Value, side: int | None) -> Value:
        index = K.keep(live, rows if side is None else slots[side], -1)
        return Value(moved(lambda a: K.gather(a, index), part.data), part.shape, True) if part.mapped else part

    def node(formula: Any, parts: Sequence[Value]) -> Value:
        [data] = map_slots(chosen, lambda *xs: [formula.function(*xs)], parts, linear=formula.linear)
        return Value(data, (), True)

    return _fold(x, dict(zip(x.axes, (LEFT, RIGHT), strict=True)), leaf, node, {}).data


def _without_unit_axes(function: Elementwise, parts: Sequence[Block]) -> Block:
    """On a CPU, XLA sums many times more slowly if what leads up to the sum ends in an axis of size 1."""
    tiles = {side: size for part in parts for side, size in zip(part.sides, part.array.shape, strict=False)}
    item = jnp.broadcast_shapes(*(part.array.shape[len(part.sides) :] for part in parts))
    whole = (tiles[LEFT], tiles[RIGHT], *item)
    kept = [axis for axis, size in enumerate(whole) if size != 1]

    def spread(array: Array, sides: tuple[int, ...]) -> Array:
        axes = [*sides, *range(len(whole) - array.ndim + len(sides), len(whole))]
        own = {axis: size for axis, size in zip(axes, array.shape, strict=True) if size != 1}
        return lax.broadcast_in_dim(array.reshape([*own.values()]), [whole[i] for i in kept], [*map(kept.index, own)])

    found: Any = function(*(spread(*part) if part.array.ndim else part.array for part in parts))
    return Block(found.reshape(whole), (LEFT, RIGHT))


def _on_tiles(function: Callable[..., Array], parts: Sequence[Block]) -> Block:
    if isinstance(function, Elementwise):
        return _without_unit_axes(function, parts)
    for side in (RIGHT, LEFT):
        function = jax.vmap(function, [0 if side in part.sides else None for part in parts])
    return Block(function(*(part.array for part in parts)), (LEFT, RIGHT))


def _as_closure(formula: Any, parts: Sequence[Callable[..., Block]]) -> Callable[..., Block]:
    step = formula.function

    def block(arrays: Any, done: dict[Any, Block]) -> Block:
        if block not in done:
            done[block] = _on_tiles(step, [part(arrays, done) for part in parts])
        return done[block]

    return block


class Padded(NamedTuple):
    """How to compute a value on rows that are padded to any widths, up to the longest.

    Attributes:
        arrays: Each has an entry for each row.
        on_one_row: `on_one_row(arrays, shape)` takes one row's entries. Past the row's ends it gives anything.
    """

    arrays: list[Array]
    on_one_row: Callable[[Sequence[Array], tuple[int, ...]], Array]


def on_padded_rows(batch: Batch, x: Value, shape: tuple[int, ...]) -> Padded:
    """That of `x`, which varies along at most two length axes and fits `shape`."""
    axes, flags = length_axes(x.shape), batch.slots().differentiable
    counts, sides = [batch.counts(x.shape[axis]) for axis in axes], dict(zip(axes, (LEFT, RIGHT), strict=False))
    has_items = functools.reduce(jnp.logical_and, [own > 0 for own in counts], jnp.ones(batch.nrows, bool))
    arrays = [has_items if flags is None else has_items & flags]

    def reading(array: Array, own: tuple[int, ...]) -> Callable[..., Block]:
        arrays.append(gated(array, arrays[0]) if dtypes.is_inexact(array.dtype) else array)
        index = len(arrays) - 1
        return lambda row, done: Block(row[0][index][tuple(slice(row[1][axes[side]]) for side in own)], own)

    def leaf(part: Value, side: int | None) -> Callable[..., Block]:
        if isinstance(part.hint, Constant) and not part.mapped:
            return lambda row, done: Block(jnp.asarray(part.data), ())
        if not part.mapped:
            is_smooth = dtypes.is_inexact(part.dtype)
            return lambda row, done: Block(gated(part.data, row[0][0]) if is_smooth else jnp.asarray(part.data), ())
        if side is None:
            return reading(part.data, ())
        # The padding repeats the first item, so it meets no NaN that the row's own pairs do not.
        at, starts = K.iota(shape[axes[side]])[None], batch.slots(x.shape[axes[side]]).offsets[:-1, None]
        index = K.keep(has_items, starts + jnp.where(at < counts[side][:, None], at, 0), -1)
        return reading(moved(lambda a: K.gather(a, index), part.data), (side,))

    def whole(part: Value, sides: Sides) -> Callable[..., Block]:
        order = [1 + axis for axis in sorted(part.axes, key=sides.__getitem__)]
        table = jnp.moveaxis(part.data.padded, order, [1, 2])
        return reading(table.reshape(*table.shape[:3], *unit(part.shape)), (LEFT, RIGHT))

    root = _fold(x, sides, leaf, _as_closure, {}, whole)

    def on_one_row(entries: Sequence[Array], shape: tuple[int, ...]) -> Array:
        array, own = root((entries, shape), {})
        varied = [axes[side] for side in own]
        array = jnp.squeeze(array, [len(own) + axis for axis in varied])
        return jnp.broadcast_to(jnp.moveaxis(array, range(len(own)), varied), shape)

    return Padded(arrays, on_one_row)


def sweep(
    batch: Batch,
    function: Callable[..., Sequence[Array]],
    operands: Sequence[tuple[Value, Sides]],
    left: Size,
    right: Size,
    op: str = "sum",
) -> list[Array]:
    """For each position on an axis of size `left`, combine by `op` over the positions on one of size `right`.

    `function(right_tile, *blocks)` gets a `Block` of each operand, and reduces over the live slots of the right tile.
    """
    slots = batch.slots(left), batch.slots(right)
    groups: tuple[list[Array], ...] = [slots[LEFT].live], [slots[RIGHT].live], []  # type: ignore[list-item]

    # The kernel keeps the function, so the formulas are turned into closures that hold no traced array.
    def leaf(part: Value, side: int | None) -> Callable[..., Block]:
        if isinstance(part.hint, Constant) and not part.mapped:
            number, shape, dtype = part.hint.number, unit(part.shape), part.dtype
            return lambda arrays, done: Block(jnp.full(shape, number, dtype), ())
        group = SHARED if not part.mapped else LEFT if side is None else side
        groups[group].append(slots[LEFT].spread(part.data) if part.mapped and side is None else part.data)
        index = len(groups[group]) - 1
        return lambda arrays, done: Block(arrays[group][index], () if group == SHARED else (group,))

    visited: dict[Any, Any] = {}
    roots = [_fold(x, sides, leaf, _as_closure, visited) for x, sides in operands]

    def on_tiles(mine: K.Tile, theirs: K.Tile, *shared: Array) -> Sequence[Array]:
        # A row that does not take the current branch must give shared values no gradient.
        gate = mine.arrays[0][0]
        sealed = [jnp.where(gate, a, jnp.zeros_like(a)) if dtypes.is_inexact(a.dtype) else a for a in shared]
        done: dict[Any, Block] = {}
        return function(theirs, *(root((mine.arrays, theirs.arrays, sealed), done) for root in roots))

    arrays = groups[LEFT], slots[LEFT].offsets, groups[RIGHT], slots[RIGHT].offsets, groups[SHARED]
    width = max((math.prod(unit(x.shape)) for x, *_ in visited if x.is_pairwise), default=1)
    return K.reduce_pairs(on_tiles, *arrays, op=op, max_length=batch.longest(left, right), width=width)


def _full(block: Block, right: K.Tile) -> Array:
    """The array of a block that varies along the left tile, with an axis for the right tile too."""
    if RIGHT in block.sides:
        return block.array
    return jnp.repeat(block.array[:, None], len(right.live), axis=1)


def _across(vector: Array, like: Array) -> Array:
    return K.column(vector[None], like)


@jax.custom_jvp
def _with_tangent_of(value: Array, other: Array) -> Array:
    return value


_with_tangent_of.defjvp(lambda primals, tangents: (_with_tangent_of(*primals), tangents[1]))


class Reducer:
    """Reduces `x` over the length `axis`, while it varies along another."""

    def __init__(self, batch: Batch, x: Value, axis: int) -> None:
        [self._other] = (a for a in x.axes if a != axis)
        self._batch, self._x, self._axis = batch, x, axis

    def _sweep(self, function: Callable[..., Array], op: str, *extras: Array) -> Array:
        """Reduce `function(items, their positions, *extras)`, where `extras` are results of earlier sweeps."""

        def on_tiles(right: K.Tile, block: Block, *others: Block) -> list[Array]:
            items = _full(block, right)
            terms = function(items, _across(right.positions, items), *(other.array[:, None] for other in others))
            terms = jnp.where(_across(right.live, terms), terms, dtypes.identity(op, terms.dtype))
            return [getattr(terms, op)(1).astype(terms.dtype)]

        x, sides = self._x, {self._other: LEFT, self._axis: RIGHT}
        operands = [(value, sides) for value in (x, *(Value(a, x.shape, True, (self._other,)) for a in extras))]
        return sweep(self._batch, on_tiles, operands, x.shape[self._other], x.shape[self._axis], op)[0]

    def _result(self, data: Array, dtype: Any) -> Value:
        shape, axis = without(self._x.shape, [self._axis]), self._other - (self._other > self._axis)
        return Value(jnp.squeeze(data, 1 + self._axis).astype(dtype), shape, True, (axis,))

    def _first(self, op: str, *taken: Array, nan_wins: bool = True) -> Array:
        """The position of the first extreme, apart from any that are `taken`."""
        wide = dtypes.accumulator(self._x.dtype)

        def unless_taken(terms: Array, at: Array, taken: Sequence[Array], op: str) -> Array:
            is_taken = (at == taken[0]).any(2 + self._axis, keepdims=True) if taken else False
            return jnp.where(is_taken, dtypes.identity(op, terms.dtype), terms)

        if not dtypes.is_inexact(wide):

            def of_best(items: Array, at: Array, best: Array, *taken: Array) -> Array:
                return unless_taken(jnp.where(items == best, at, dtypes.MAX_SLOTS), at, taken, "min")

            best = self._sweep(lambda items, at, *taken: unless_taken(items.astype(wide), at, taken, op), op, *taken)
            return self._sweep(of_best, "min", best, *taken)

        # Floats computed in two sweeps may differ in the last bit, so one sweep must find both value and position.
        # Complex numbers order by their real part first.
        def ranked(items: Array, at: Array, *taken: Array) -> Array:
            key, is_nan = (items if op == "max" else -items).astype(wide), items != items
            rank = jnp.where(is_nan == nan_wins, 2 * _NAN_RANK, _NAN_RANK) - at
            pair = lax.complex(jnp.where(is_nan, jnp.inf if nan_wins else -jnp.inf, key), rank.astype(wide))
            return unless_taken(pair, at, taken, "max")

        return -self._sweep(ranked, "max", *taken).imag.astype(jnp.int32) % _NAN_RANK

    def leaders(self, op: str, count: int) -> Value:
        """The positions of the `count` first items from the `"max"` down or the `"min"` up, by a sweep for each."""
        shape = replaced(self._x.shape, self._axis, count)
        slots = self._batch.slots(shape[self._other])

        def step(taken: Array, place: Array) -> tuple[Array, None]:
            found = self._first(op, taken, nan_wins=op == "max")
            return lax.dynamic_update_slice_in_dim(taken, found, place, 1 + self._axis), None

        none = varying(jnp.full((slots.capacity, *unit(shape)), -1, jnp.int32), slots.offsets)
        return Value(lax.scan(step, none, K.iota(count))[0] if count else none, shape, True, (self._other,))

    def position(self, op: str, dtype: Any) -> Value:
        """Where the first `"max"` or `"min"` is, or -1 if the axis is empty."""
        slots = self._batch.slots(self._x.shape[self._other])
        has_items = slots.spread(self._batch.counts(self._x.shape[self._axis]) > 0)
        return self._result(K.keep(has_items, self._first(op), -1), dtype)

    def total(self, op: str, *, differentiable: bool = True) -> Value:
        """The `"sum"`, `"max"` or `"min"`. Without `differentiable`, the last two carry no gradient."""
        dtype = self._x.dtype
        wide = dtypes.accumulator(dtype) if op == "sum" or dtype == jnp.bool_ else dtype
        if dtype == jnp.bool_:
            count = self._sweep(lambda items, _: (items == (op == "max")).astype(wide), "sum")
            return self._result((count > 0) == (op == "max"), dtype)
        found = self._sweep(lambda items, _: items.astype(wide), op)
        if op != "sum" and differentiable and dtypes.is_inexact(dtype):
            # Ties share the gradient. These sweeps are dead code unless it is asked for.
            def at_ties(items: Array, at: Array, best: Array, first: Array, *, count: bool) -> Array:
                terms = jnp.where((items == best) | (at == first), 1 if count else items, 0)
                return terms.astype(jnp.int32 if count else dtypes.accumulator(dtype))

            known = found, self._first(op)
            total, ties = (self._sweep(functools.partial(at_ties, count=c), "sum", *known) for c in (False, True))
            found = _with_tangent_of(found, (total / jnp.maximum(ties, 1).astype(total.dtype)).astype(dtype))
        return self._result(found, dtype)
