"""`asarray`: tells its sources apart and hands each to its reader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jragged._array import Capacity, Ragged, Values, is_ragged, levels, stack_ndim, wrap
from jragged._array.sharing import placed_apart
from jragged._array.structure import map_fields
from jragged._array.validity import mark_valid, require_valid
from jragged._core import dtypes, optional, placement
from jragged._core.placement import Device
from jragged._dispatch.sizing import with_capacity
from jragged._interop import foreign, lists
from jragged._ops.building import buffers
from jragged._ops.building.from_values import from_equal_rows

_OP = "asarray"


def _of_rank(x: Ragged, rank: int | None) -> Ragged:
    if rank not in (None, len(levels(x))):
        raise ValueError(f"jragged.{_OP}: ragged_rank is {rank}, but the rows have shape {x.shape}. Leave it out.")
    return x


def _from_ragged(x: Ragged, dtype: Any, copy: bool | None, device: Device | None) -> Ragged:
    def one(field: Any) -> Values:
        if is_ragged(field):
            offsets = buffers.import_array(_OP, field.offsets, None, copy or None, device)
            return wrap(map_fields(one, field.values), offsets)
        return buffers.import_array(_OP, field, dtype, copy, device)

    return placed_apart(one(x), x, copies_values=False)


def _from_rows(rows: Sequence[Any], dtype: Any, copy: bool | None, rank: int | None, device: Device | None) -> Ragged:
    if copy is False:
        raise buffers.cannot_share(_OP, "separate rows must be joined into one buffer")
    x = lists.from_sequence(rows, dtype, rank)
    if device is None:
        device = placement.committed_sharding(_OP, lists.committed_inputs(rows))
    adopted = jax.tree.map(lambda leaf: buffers.adopt(leaf, device) if isinstance(leaf, np.ndarray) else leaf, x)
    return mark_valid(placement.place(_OP, adopted, device))


def _from_dense(source: Any, dtype: Any, copy: bool | None, rank: int | None, device: Device | None) -> Ragged:
    array = buffers.as_array(_OP, source, copy)
    if array.dtype == object and array.ndim:
        return _from_rows(list(array), dtype, copy, rank, device)
    dtypes.require_numeric(_OP, array.dtype)
    rank = rank or 1
    if array.ndim <= rank:
        raise ValueError(
            f"jragged.{_OP}: a dense array needs {rank + 1} or more axes, but has shape {array.shape}. "
            "To cut a flat array into rows, use jragged.from_lengths."
        )
    x: Any = buffers.import_array(_OP, array, dtype, buffers.copy_for(source, array, copy), device, merged=rank + 1)
    for axis in range(rank, 0, -1):
        x = from_equal_rows(x, nrows=int(np.prod(array.shape[:axis])), length=array.shape[axis])
    return x


def asarray(
    obj: Any,
    /,
    *,
    dtype: DTypeLike | None = None,
    copy: bool | None = None,
    ragged_rank: int | None = None,
    capacity: Capacity = None,
    device: Device | None = None,
) -> Ragged:
    """Make a `Ragged` from rows.

    Args:
        obj: Nested lists, in which dicts are records; a sequence of arrays, whose trailing axes stay dense; a dense
            NumPy, JAX, DLPack or buffer-protocol array, as rows of equal length; an Arrow, Polars, pandas or Hugging
            Face column of lists; an Awkward array; a nested tensor; a SciPy sparse matrix or JAX's `BCSR`, as records
            of `data` and `indices`; or a `Ragged`.
        dtype: The dtype of the elements. Empty rows have no say in the default. Integers that do not fit raise.
            Without it, so do 64-bit floats that float32 would destroy, such as timestamps.
        copy: True always copies. False shares the values, or raises and says why it cannot; a later write to shared
            memory then changes the result. None shares only what is immutable: JAX arrays and `bytes`.
        ragged_rank: The number of ragged axes: by default every level of lists, and one for arrays.
        capacity: The number of slots, or a tuple for several ragged axes, outermost first. Exact by default.
        device: Where to put the result, by default beside the committed inputs.

    Examples:
        >>> jrg.asarray([[1, 2, 3], [], [4]]).lengths.tolist()
        [3, 0, 1]
        >>> jrg.asarray([np.ones((2, 8)), np.ones((5, 8))]).shape
        (2, None, 8)
        >>> jrg.asarray([[[1, 2]], [[3, 4], [5, 6]]], ragged_rank=1).shape
        (2, None, 2)
    """
    dtype = dtypes.optional(dtype)
    rank = None if ragged_rank is None else dtypes.static_int(_OP, "ragged_rank", ragged_rank, 1)
    if device is not None:
        placement.require_device(_OP, device)
        placement.require_whole_rows(_OP, device, stack_ndim(obj) if is_ragged(obj) else 0)
    if isinstance(obj, Ragged):
        require_valid(_OP, obj)
        x = _from_ragged(_of_rank(obj, rank), dtype, copy, device)
    elif (found := foreign.read(_OP, obj, dtype, copy, rank, device)) is not None:
        x = _of_rank(found, rank)
    elif isinstance(obj, (str, Mapping)) or obj is None:
        hint = "For records of columns use jragged.zip." if isinstance(obj, Mapping) else "Pass rows of numbers."
        raise TypeError(
            f"jragged.{_OP}: cannot read {'strings' if isinstance(obj, str) else type(obj).__name__}. {hint}"
        )
    elif isinstance(obj, (list, tuple, range, Iterator)) or optional.is_instance(obj, "datasets", "Column"):
        x = _from_rows(obj if isinstance(obj, list) else list(obj), dtype, copy, rank, device)
    else:
        x = _from_dense(obj, dtype, copy, rank, device)
    fitted = with_capacity(x, capacity, _OP)
    if copy is False and jax.tree.map(np.shape, fitted.flat_values) != jax.tree.map(np.shape, x.flat_values):
        raise buffers.cannot_share(_OP, f"capacity={capacity} needs a buffer of another size")
    return fitted
