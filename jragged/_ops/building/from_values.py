"""Builders that take values and a description of the rows."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Capacity, Ragged, Values, is_ragged, slot_count, stack_ndim, wrap
from jragged._array.capacity import resize
from jragged._array.ragged import Known
from jragged._array.sharing import placed_apart, unshared
from jragged._array.structure import equal_offsets, has_ragged, map_fields, seal
from jragged._array.validity import require_valid
from jragged._checks import checks
from jragged._core import dtypes, placement
from jragged._core.placement import Device
from jragged._dispatch.compiling import compiled
from jragged._dispatch.sizing import SizeResolver, sized, with_capacity
from jragged._dispatch.stacks import map_stack
from jragged._ops.arguments import as_values, as_vector, checked_offsets, narrowed_fields, placed
from jragged._ops.items import copy_items, gather_items


def _over(op: str, values: Values, offsets: Array, what: str) -> Ragged:
    size = slot_count(values)
    message = f"jragged.{op}: {what} {dtypes.MAX_SLOTS} or more, too many items for int32 offsets. Work in batches."
    zero = checks.require(offsets[-1] == dtypes.MAX_SLOTS, OverflowError, message)
    message = f"jragged.{op}: {what} {{0}}, but values has only {size} items. Pass a longer buffer."
    zero += checks.require((offsets[-1] > size) & (offsets[-1] < dtypes.MAX_SLOTS), ValueError, message, offsets[-1])
    return wrap(seal(values, offsets[-1]), offsets + zero)


def _shell(values: Values) -> Values:
    """`values` with arrays of the same capacity that hold nothing, so that concrete rows stay concrete under grad."""
    return map_fields(
        lambda x: wrap(_shell(x.values), x.offsets) if is_ragged(x) else np.empty((len(x), 0), np.int8), values
    )


def _refill(shell: Values, values: Values) -> Values:
    return map_fields(lambda s, x: wrap(_refill(s.values, x.values), s.offsets) if is_ragged(s) else x, shell, values)


def _wrap_checked(build: Any, op: str, values: Values, sizes: Any, device: Any, capacity: Capacity) -> Ragged:
    values, sizes = placed(op, device, as_values(op, values), sizes)
    if placement.is_traced(values):
        x = _refill(build(_shell(values), sizes, op=op), wrap(values, sizes))
    else:
        x = build(values, sizes, op=op)
    return with_capacity(x, capacity, op)


@compiled
def _from_offsets(values: Values, offsets: Array, *, op: str) -> Ragged:
    offsets = dtypes.to_int32(offsets)
    message = f"jragged.{op}: offsets must start at 0, but start at {{0}}. Slice values and subtract offsets[0]."
    zero = checks.require(offsets[0] != 0, ValueError, message, offsets[0])
    zero += checks.require(
        jnp.any(offsets[1:] < offsets[:-1]) & (offsets[0] == 0),
        ValueError,
        f"jragged.{op}: offsets must never decrease, but offsets[{{0}}] is {{1}} and the next is {{2}}.",
        offsets,
        explain=lambda offsets: checks.at_first(offsets[1:] < offsets[:-1], offsets[:-1], offsets[1:]),
    )
    return _over(op, values, offsets + zero, "the offsets end at")


@compiled
def _from_lengths(values: Values, lengths: Array, *, op: str) -> Ragged:
    return _over(op, values, checked_offsets(op, lengths), "the lengths add up to")


def from_offsets(
    values: Values, offsets: ArrayLike, /, *, capacity: Capacity = None, device: Device | None = None
) -> Ragged:
    """Rows `values[offsets[i]:offsets[i + 1]]`. A JAX array is shared, not copied.

    Args:
        values: An array, a `Ragged` or a dict of these. Items from `offsets[-1]` on become spare slots.
        offsets: Integers that start at 0 and never decrease.
        capacity: The number of slots, by default `len(values)`. Any other needs a copy.
        device: Where to put the result, by default beside the inputs.

    Examples:
        >>> jrg.from_offsets(jnp.arange(6), [0, 2, 2, 5]).tolist()
        [[0, 1], [], [2, 3, 4]]
    """
    op = "from_offsets"
    vector = as_vector(op, "offsets", offsets)
    if len(vector) == 0:
        raise ValueError(f"jragged.{op}: offsets is empty, but needs nrows + 1 entries. Pass [0] for no rows.")
    return _wrap_checked(_from_offsets, op, values, vector, device, capacity)


def from_lengths(
    values: Values, lengths: ArrayLike, /, *, capacity: Capacity = None, device: Device | None = None
) -> Ragged:
    """Consecutive rows of the given lengths. A JAX array is shared, not copied.

    Args:
        values: An array, a `Ragged` or a dict of these. Items that are left over become spare slots.
        lengths: One integer a row.
        capacity: The number of slots, by default `len(values)`. Any other needs a copy.
        device: Where to put the result, by default beside the inputs.

    Examples:
        >>> jrg.from_lengths(jnp.arange(6), [2, 0, 3]).tolist()
        [[0, 1], [], [2, 3, 4]]
    """
    return over_lengths("from_lengths", values, lengths, capacity, device)


def over_lengths(op: str, values: Values, lengths: Any, capacity: Capacity = None, device: Any = None) -> Ragged:
    """`from_lengths` on behalf of `op`."""
    return _wrap_checked(_from_lengths, op, values, as_vector(op, "lengths", lengths), device, capacity)


@compiled
def _from_segment_ids(values: Values, ids: Array, *, nrows: int) -> Ragged:
    ids = dtypes.to_int32(ids)
    zero = checks.require(
        jnp.any((ids < 0) | (ids > nrows)),
        IndexError,
        f"jragged.from_segment_ids: ids[{{0}}] is {{1}}, but there are {nrows} rows. Raise nrows or mend the ids.",
        ids,
        explain=lambda ids: checks.at_first((ids < 0) | (ids > nrows), ids),
    )
    order, offsets = K.group(ids + zero, nrows)
    order = K.keep_live(order, offsets[-1], -1)
    return wrap(gather_items(values, order, SizeResolver("from_segment_ids"), 1, within=True), offsets + zero)


def from_segment_ids(
    values: Values, ids: ArrayLike, /, nrows: int, *, capacity: Capacity = None, device: Device | None = None
) -> Ragged:
    """Group items by row: row `i` is `values[ids == i]`, in the order given.

    Args:
        values: An array, a `Ragged` or a dict of these.
        ids: Each item's row, in any order. The id `nrows` marks a spare slot, as in `segment_ids`.
        nrows: The number of rows.
        capacity: The number of slots, by default `len(values)`.
        device: Where to put the result, by default beside the inputs.

    Examples:
        >>> jrg.from_segment_ids(jnp.array([10, 20, 30]), [2, 0, 2], 4).tolist()
        [[20], [], [10, 30], []]
    """
    op = "from_segment_ids"
    values, vector = placed(op, device, as_values(op, values), as_vector(op, "ids", ids))
    if len(vector) != slot_count(values):
        raise ValueError(f"jragged.{op}: there are {slot_count(values)} items but {len(vector)} ids. Give one each.")
    return with_capacity(_from_segment_ids(values, vector, nrows=dtypes.static_int(op, "nrows", nrows)), capacity, op)


@sized
def _from_padded(dense: Values, lengths: Array | None, mask: Array | None, *, room: SizeResolver) -> Ragged:
    nrows, width = jax.tree.leaves(dense)[0].shape[:2]
    flat = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), dense)
    if mask is not None:
        offsets, capacity = room.fit(K.prefix(mask.sum(1, dtype=jnp.int32)), 1, "the mask keeps")
        return wrap(resize(jax.tree.map(lambda array: K.compress(array, mask.ravel()), flat), capacity), offsets)
    assert lengths is not None
    lengths = dtypes.to_int32(lengths)
    message = f"jragged.{room.op}: lengths[{{0}}] is {{1}}, but the padded rows have only {width} items."
    zero = checks.require(
        jnp.any(lengths > width), ValueError, message, lengths, explain=lambda n: checks.at_first(n > width, n)
    )
    offsets, capacity = room.fit(checked_offsets(room.op, lengths + zero), 1, "the rows hold")
    return wrap(copy_items([flat], K.iota(nrows) * width, offsets, capacity, room, 1), offsets)


def from_padded(
    dense: Values,
    /,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    capacity: Capacity = None,
    device: Device | None = None,
) -> Ragged:
    """Drop the padding: row `i` is `dense[i, :lengths[i]]`, or `dense[i][mask[i]]`.

    Args:
        dense: An array `[nrows, width, *item]`, or a dict of them.
        lengths: How many leading items of each row are real.
        mask: Instead of `lengths`, booleans `[nrows, width]` that are true on real items.
        capacity: The number of slots: exact by default, and required when `lengths` or `mask` is traced.
        device: Where to put the result, by default beside the inputs.

    Examples:
        >>> jrg.from_padded(jnp.array([[1, 2, 0], [3, 0, 0]]), lengths=[2, 1]).tolist()
        [[1, 2], [3]]
    """
    op = "from_padded"
    if (lengths is None) == (mask is None):
        raise TypeError(f"jragged.{op}: pass one of lengths= and mask=. For rows of equal length use jragged.asarray.")
    dense, lengths, mask = placed(
        op,
        device,
        narrowed_fields(op, as_values(op, dense), merged=2),
        None if lengths is None else as_vector(op, "lengths", lengths),
        dtypes.as_operand(op, mask),
    )
    rows = jnp.shape(lengths if mask is None else mask)
    for array in jax.tree.leaves(dense, is_leaf=is_ragged):
        if is_ragged(array) or array.ndim < 2 or array.shape[: 1 if mask is None else 2] != rows:
            name = "lengths" if mask is None else "mask"
            raise ValueError(
                f"jragged.{op}: dense must be [nrows, width, ...] to match {name} {rows}, but is {array.shape}."
            )
        dtypes.static_int(op, "nrows * width", array.shape[0] * array.shape[1])
    if mask is not None and jnp.result_type(mask) != jnp.bool_:
        raise TypeError(f"jragged.{op}: mask must be boolean, but has dtype {jnp.result_type(mask)}. Pass mask != 0.")
    return _from_padded(dense, lengths, mask, op=op, capacity=capacity)


@compiled
def _from_equal_rows(flat: Values, *, nrows: int, length: int) -> Ragged:
    return wrap(flat, equal_offsets(nrows, length))


def from_equal_rows(flat: Values, *, nrows: int, length: int) -> Any:
    """`nrows` rows of one length over `flat`, which is shared. The offsets are concrete even if `flat` is traced."""
    if placement.is_traced(flat):
        return wrap(flat, placement.place("asarray", np.arange(nrows + 1, dtype=np.int32) * np.int32(length)))
    return _from_equal_rows(flat, nrows=nrows, length=length)


@unshared
def with_values(x: Ragged, values: Values) -> Ragged:
    """`x` over other values."""
    op = "with_values"
    require_valid(op, x)
    depth = stack_ndim(x)
    offsets, values = placement.place(op, (x.offsets, as_values(op, values, depth)))
    size, lead = slot_count(values, depth), jax.tree.leaves(values)[0].shape[:depth]
    if size != x.capacity or lead != offsets.shape[:depth]:
        raise ValueError(
            f"jragged.{op}: x has shape {x.shape} and capacity {x.capacity}, but values has leading sizes "
            f"{(*lead, size)}. Use jragged.from_offsets(values, x.offsets) for another capacity."
        )
    return (
        _sealed(wrap(values, offsets))
        if has_ragged(values)
        else wrap(values, offsets, Known(is_valid=x._known.is_valid))
    )


@compiled
def _sealed(x: Ragged) -> Ragged:
    return map_stack("with_values", lambda x: wrap(seal(x.values, x.offsets[-1]), x.offsets), x)


def to_device(x: Ragged, device: Device) -> Ragged:
    """`x` committed to `device`."""
    placement.require_device("to_device", device)
    return placed_apart(placed("to_device", device, x)[0], x)
