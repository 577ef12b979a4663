"""Awkward Array."""

from __future__ import annotations

from typing import Any

import numpy as np

from jragged._array import is_ragged, wrap
from jragged._core import optional
from jragged._interop import transfer
from jragged._ops import host


def _read(op: str, ak: Any, layout: Any, path: tuple[str, ...], *, as_rows: bool = False) -> Any:
    name = transfer.name_of(path)
    if layout.is_union or layout.parameter("__array__") in ("string", "bytestring"):
        raise TypeError(
            f"jragged.{op}: {name} holds {layout.form.type}, but only numbers, booleans, lists and records can be "
            "stored. Encode it as numbers, or leave it out."
        )
    if layout.is_option or layout.is_indexed:
        present = layout.project()
        if present.length < layout.length:
            raise ValueError(
                f"jragged.{op}: {name} has {layout.length - present.length} missing values. "
                "Use ak.fill_none or ak.drop_none first."
            )
        return _read(op, ak, present, path, as_rows=as_rows)
    if layout.is_record:
        if not layout.fields:
            raise ValueError(f"jragged.{op}: {name} holds records with no field. Leave it out.")
        return {field: _read(op, ak, layout[field], (*path, field)) for field in layout.fields}
    if layout.is_unknown:
        return np.zeros(0)
    if layout.is_numpy and not (as_rows and layout.data.ndim > 1):
        return np.asarray(layout.data)
    if layout.is_numpy or layout.is_regular:
        layout = layout.to_RegularArray()
        items = _read(op, ak, layout.content[: layout.length * layout.size], path)
        if isinstance(items, np.ndarray) and not as_rows:
            return items.reshape(layout.length, layout.size, *items.shape[1:])
        return wrap(items, host.offsets_of(np.full(layout.length, layout.size)))
    layout = layout.to_ListOffsetArray64(True)
    offsets = np.asarray(layout.offsets.data)
    return wrap(_read(op, ak, layout.content[: int(offsets[-1])], path), offsets)


def read(op: str, array: Any, copy: bool | None) -> Any:
    """An `ak.Array` as a host tree."""
    ak = optional.require(op, "awkward")
    layout = ak.to_backend(array, "cpu").layout
    if fault := ak.validity_error(layout):
        raise ValueError(f"jragged.{op}: the Awkward array is not valid: {fault}")
    tree = _read(op, ak, layout, (), as_rows=True)
    if copy is False:
        transfer.require_views(op, tree, list(ak.to_buffers(array)[2].values()))
    return tree


def _write(op: str, ak: Any, part: Any) -> Any:
    if isinstance(part, dict):
        return ak.contents.RecordArray([_write(op, ak, field) for field in part.values()], list(part))
    if is_ragged(part):
        return ak.contents.ListOffsetArray(ak.index.Index64(part.offsets.astype(np.int64)), _write(op, ak, part.values))
    if part.dtype.kind not in "biufc" or part.dtype.name.startswith("float8"):
        raise TypeError(f"jragged.{op}: Awkward has no {part.dtype}. Convert it first, as with x.astype(jnp.float32).")
    return ak.contents.NumpyArray(part)


def to_awkward(x: Any, /) -> Any:
    """A `Ragged`, or a dict of columns, as an `awkward.Array`. On a CPU the numbers are shared, read-only.

    Examples:
        >>> print(jrg.to_awkward(jrg.asarray([[1, 2], [], [3]])).type)
        3 * var * int32
    """
    op = "to_awkward"
    ak = optional.require(op, "awkward")
    return ak.Array(_write(op, ak, transfer.columns(op, x)))
