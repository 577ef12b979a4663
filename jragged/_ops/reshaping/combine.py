"""Tuples of items from the same row: combinations and Cartesian products."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged import _kernels as K
from jragged._array import Capacity, Ragged, levels, stack_ndim, wrap
from jragged._array.structure import ragged_member_axis, rebuild, require_ragged
from jragged._core import dtypes
from jragged._core.dtypes import MAX_SLOTS
from jragged._dispatch.broadcast import nest, share_rows
from jragged._dispatch.poisoning import one_op
from jragged._dispatch.sizing import SizeResolver, sized
from jragged._ops.along.cumulative import positions
from jragged._ops.items import move_items


def _choose(lengths: Array, k: int, longest: int) -> Array:
    """`comb(length, k)`, saturating."""
    if k == 1:
        return lengths
    if k == 2:
        return jnp.where(lengths > 2**16, MAX_SLOTS, (lengths >> 1) * ((lengths - 1) | 1))
    counts = itertools.takewhile(lambda count: count < MAX_SLOTS, (math.comb(n, k) for n in range(longest + 1)))
    table = np.array([*counts, MAX_SLOTS], np.int32)
    return K.gather(jnp.asarray(table), jnp.minimum(lengths, len(table) - 1))


@sized
def _combinations(x: Ragged, *, room: SizeResolver, axis: int, k: int) -> tuple[Ragged, ...]:
    chain = levels(x)
    level = chain[axis - 1]
    offsets = K.prefix(_choose(jnp.diff(level.offsets), k, level.capacity))
    offsets, capacity = room.fit(offsets, axis, "the combinations are")
    move = functools.partial(K.pair_members, offsets=level.offsets, paired=offsets, capacity=capacity)
    members = move_items(level.values, move if k == 2 else _tuples(level, offsets, capacity, k), room, axis)
    return tuple(rebuild(chain[: axis - 1], wrap(values, offsets)) for values in members)


def _tuples(level: Ragged, offsets: Array, capacity: int, k: int) -> Callable[[Array], list[Array]]:
    """A function that gives the members of an array's combinations, in the rows `offsets`."""
    # Tuples grow one member at a time. Only those that can be completed are kept, so `capacity` holds every step.
    last, ends = K.iota(level.capacity), K.expand(level.offsets[1:], level.offsets, level.capacity)
    ends = ends + jnp.minimum(offsets[-1], 0)
    steps = []
    for missing in range(k - 1, 0, -1):
        runs = K.prefix(jnp.maximum(ends - last - missing, 0))
        steps.append((last + 1, runs))
        last, ends = K.iota(capacity) + K.expand(last + 1 - runs[:-1], runs, capacity), K.expand(ends, runs, capacity)

    def move(array: Array) -> list[Array]:
        members = [array if steps else K.copy_ranges([array], offsets[:-1], offsets, capacity)]
        for starts, runs in steps:
            members = [*(K.expand(m, runs, capacity) for m in members), K.copy_ranges([array], starts, runs, capacity)]
        return members

    return move


def combinations(x: Ragged, /, k: int, axis: int | None = None, *, capacity: Capacity = None) -> tuple[Ragged, ...]:
    """Every choice of `k` items from each row, in the order of `itertools.combinations`.

    Args:
        x: The rows. Records and inner rows are taken whole.
        k: The number of members, and of arrays returned: one for each member of the tuples.
        axis: The ragged axis, by default the outermost.
        capacity: Room for the tuples of all rows: exact by default, and required under `jit`.

    Examples:
        >>> a, b = jrg.combinations(jrg.asarray([[1, 2, 3], [4]]), 2)
        >>> (10 * a + b).tolist()
        [[12, 13, 23], []]
    """
    op = "combinations"
    axis = ragged_member_axis(op, x, axis)
    return _combinations(x, op=op, capacity=capacity, level=axis, axis=axis, k=dtypes.static_int(op, "k", k, 1))


@sized
def _cartesian(data: tuple[Ragged, Ragged], *, room: SizeResolver, axis: int, nested: bool) -> tuple[Ragged, Ragged]:
    outer, (a, b) = share_rows(room.op, data, axis - 1)
    if a.nrows != b.nrows:
        raise ValueError(f"jragged.{room.op}: a has {a.nrows} rows and b has {b.nrows}. They must agree.")
    runs = K.prefix(K.expand(jnp.diff(b.offsets), a.offsets, a.capacity))
    runs, capacity = room.fit(runs, axis + nested, "the pairs are")
    offsets = [*outer, a.offsets, runs] if nested else [*outer, K.gather(runs, a.offsets)]
    rows = a.offsets, b.offsets, runs, offsets[-1]
    [left] = move_items(a.values, lambda array: [K.expand(array, runs, capacity)], room, axis + nested)
    [right] = move_items(b.values, lambda array: [K.partners(array, *rows, capacity)], room, axis + nested)
    return nest(offsets, left), nest(offsets, right)


def cartesian(
    a: Ragged, b: Ragged, /, axis: int | None = None, *, nested: bool = False, capacity: Capacity = None
) -> tuple[Ragged, Ragged]:
    """Every pair of an item of `a` and one of `b` from the same row, in the order of `itertools.product`.

    Args:
        a: The rows whose items change slowest.
        b: As many rows.
        axis: The ragged axis, by default the outermost.
        nested: Group the pairs by their item of `a`, which adds a ragged axis.
        capacity: Room for the pairs of all rows: exact by default, and required under `jit`.

    Examples:
        >>> a, b = jrg.cartesian(jrg.asarray([[1, 2], [3]]), jrg.asarray([[4, 5], []]), nested=True)
        >>> (10 * a + b).tolist()
        [[[14, 15], [24, 25]], [[]]]
    """
    op = "cartesian"
    axis = ragged_member_axis(op, a, axis)
    if len(levels(require_ragged(op, b, "b"))) < axis:
        raise ValueError(f"jragged.{op}: b has shape {b.shape}, which lacks ragged axis {axis}.")
    return _cartesian((a, b), op=op, capacity=capacity, level=axis + nested, axis=axis, nested=bool(nested))


@one_op
def argcombinations(x: Ragged, /, k: int, axis: int | None = None, *, capacity: Capacity = None) -> tuple[Ragged, ...]:
    """The int32 positions, in their rows, of the members that `combinations` gives.

    Examples:
        >>> i, j = jrg.argcombinations(jrg.asarray([[7, 8, 9], [5]]), 2)
        >>> i.tolist(), j.tolist()
        ([[0, 0, 1], []], [[1, 2, 2], []])
    """
    axis = stack_ndim(require_ragged("argcombinations", x)) + ragged_member_axis("argcombinations", x, axis)
    return combinations(positions(x, axis), k, axis, capacity=capacity)


@one_op
def argcartesian(
    a: Ragged, b: Ragged, /, axis: int | None = None, *, nested: bool = False, capacity: Capacity = None
) -> tuple[Ragged, Ragged]:
    """The int32 positions, in their rows, of the members that `cartesian` gives.

    Examples:
        >>> i, j = jrg.argcartesian(jrg.asarray([[7, 8]]), jrg.asarray([[5, 6]]))
        >>> i.tolist(), j.tolist()
        ([[0, 0, 1, 1]], [[0, 1, 0, 1]])
    """
    op = "argcartesian"
    depth = ragged_member_axis(op, a, axis)
    a, b = (positions(x, stack_ndim(require_ragged(op, x)) + depth) for x in (a, b))
    return cartesian(a, b, stack_ndim(a) + depth, nested=nested, capacity=capacity)
