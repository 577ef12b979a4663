"""Values that are padded to the longest row. It is the one way to store a value with two length axes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._vmap.errors import NeedsBoundError, NoRuleError
from jragged._vmap.interpreter import pairs
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.bounded import narrowed
from jragged._vmap.interpreter.values import Type, Value, fully_stored, local, positions
from jragged._vmap.sizes import Shape, is_length, length_axes, unit

# Beyond this many padded elements, a trace for each length is the better way.
_MOST_ELEMENTS = 2**28


def padded_shape(batch: Batch, shape: Shape, width: int | None = None) -> tuple[int, ...]:
    """`shape` for the longest row, with no length axis over `width`."""
    if batch.max_length is None:
        raise NeedsBoundError("f factorises, solves with or stores a matrix whose size is a row's length")
    found = tuple(
        min(max(batch.longest(size) or 0, 1), width or _MOST_ELEMENTS) if is_length(size) else size for size in shape
    )
    if len(length_axes(shape)) > 2 or batch.nrows * math.prod(found) > _MOST_ELEMENTS:
        raise NoRuleError("its matrices would be too large once they are padded to the longest. Work in batches")
    return found


def is_inside(shape: Sequence[int], counts: Mapping[int, Array]) -> Array:
    """Flags for the elements of one padded row that are its own, given its `counts` on the length axes."""
    flags = jnp.ones(shape, bool)
    for axis, count in counts.items():
        flags &= lax.broadcasted_iota(jnp.int32, shape, axis) < count
    return flags


def cut(batch: Batch, padded: Array, shape: Shape) -> Value:
    """The value of `shape` that `padded` holds for each row."""
    axes = length_axes(shape)
    if len(axes) < 2:
        whole = Value(padded, padded.shape[1:], True)
        return narrowed(batch, whole, axes[0], shape[axes[0]]) if axes else whole
    # A value with two length axes is never stored, so each pair of positions looks its item up in one shared table.
    table = jnp.moveaxis(padded, [1 + axis for axis in axes], [1, 2])

    def look_up(table: Array, *index: Array) -> list[Array]:
        return [table[tuple(at.reshape(()) for at in index)].reshape(unit(shape))]

    index = [Value(K.iota(batch.nrows), (), True), *(positions(batch, shape, axis) for axis in axes)]
    [found] = local(batch, look_up, [Value(table, table.shape), *index], [Type(shape, padded.dtype)], linear=True)
    return found.knowing(padded=padded)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A value with two length axes, as a pytree. Its padding is zero."""

    data: Array
    shape: Shape = dataclasses.field(metadata={"static": True})


def packed(batch: Batch, x: Value) -> Any:
    """`x` as a pytree, in the one form that any value of its shape can take."""
    axes = length_axes(x.shape)
    if len(axes) < 2:
        return fully_stored(batch, x)
    shape = padded_shape(batch, x.shape)
    part = pairs.on_padded_rows(batch, x, shape)

    def on_one_row(entries: Sequence[Array], counts: Mapping[int, Array]) -> Array:
        items = part.on_one_row(entries, shape)
        return jnp.where(is_inside(shape, counts), items, jnp.zeros_like(items))

    return Packed(jax.vmap(on_one_row)(part.arrays, {axis: batch.counts(x.shape[axis]) for axis in axes}), x.shape)


def unpacked(batch: Batch, xs: Sequence[Any]) -> list[Value]:
    """`xs`, with a value for each that is `Packed`."""
    return [cut(batch, x.data, x.shape) if isinstance(x, Packed) else x for x in xs]
