"""Cuts rows into a stack of micro-batches on one device. All of it can be traced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._array import is_ragged, wrap
from jragged._array.capacity import require_room
from jragged._array.structure import map_fields
from jragged._array.validity import require_valid
from jragged._checks import checks
from jragged._core import placement
from jragged._core.keys import moved
from jragged._dispatch.compiling import compiled
from jragged._ops import host
from jragged._sharding.sizes import Limit


class _Rows(NamedTuple):
    """The offsets of a ragged axis, and those of the axes inside it. They can be concrete under traced values."""

    offsets: Array
    inner: list[_Rows]


def _skeleton(tree: Any) -> list[_Rows]:
    return [_Rows(x.offsets, _skeleton(x.values)) for x in host.fields(tree) if is_ragged(x)]


def _slots_before(skeleton: list[_Rows], rows: Array) -> Iterator[Array]:
    """For each ragged axis, how many of its slots lie before each of `rows`."""
    for offsets, inner in skeleton:
        slots = K.gather(offsets, rows)
        yield slots
        yield from _slots_before(inner, slots)


def _least(is_enough: Callable[[Array], Array], most: int, zero: Array) -> Array:
    """The least number that is enough, given that `most` is. It bisects a fixed number of times."""

    def halve(_: Any, span: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = span
        middle = low + (high - low) // 2
        enough = is_enough(middle)
        return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

    return lax.fori_loop(0, most.bit_length(), halve, (zero, zero + most))[1]


@compiled
def _balance(skeleton: list[_Rows], *, op: str, count: int, total: int, nrows: int, most: int) -> Array:
    """The bounds of `count` runs of at most `nrows` of the `total` rows. No ragged axis has over `most` slots.

    The fullest run has as few items as can be. Among such cuts, the longest run has as few rows as can be, which
    spreads empty rows too.
    """
    before = list(_slots_before(skeleton, K.iota(total + 1)))
    # Under `shard_map`, a loop's carry must vary from the start as it will later.
    first = functools.reduce(jnp.minimum, [slots[0] for slots in before], jnp.int32(0))

    def greedy(items: Array | int, rows: Array | int) -> Array:
        def step(start: Array, _: None) -> tuple[Array, Array]:
            stop = start + jnp.minimum(rows, total - start)
            for slots in before:
                last = slots[start] + jnp.minimum(items, slots[-1] - slots[start])
                stop = jnp.minimum(stop, jnp.searchsorted(slots, last, side="right").astype(jnp.int32) - 1)
            return stop, stop

        return lax.scan(step, first, length=count)[1]

    items = _least(lambda items: greedy(items, nrows)[-1] == total, most, first)
    rows = _least(lambda rows: greedy(items, rows)[-1] == total, nrows, first)
    return jnp.pad(greedy(items, rows), (1, 0))


@compiled
def _needed(skeleton: list[_Rows], bounds: Array, *, op: str) -> list[Array]:
    """The rows of the longest run, and then the slots of the fullest on each ragged axis."""
    return [jnp.diff(slots).max() for slots in (bounds, *_slots_before(skeleton, bounds))]


@compiled
def _cut(tree: Any, bounds: Array, *, op: str, nrows: int, limits: tuple[Limit, ...]) -> tuple[Any, Array]:
    remaining = iter(limits)

    def walk(tree: Any, bounds: Array, size: int) -> Any:
        def one(field: Any) -> Any:
            if not is_ragged(field):
                places = bounds[:-1, None] + K.iota(size)[None]
                places = jnp.where(places < bounds[1:, None], places, -1)
                return moved(lambda array: K.gather(array, places, unique=True), field)
            capacity, depth = next(remaining)
            assert capacity is not None
            inner = K.gather(field.offsets, bounds)
            zero = require_room(op, jnp.diff(inner).max(), capacity, "the fullest member holds", entry=depth)
            rows = jnp.minimum(bounds[:-1, None] + K.iota(size + 1)[None], bounds[1:, None])
            offsets = jnp.minimum(K.gather(field.offsets, rows) - inner[:-1, None], capacity) + zero
            return wrap(walk(field.values, inner + zero, capacity), offsets)

        return map_fields(one, tree)

    return walk(tree, bounds, nrows), K.iota(nrows)[None] < jnp.diff(bounds)[:, None]


def cut(op: str, tree: Any, count: int, limits: Sequence[Limit], nrows: int | None) -> tuple[Any, Array]:
    """`(stack, is_real_row)` with `count` members, for a tree whose rows they can hold."""
    tree = placement.place(op, tree)
    total, skeleton = host.row_count(op, tree), _skeleton(tree)
    capacities = [x.capacity for x, _ in host.ragged_axes(tree)]
    most_rows = total if nrows is None else min(nrows, total)
    require_valid(op, tree)
    bounds = _balance(skeleton, op=op, count=count, total=total, nrows=most_rows, most=max(capacities, default=0))
    if not placement.is_traced(bounds):
        most_rows, *capacities = map(int, jax.device_get(_needed(skeleton, bounds, op=op)))
    elif any(limit.size is None and limit.depth == 0 for limit in limits):
        raise checks.TracedSizeError(
            f"jragged.{op}: the size of the members depends on data that is being traced. Pass capacity=, a Python "
            f"int. The capacity divided by {count}, plus the length of the longest row, is always enough."
        )
    sizes = tuple(
        Limit(default if limit.size is None else limit.size, limit.depth)
        for limit, default in zip(limits, capacities, strict=True)
    )
    return _cut(tree, bounds, op=op, nrows=most_rows if nrows is None else nrows, limits=sizes)
