"""Adding and removing axes: flatten, unflatten, windows, stack and unstack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Ragged, Values, is_ragged, levels, slot_count, stack_ndim, wrap
from jragged._array.capacity import resize
from jragged._array.structure import (
    at_axis,
    compose_offsets,
    equal_offsets,
    has_ragged,
    map_fields,
    numbers,
    ragged_member_axis,
    require_ragged,
    with_flat,
)
from jragged._checks import checks
from jragged._core import dtypes
from jragged._dispatch.compiling import compiled
from jragged._dispatch.sizing import SizeResolver, sized
from jragged._dispatch.stacks import map_stack, rowwise
from jragged._ops.arguments import as_values, as_vector, checked_offsets
from jragged._ops.items import as_one, gather_items, require_alike
from jragged._ops.reshaping.pieces import unflatten_rows


@sized
def _live_values(x: Ragged, *, room: SizeResolver) -> Values:
    fix = "Flatten outside jit. Inside it, use jragged.to_padded and jragged.padding_mask with max_length=."
    return resize(x.values, room.read(x.offsets[-1], fix))


@rowwise
def _merge(x: Ragged, *, op: str, depth: int) -> Ragged:
    return at_axis(x, depth - 1, lambda level, _: wrap(level.values.values, compose_offsets([level, level.values])))


def flatten(x: Ragged, /, axis: int | None) -> Any:
    """Remove a ragged axis by joining its rows.

    Args:
        x: The rows.
        axis: The ragged axis. Removing the outermost leaves the items of all rows end to end, and their number must
            be concrete. Removing an inner one can be traced. None removes every ragged axis, and keeps the item axes.

    Examples:
        >>> x = jrg.asarray([[[1], [2, 3]], [[4]]])
        >>> jrg.flatten(x, axis=2).tolist(), jrg.flatten(x, axis=1).tolist()
        ([[1, 2, 3], [4]], [[1], [2, 3], [4]])
        >>> jrg.flatten(x, axis=None).tolist()
        [1, 2, 3, 4]
    """
    op = "flatten"
    while axis is None and len(levels(require_ragged(op, x))) > 1:
        x = _merge(x, op=op, depth=2)
    depth = ragged_member_axis(op, x, axis)
    if depth > 1:
        return _merge(x, op=op, depth=depth)
    if stack_ndim(x):
        raise ValueError(f"jragged.{op}: the members of a stack hold different numbers of items. Use jragged.unstack.")
    return _live_values(x, op=op)


@compiled
def _as_one(x: Ragged) -> Ragged:
    return as_one(x)


@compiled
def _as_vector(values: Any) -> Any:
    return values.ravel()


def ravel(x: Ragged, /) -> Any:
    """All elements end to end, as a vector whose size must be concrete. Records give a dict with one for each field.

    Examples:
        >>> jrg.ravel(jrg.asarray([[[1], [2, 3]], [[4]]])).tolist()
        [1, 2, 3, 4]
    """
    x = _as_one(x) if stack_ndim(require_ragged("ravel", x)) else x
    return map_fields(lambda field: ravel(field) if is_ragged(field) else _as_vector(field), flatten(x, None))


@rowwise
def _reshape(x: Ragged, *, op: str, item: tuple[int, ...]) -> Ragged:
    values = numbers(op, x)
    try:
        item = np.broadcast_to(False, values.shape[1:]).reshape(item).shape
    except ValueError:
        raise ValueError(
            f"jragged.{op}: cannot give the items of shape {x.shape} the shape {item}. Only the item axes can change; "
            "for the others use jragged.flatten, unflatten, chunk or ravel."
        ) from None
    return with_flat(x, values.reshape(len(values), *item))


def reshape(x: Ragged, *shape: Any) -> Ragged:
    """`x.reshape`."""
    op, lead = "reshape", stack_ndim(require_ragged("reshape", x)) + 1 + len(levels(x))
    sizes = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
    if None in sizes:
        if len(sizes) < lead or any(new not in (old, -1) for new, old in zip(sizes, x.shape[:lead], strict=False)):
            raise ValueError(
                f"jragged.{op}: only the item axes can change, so {sizes} must begin with {x.shape[:lead]}."
            )
        sizes = sizes[lead:]
    return _reshape(x, op=op, item=tuple(dtypes.static_int(op, "a size", size, -1) for size in sizes))


@compiled
def _unflatten(values: Values, lengths: Array, *, op: str) -> Ragged:
    def member(values: Values, lengths: Array) -> Ragged:
        offsets, size = checked_offsets(op, lengths), slot_count(values)
        message = (
            f"jragged.{op}: the lengths add up to {{0}}, but x has {size} rows. "
            "They must agree; jragged.from_lengths leaves the rest spare."
        )
        return wrap(values, offsets + checks.require(offsets[-1] != size, ValueError, message, offsets[-1]))

    return map_stack(op, member, values, lengths)


def unflatten(x: Values, lengths: Ragged | ArrayLike, /) -> Ragged:
    """Group consecutive rows, which adds an outer ragged axis. `lengths` must add up to `len(x)`.

    Ragged `lengths` cut each row of `x` into pieces instead, and must add up to its length.

    Examples:
        >>> jrg.unflatten(jrg.asarray([[1], [2, 3], [4]]), [2, 1]).tolist()
        [[[1], [2, 3]], [[4]]]
        >>> jrg.unflatten(jrg.asarray([[1, 2, 3], [4, 5]]), jrg.asarray([[1, 2], [2]])).tolist()
        [[[1], [2, 3]], [[4, 5]]]
    """
    op = "unflatten"
    if is_ragged(lengths):
        return unflatten_rows(x, lengths, op=op)
    depth = stack_ndim(x) if is_ragged(x) else 0
    counts = dtypes.as_integers(op, "lengths", lengths) if depth else as_vector(op, "lengths", lengths)
    if counts.ndim != depth + 1:
        raise ValueError(f"jragged.{op}: lengths must be a vector for each member of {x.shape}, not {counts.shape}.")
    return _unflatten(as_values(op, x, depth), counts, op=op)


@sized
def _windows(x: Ragged, *, room: SizeResolver, axis: int, size: int) -> Ragged:
    def inside(level: Ragged, _: Any) -> Ragged:
        capacity = level.capacity
        offsets = K.prefix(jnp.maximum(jnp.diff(level.offsets) - (size - 1), 0))
        if not has_ragged(level.values):

            def one(array: Array) -> Array:
                shifted = jax.vmap(
                    lambda i: K.copy_ranges([array], level.offsets[:-1] + i, offsets, capacity), out_axes=1
                )
                return shifted(K.iota(size))

            return wrap(jax.tree.map(one, level.values), offsets)
        first = K.copy_ranges([K.iota(capacity)], level.offsets[:-1], offsets, capacity)
        index = K.keep_live(first[:, None] + K.iota(size)[None], offsets[-1], -1).ravel()
        items = gather_items(level.values, index, room, axis + 1, within=True, growth=size)
        return wrap(wrap(items, equal_offsets(capacity, size, offsets[-1])), offsets)

    return at_axis(x, axis, inside)


def windows(x: Ragged, /, size: int, axis: int | None = None) -> Ragged:
    """Every run of `size` consecutive items: `[[row[i:i + size] for i in range(len(row) - size + 1)] for row in x]`.

    The windows get a new axis after `axis`, by default the outermost ragged one. The new axis is dense unless ragged
    axes follow it.

    Examples:
        >>> jrg.windows(jrg.asarray([[1, 2, 3], [4]]), 2).tolist()
        [[[1, 2], [2, 3]], []]
    """
    op = "windows"
    return _windows(x, op=op, axis=ragged_member_axis(op, x, axis), size=dtypes.static_int(op, "size", size, 1))


def _equalised(values: Sequence[Values]) -> list[Values]:
    """Values of one capacity, with the inner capacities made equal too."""

    def one(*fields: Any) -> Any:
        if not is_ragged(fields[0]):
            return _Group(fields)
        size = max(field.capacity for field in fields)
        inner = _equalised([resize(field.values, size) for field in fields])
        return _Group([wrap(v, field.offsets) for v, field in zip(inner, fields, strict=True)])

    groups = map_fields(one, *values)
    return [jax.tree.map(lambda group, i=i: group[i], groups) for i in range(len(values))]


class _Group(list[Any]):
    """A list that `jax.tree` takes for a leaf."""


@compiled
def _stack(*xs: Ragged, op: str) -> Ragged:
    def member(*xs: Ragged) -> list[Ragged]:
        require_alike(op, xs)
        return _equalised(xs)

    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map_stack(op, member, *xs))


def stack(xs: Sequence[Ragged], /) -> Ragged:
    """A stack of arrays with equally many rows, padded to the largest capacity.

    Every leaf gets a leading axis, which `jax.vmap`, `lax.scan` and `jax.shard_map` can map over. To cut one array
    into micro-batches, use `shard`: traced slices of rows would each keep the whole capacity.

    Examples:
        >>> batches = jrg.stack([jrg.asarray([[1], [2, 3]]), jrg.asarray([[], [4]])])
        >>> batches.shape, jax.vmap(jrg.sum)(batches).tolist()
        ((2, 2, None), [6, 4])
    """
    op = "stack"
    if not isinstance(xs, (list, tuple)) or not xs:
        raise TypeError(f"jragged.{op}: pass a list of one or more Ragged.")
    if len({require_ragged(op, x, "each of xs").shape for x in xs}) > 1:
        raise ValueError(
            f"jragged.{op}: the shapes must be equal, but are {[x.shape for x in xs]}. If only the numbers of rows "
            "differ, add empty rows, as with jragged.take(x, jnp.arange(nrows), 0, fill_value=0)."
        )
    return _stack(*xs, op=op)


@compiled
def _unstack(x: Ragged) -> tuple[Ragged, ...]:
    leaves, tree = jax.tree.flatten(x)
    return tuple(jax.tree.unflatten(tree, member) for member in zip(*map(jnp.unstack, leaves), strict=True))


def unstack(x: Ragged, /) -> tuple[Ragged, ...]:
    """The members of a stack, along its first axis.

    Examples:
        >>> first, second = jrg.unstack(jrg.stack([jrg.asarray([[1]]), jrg.asarray([[2, 3]])]))
        >>> second.tolist()
        [[2, 3]]
    """
    if not stack_ndim(require_ragged("unstack", x)):
        raise ValueError(f"jragged.unstack: shape {x.shape} is not a stack. For a list of the rows, use list(x).")
    return _unstack(x)
