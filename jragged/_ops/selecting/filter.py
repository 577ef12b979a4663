"""Selection by a mask."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Ragged, is_ragged, levels, stack_ndim
from jragged._array.structure import require_ragged
from jragged._core import dtypes
from jragged._dispatch.broadcast import nest, share_rows
from jragged._dispatch.sizing import SizeResolver, sized
from jragged._dispatch.stacks import rowwise
from jragged._ops.items import compress_items, take_rows, true_positions


@rowwise
def _filter_items(x: Ragged, mask: Ragged, *, op: str) -> Ragged:
    axis = len(levels(mask))
    if axis > len(levels(x)) or mask.flat_values.ndim > 1:
        raise IndexError(
            f"jragged.{op}: a mask must end with a ragged axis of x, but has shape {mask.shape} where x has {x.shape}. "
            "Reduce it over the item axes with any or all."
        )
    (*outer, offsets), (values, flags) = share_rows(op, [x, mask], axis)
    flags = K.zero_spares(flags, offsets[-1])
    return nest([*outer, K.ranks(flags, offsets)], compress_items(values, flags, SizeResolver(op), axis))


@sized
def _filter_rows(x: Ragged, mask: Array, *, room: SizeResolver) -> Ragged:
    count = room.read(
        mask.sum(dtype=jnp.int32),
        "To empty the unwanted rows instead, use x[:, :jnp.where(mask, x.lengths, 0)].",
    )
    return take_rows(x, true_positions(mask)[:count], room, within=True)


def filter(x: Ragged, mask: Ragged | ArrayLike, /) -> Ragged:
    """Keep the items where `mask` is true: `[row[m] for row, m in zip(x, mask)]`, the same as `x[mask]`.

    Args:
        x: The rows. Records and inner rows are kept whole, and so is the capacity.
        mask: A boolean `Ragged` with the same row lengths; its last axis is the one filtered. A dense `[nrows]` mask
            chooses whole rows instead, and must be concrete.

    Examples:
        >>> x = jrg.asarray([[1, 5, 2], [], [7]])
        >>> jrg.filter(x, x > 1).tolist()
        [[5, 2], [], [7]]
    """
    op = "filter"
    require_ragged(op, x)
    flags = dtypes.as_operand(op, mask)
    if getattr(flags, "dtype", None) != jnp.dtype(bool):
        raise TypeError(f"jragged.{op}: the mask must be a boolean array. Compare first, as in x[x > 0].")
    if is_ragged(flags):
        return _filter_items(x, flags, op=op)
    if stack_ndim(x) or flags.shape != (x.nrows,):
        raise IndexError(f"jragged.{op}: a dense mask has one entry a row, but has shape {flags.shape} for {x.shape}.")
    return _filter_rows(x, flags, op=op)
