"""From ragged to dense arrays and Python lists."""

from __future__ import annotations

import itertools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K
from jragged._array import Fill, Ragged, Values, is_ragged, levels, stack_ndim
from jragged._array.structure import as_fills, map_filling, require_ragged, with_flat
from jragged._array.validity import require_valid_to_leave
from jragged._checks import checks
from jragged._core import dtypes, placement
from jragged._dispatch.compiling import compiled
from jragged._dispatch.max_length import MaxLength, max_lengths, require_length
from jragged._dispatch.stacks import map_stack, rowwise

Side = Literal["left", "right"]


def _pad(x: Ragged, fill: Any, sizes: tuple[int, ...], side: Side, op: str, depth: int = 0) -> Values:
    nrows, width = x.nrows, sizes[depth]
    dtypes.static_int(op, "nrows * max_length", nrows * width)
    offsets = x.offsets + require_length(op, x.offsets, width, depth)

    def one(array: Array, fill: Any) -> Array:
        dense = K.pad(array, offsets, width, left=side == "left").reshape(nrows, width, *array.shape[1:])
        if fill is None:
            return dense
        from_side = K.iota(width)[::-1] if side == "left" else K.iota(width)
        is_real = K.column(from_side[None] < jnp.diff(offsets)[:, None], dense)
        return jnp.where(is_real, dense, jnp.full_like(dense, fill))

    def inner(field: Any, fill: Any) -> Values:
        return _pad(field, fill, sizes, side, op, depth + 1) if is_ragged(field) else field

    return map_filling(one, map_filling(inner, x.values, fill), fill)


@compiled
def _to_padded(x: Ragged, fill: Any, *, op: str, sizes: tuple[int, ...], side: Side, mask: bool = False) -> Values:
    def member(x: Ragged) -> Values:
        return _pad(with_flat(x, jnp.ones(levels(x)[-1].capacity, bool)) if mask else x, fill, sizes, side, op)

    if side not in ("left", "right"):
        raise ValueError(f"jragged.{op}: side must be 'left' or 'right', but is {side!r}.")
    return map_stack(op, member, x)


def to_padded(x: Ragged, /, *, max_length: MaxLength = None, fill_value: Fill = 0, side: Side = "right") -> Values:
    """A dense array in which each row is padded to one length. Records give a dict of such arrays.

    Args:
        x: The rows.
        max_length: The padded length, or a tuple with one for each ragged axis. It is the longest row by default, and
            required under `jit`. A longer row is an error.
        fill_value: What to pad with. Records take one value, or a dict with one for each field.
        side: Where the padding goes.

    Examples:
        >>> jrg.to_padded(jrg.asarray([[1, 2], [], [3]]), fill_value=-1).tolist()
        [[1, 2], [-1, -1], [3, -1]]
    """
    op = "to_padded"
    sizes = max_lengths(op, require_ragged(op, x), max_length)
    is_zero = type(fill_value) in (int, bool) and fill_value == 0
    return _to_padded(x, None if is_zero else as_fills(op, fill_value, x.dtype), op=op, sizes=sizes, side=side)


def padding_mask(x: Ragged, /, *, max_length: MaxLength = None, side: Side = "right") -> Array:
    """True where `to_padded` has a real item. The mask has no item axes.

    Examples:
        >>> jrg.padding_mask(jrg.asarray([[1, 2], [3]]), max_length=3).tolist()
        [[True, True, False], [True, False, False]]
    """
    op = "padding_mask"
    sizes = max_lengths(op, with_flat(require_ragged(op, x), None), max_length)
    return _to_padded(x, None, op=op, sizes=sizes, side=side, mask=True)


@rowwise
def _segment_ids(x: Ragged, *, op: str) -> Array:
    return K.row_ids(x.offsets, x.capacity)


def segment_ids(x: Ragged, /) -> Array:
    """The row of each slot of `x.values`. Spare slots get `nrows`, which `jax.ops.segment_sum` drops.

    Examples:
        >>> jrg.segment_ids(jrg.asarray([[1, 2], [], [3]], capacity=4)).tolist()
        [0, 0, 2, 3]
    """
    return _segment_ids(x, op="segment_ids")


def _items(values: Values, count: int) -> list[Any]:
    if isinstance(values, dict):
        columns = [_items(field, count) for field in values.values()]
        return [dict(zip(values, record, strict=True)) for record in zip(*columns, strict=True)]
    if isinstance(values, Ragged):
        offsets = values.offsets[: count + 1].tolist()
        items = _items(values.values, offsets[-1])
        return [items[start:stop] for start, stop in itertools.pairwise(offsets)]
    return values[:count].tolist()


def _members(x: Ragged) -> list[Any]:
    if stack_ndim(x):
        return [_members(jax.tree.map(lambda leaf, i=i: leaf[i], x)) for i in range(len(x))]
    return _items(x, x.nrows)


def tolist(x: Ragged) -> list[Any]:
    """The rows as nested Python lists."""
    if placement.is_traced(x):
        raise checks.TracedSizeError(
            "jragged.tolist: x is being traced. Return it from the transformed function first."
        )
    require_valid_to_leave("tolist", x)
    return _members(jax.device_get(x))
