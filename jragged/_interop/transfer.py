"""What all readers and writers share: the way between host trees and arrays on a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jragged._array import is_ragged, slot_count, wrap
from jragged._array.structure import map_fields, require_ragged
from jragged._core import dtypes
from jragged._core.placement import Device
from jragged._ops import host
from jragged._ops.building import buffers


def name_of(path: Sequence[str]) -> str:
    """What an error calls the column at `path`."""
    return f"column {'.'.join(path)!r}" if path else "the array"


def for_column(option: Any, path: Sequence[str]) -> Any:
    """An option's value for the column at `path`, if it is a dict by column. A column left out gets None."""
    for name in path:
        option = option.get(name) if isinstance(option, dict) else option
    return None if isinstance(option, dict) else option


def require_columns(op: str, tree: Any, **options: Any) -> None:
    """Refuse an option that is a dict, and names a column that `tree` lacks."""
    fields = tree.flat_values if is_ragged(tree) else tree
    known = list(fields) if isinstance(fields, dict) else []
    for name, option in options.items():
        for column in option if isinstance(option, dict) else ():
            if column not in known:
                raise ValueError(f"jragged.{op}: {name} names the column {column!r}, but the columns are {known}.")
            require_columns(op, fields[column], **{name: option[column]})


def require_views(op: str, tree: Any, originals: Sequence[np.ndarray]) -> None:
    """For `copy=False`: refuse values that reading has copied out of the `originals` already."""

    def one(field: Any) -> None:
        if is_ragged(field):
            map_fields(one, field.values)
        elif field.size and not any(np.may_share_memory(field, original) for original in originals):
            raise buffers.cannot_share(op, "they do not lie end to end in one plain buffer")

    map_fields(one, tree)


def place(op: str, tree: Any, dtype: Any, copy: bool | None, device: Device | None, path: tuple[str, ...] = ()) -> Any:
    """A tree of host offsets and values on `device`, with the values shared or copied as `copy` says."""
    if isinstance(tree, dict):
        return {name: place(op, tree[name], dtype, copy, device, (*path, name)) for name in tree}
    if is_ragged(tree):
        offsets = tree.offsets
        if offsets[0] != 0 or offsets[-1] != slot_count(tree.values) or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(f"jragged.{op}: the offsets of {name_of(path)} decrease or leave its values. Mend them.")
        values = place(op, tree.values, dtype, copy, device, path)
        dtypes.static_int(op, "the number of items", offsets[-1])
        return wrap(values, buffers.import_array(op, offsets, np.int32, True, device))
    try:
        # Another library's memory may be written to, even where it looks like a JAX array or like bytes.
        return buffers.import_array(op, tree, for_column(dtype, path), True if copy is None else copy, device)
    except (OverflowError, TypeError, ValueError) as error:
        raise type(error)(f"{error} (In {name_of(path)}.)" if path else str(error)) from None


def columns(op: str, x: Any) -> Any:
    """A `Ragged`, or a dict of columns, as a host tree without spare slots."""
    if not isinstance(x, dict):
        require_ragged(op, x)
    tree = host.fetch(op, x)
    host.row_count(op, tree)
    return host.trimmed(tree)
