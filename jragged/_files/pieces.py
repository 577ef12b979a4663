"""Pieces of one data set, which must all have the same columns."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jragged._array import is_ragged, wrap
from jragged._array.structure import map_fields
from jragged._ops import host


def _columns(tree: Any, name: str = "piece") -> dict[str, np.ndarray]:
    """The arrays of numbers in a host tree. In their names, `[:]` stands for a ragged axis."""
    found: dict[str, np.ndarray] = {}
    for path, field in jax.tree.leaves_with_path(tree, is_leaf=is_ragged):
        own = name + jax.tree_util.keystr(path)
        found |= _columns(field.values, f"{own}[:]") if is_ragged(field) else {own: field}
    return found


def _type(array: np.ndarray) -> str:
    return array.dtype.name + (f" items of shape {array.shape[1:]}" if array.ndim > 1 else "")


def empty_like(tree: Any) -> Any:
    """A host tree with the columns of `tree` and no rows, which keeps none of its memory."""
    return host.join([host.trimmed(tree, 0, 0)])


def _cast_like(tree: Any, like: Any) -> Any:
    def one(field: Any, wanted: Any) -> Any:
        if is_ragged(field):
            return wrap(_cast_like(field.values, wanted.values), field.offsets)
        return field.astype(wanted.dtype, copy=False) if field.size else wanted.reshape(len(field), *wanted.shape[1:])

    return map_fields(one, tree, like)


def conformed(op: str, piece: Any, like: Any) -> Any:
    """The trimmed host tree `piece`, if it has the columns of `like`, which is from `empty_like`.

    A column without items takes the type that it should have, since rows that are all empty have none of their own.
    """
    found = _columns(piece)
    wanted = _columns(like)
    if jax.tree.structure(piece) != jax.tree.structure(like):  # type: ignore[operator]
        raise ValueError(
            f"jragged.{op}: this piece has the columns {list(found)}, but the first had {list(wanted)}. "
            "Give every piece the same columns, with the same ragged axes."
        )
    for name, array in found.items():
        if len(array) and _type(array) != _type(wanted[name]):
            raise TypeError(
                f"jragged.{op}: {name} holds {_type(array)}, but in the first piece it held {_type(wanted[name])}. "
                "Give every piece the same dtypes and item axes, as with astype or dtype=."
            )
    return _cast_like(piece, like)
