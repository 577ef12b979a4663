"""`x[key]`: reads a key and hands each part to the op that does it."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from jragged._array import Ragged, is_ragged, levels, stack_ndim
from jragged._array.sharing import unshared
from jragged._array.structure import has_ragged, map_fields, require_ragged, with_flat
from jragged._checks import checks
from jragged._core import dtypes, placement
from jragged._dispatch.compiling import compiled
from jragged._dispatch.poisoning import one_op
from jragged._ops.arguments import as_index, in_range
from jragged._ops.building.records import get_field
from jragged._ops.selecting import slicing
from jragged._ops.selecting.filter import filter
from jragged._ops.selecting.take import row, take, take_points
from jragged._ops.selecting.take_along import take_along_axis

_OP = "getitem"
_ALL = slice(None)


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part.start is None and part.stop is None and part.step is None


def _is_mask(part: Any) -> bool:
    return getattr(part, "dtype", None) == np.dtype(bool)


def _spelled_out(x: Ragged, key: Any) -> list[Any]:
    """`key` with lists as arrays and the ellipsis as slices."""
    parts = [dtypes.as_operand(_OP, part) for part in (key if isinstance(key, tuple) else (key,))]
    for part in parts:
        if isinstance(part, (bool, str, float)) or is_ragged(part):
            fix = "Indices are integers." if isinstance(part, (bool, float)) else "Use it alone, in a step of its own."
            raise IndexError(f"jragged.{_OP}: cannot use a {type(part).__name__} in this index. {fix}")
    named = sum(part is not None and part is not Ellipsis for part in parts)
    dots = [i for i, part in enumerate(parts) if part is Ellipsis]
    if named > x.ndim or len(dots) > 1:
        raise IndexError(f"jragged.{_OP}: too many indices for shape {x.shape}.")
    if dots:
        parts[dots[0] : dots[0] + 1] = [_ALL] * (x.ndim - named)
    return parts


@dataclasses.dataclass(frozen=True)
class _Array:
    """Stands in a static key for the next index array, which may be the true positions of a mask."""

    mask_size: int | None = None


def _true_positions(mask: Any) -> np.ndarray:
    if placement.is_traced(mask):
        raise checks.TracedSizeError(f"jragged.{_OP}: a mask on a dense axis must be concrete. Use jragged.where.")
    if mask.ndim != 1:
        raise IndexError(f"jragged.{_OP}: a dense mask must be a vector, but has shape {mask.shape}.")
    return np.flatnonzero(mask)


@compiled
def _index_leaves(tree: Any, *arrays: Any, op: str, key: tuple[Any, ...]) -> Any:
    """`leaf[key]` for dense axes, with range checks. In `key`, slices are tuples."""

    def one(leaf: jax.Array) -> jax.Array:
        parts, sizes, given = [], iter(leaf.shape), iter(arrays)
        for part in key:
            size = None if part is None else next(sizes)
            if isinstance(part, _Array):
                if part.mask_size not in (None, size):
                    raise IndexError(f"jragged.{op}: a mask of size {part.mask_size} meets an axis of size {size}.")
                part = in_range(op, next(given), size, "an axis of size {2}")
            elif isinstance(part, int) and size is not None and not -size <= part < size:
                raise IndexError(f"jragged.{op}: index {part} is out of range for an axis of size {size}.")
            parts.append(slice(*part) if isinstance(part, tuple) else part)
        return leaf[tuple(parts)]

    return jax.tree.map(one, tree)


def _dense(tree: Any, parts: list[Any]) -> Any:
    if all(map(_is_whole, parts)):
        return tree
    key: list[Any] = []
    arrays = []
    for part in parts:
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            key.append(
                tuple(None if n is None else dtypes.static_int(_OP, "a slice of a dense axis", n, None) for n in bounds)
            )
        elif part is None or isinstance(part, (int, np.integer)):
            key.append(part if part is None else int(part))
        elif _is_mask(part):
            key.append(_Array(mask_size=part.size))
            arrays.append(_true_positions(part))
        else:
            key.append(_Array())
            arrays.append(as_index(_OP, part))
    return _index_leaves(tree, *arrays, op=_OP, key=tuple(key))


def _is_array(part: Any) -> bool:
    return getattr(part, "ndim", 0) > 0


def _rest(result: Any, parts: list[Any]) -> Any:
    """What is left of a key, applied to what its first parts gave."""
    return map_fields(lambda field: getitem(field, tuple(parts)) if is_ragged(field) else _dense(field, parts), result)


@one_op
def _by_stack(x: Ragged, parts: list[Any]) -> Any:
    """Apply the parts that fall on stack axes, and those that make new ones."""
    count, left = 0, stack_ndim(x)
    while count < len(parts) and (left or parts[count] is None):
        left -= parts[count] is not None
        count += 1
    x = _dense(x, parts[:count])
    return _by_member(x, parts[count:])


def _by_member(x: Ragged, parts: list[Any]) -> Any:
    depth, rank = stack_ndim(x), len(levels(x))
    ragged, items = parts[: rank + 1], parts[rank + 1 :]
    if any(part is None for part in ragged):
        raise IndexError(
            f"jragged.{_OP}: a new axis cannot come before a ragged one in shape {x.shape}. Use x[..., None]."
        )
    if not ragged:
        return x
    first = ragged[0]
    if any(map(_is_mask, ragged[1:])):
        raise IndexError(f"jragged.{_OP}: a dense mask cannot select along a ragged axis. Use a Ragged one: x[x > 0].")
    if _is_mask(first):
        return _rest(filter(x, first), [_ALL, *parts[1:]])
    if not isinstance(first, slice):
        if np.ndim(first) > 1:
            raise IndexError(
                f"jragged.{_OP}: a dense index of shape {first.shape} is ambiguous. For positions inside each row use "
                "jragged.take_along_axis(x, idx, axis=1); rows are chosen by a vector."
            )
        if len(ragged) > 1 and not isinstance(ragged[1], slice) and not depth:
            points = take_points(x, as_index(_OP, first), as_index(_OP, ragged[1]), op=_OP)
            if _is_array(first) or _is_array(ragged[1]):
                return _rest(points, [_ALL] * max(np.ndim(first), np.ndim(ragged[1])) + parts[2:])
            return _rest(points, [0, *parts[2:]] if has_ragged(x.values) else parts[2:])
        if not _is_array(first):
            return _rest(row(x, as_index(_OP, first), _OP), [_ALL] * depth + parts[1:])
    if sum(map(_is_array, parts)) > 1:
        raise IndexError(f"jragged.{_OP}: index arrays can be paired only on the first two axes. Index in two steps.")
    result: Any = x
    if not _is_whole(first):
        result = slicing.slice_rows(x, first) if isinstance(first, slice) else take(x, first, depth)
    for axis, part in enumerate(ragged[1:], 1):
        if not isinstance(part, slice):
            # Fewer rows are left by now, so only the chosen ones must be long enough.
            kept = [_ALL] * (depth + axis + _is_array(part))
            return _rest(take(result, part, depth + axis), kept + parts[axis + 1 :])
        if not _is_whole(part):
            result = slicing.slice_inside(result, part, depth + axis)
    return _by_item(result, items) if items else result


def _by_item(x: Ragged, parts: list[Any]) -> Ragged:
    if x.fields:
        raise IndexError(f"jragged.{_OP}: records have no item axes. Choose a field first.")
    if any(map(_is_array, parts)) and sum(part is not None and not isinstance(part, slice) for part in parts) > 1:
        # NumPy would move the result's new axis to the front, before the rows.
        raise IndexError(f"jragged.{_OP}: an index array must be the only index on the item axes. Index in two steps.")
    return placement.place(_OP, with_flat(x, _dense(x.flat_values, [_ALL] * (stack_ndim(x) + 1) + parts)))


@unshared
def getitem(x: Ragged, key: Any) -> Any:
    """`x[key]`."""
    require_ragged(_OP, x)
    if isinstance(key, str) or (isinstance(key, list) and key and all(isinstance(name, str) for name in key)):
        return get_field(x, key)
    if is_ragged(key):
        require_ragged(_OP, key)
        if _is_mask(key):
            return filter(x, key)
        return take_along_axis(x, key, stack_ndim(x) + min(len(levels(key)), len(levels(x))))
    return _by_stack(x, _spelled_out(x, key))
