"""Moves whole items, be they arrays, records or inner rows. Selection and reshaping are built on these.

`axis` is the ragged axis of the result that the items lie along. `within` promises that none is copied more than
`growth` times, which is then by how much the default capacities of inner rows grow.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K
from jragged._array.ragged import Ragged, Values, is_ragged, slot_count, wrap
from jragged._array.structure import has_ragged, map_fields
from jragged._dispatch.sizing import SizeResolver


def take_rows(
    x: Ragged, index: Array, room: SizeResolver, axis: int = 1, *, within: bool = False, growth: int = 1
) -> Ragged:
    """The rows at `index`, whose items lie along `axis`. Where it is out of range the row is empty."""
    starts, offsets = K.choose_rows(x.offsets, index)
    offsets, capacity = room.fit(offsets, axis, "the chosen rows hold", growth * x.capacity, within=within)
    return wrap(copy_items([x.values], starts, offsets, capacity, room, axis, within=within, growth=growth), offsets)


def gather_items(
    values: Values, index: Array, room: SizeResolver, axis: int, *, within: bool = False, growth: int = 1
) -> Values:
    """The items at `index`. Where it is out of range they are zeros or empty rows."""

    def one(field: Any) -> Any:
        if is_ragged(field):
            return take_rows(field, index, room, axis + 1, within=within, growth=growth)
        return K.gather(field, index, unique=within and growth == 1)

    return map_fields(one, values)


def move_items(
    values: Values, move: Callable[[Array], list[Array]], room: SizeResolver, axis: int, **bounds: Any
) -> list[Values]:
    """Each of the results of `move`, a rearrangement of arrays that fills with zeros, for values of any kind."""
    if has_ragged(values):
        return [gather_items(values, index - 1, room, axis, **bounds) for index in move(K.iota(slot_count(values)) + 1)]
    leaves, tree = jax.tree.flatten(values)
    return [jax.tree.unflatten(tree, member) for member in zip(*map(move, leaves), strict=True)]


def true_positions(mask: Array) -> Array:
    """The positions where `mask` is true, and then -1."""
    return K.compress(K.iota(mask.shape[0]) + 1, mask) - 1


def compress_items(values: Values, mask: Array, room: SizeResolver, axis: int) -> Values:
    """The `compress` kernel on any values."""

    def one(field: Any) -> Any:
        if is_ragged(field):
            return take_rows(field, true_positions(mask), room, axis + 1, within=True)
        return K.compress(field, mask)

    return map_fields(one, values)


def copy_items(
    sources: Sequence[Values],
    starts: Array,
    offsets: Array,
    capacity: int,
    room: SizeResolver,
    axis: int,
    *,
    step: int = 1,
    within: bool = False,
    growth: int = 1,
) -> Values:
    """The `copy_ranges` kernel on any values."""

    def one(*fields: Any) -> Any:
        if not is_ragged(fields[0]):
            dtype = jnp.result_type(*fields)
            return K.copy_ranges([field.astype(dtype) for field in fields], starts, offsets, capacity, step=step)
        pool = fields[0] if len(fields) == 1 else join_rows(fields, SizeResolver(room.op))
        index = K.copy_ranges([K.iota(pool.nrows) + 1], starts, offsets, capacity, step=step) - 1
        return take_rows(pool, index, room, axis + 1, within=within, growth=growth)

    return map_fields(one, *sources)


def join_rows(xs: Sequence[Ragged], room: SizeResolver) -> Ragged:
    """The rows of all `xs`, in turn. By default the capacities add up."""
    bounds = K.prefix(jnp.stack([x.offsets[-1] for x in xs]))
    *starts, default = 0, *itertools.accumulate(x.capacity for x in xs)
    bounds, capacity = room.fit(bounds, 1, "the rows hold", default, within=True)
    offsets = jnp.concatenate([*(x.offsets[:-1] + bounds[i] for i, x in enumerate(xs)), bounds[-1:]])
    sources = [x.values for x in xs]
    return wrap(copy_items(sources, jnp.array(starts, jnp.int32), bounds, capacity, room, 1, within=True), offsets)


def require_alike(op: str, values: Sequence[Values]) -> None:
    """Refuse values whose fields, ragged axes or item shapes differ."""

    def describe(field: Any) -> Any:
        return ["ragged", map_fields(describe, field.values)] if is_ragged(field) else str(field.shape[1:])

    kinds = [map_fields(describe, one) for one in values]
    for kind in kinds[1:]:
        if kind != kinds[0]:
            raise ValueError(
                f"jragged.{op}: the operands must have the same fields and item shapes, but one has {kinds[0]} "
                f"and another {kind}."
            )


def _end_to_end(values: Values) -> Values:
    """The values of a stack's members as the values of one array, in which spare slots keep their places."""
    return map_fields(lambda field: as_one(field) if is_ragged(field) else jax.lax.collapse(field, 0, 2), values)


def as_one(x: Ragged) -> Ragged:
    """A stack as one array with the rows of all its members."""
    while x.offsets.ndim > 1:
        if x.offsets.ndim > 2:
            x = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), x)
            continue
        bounds, starts = K.prefix(x.offsets[:, -1]), K.iota(len(x)) * x.capacity
        offsets = jnp.append((x.offsets[:, :-1] + bounds[:-1, None]).ravel(), bounds[-1])
        pool = _end_to_end(x.values)
        x = wrap(
            copy_items([pool], starts, bounds, len(x) * x.capacity, SizeResolver("unstack"), 1, within=True), offsets
        )
    return x
