"""Records: named fields that share one set of rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Capacity, Ragged, is_ragged, levels, wrap
from jragged._array.structure import as_fills, map_fields, map_filling, require_ragged, with_flat
from jragged._core.placement import Device
from jragged._dispatch.broadcast import nest, share_rows, spread_like
from jragged._dispatch.compiling import compiled
from jragged._dispatch.sizing import SizeResolver, with_capacity
from jragged._dispatch.stacks import map_stack, rowwise
from jragged._ops.arguments import as_operand, placed
from jragged._ops.items import join_rows, require_alike, take_rows


@rowwise
def _zip(like: Ragged, *fields: Any, op: str, names: tuple[str, ...]) -> Ragged:
    spread = [spread_like(op, like, x, 1, f"field {names[i]!r}") for i, x in enumerate(fields)]
    offsets, values = share_rows(op, spread, 1)
    return nest(offsets, {name: values[i] for i, name in enumerate(names)})


def _require_name(op: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"jragged.{op}: a field's name must be a str, but is {name!r}.")


def zip(
    fields: Mapping[str, Ragged | ArrayLike], /, *, capacity: Capacity = None, device: Device | None = None
) -> Ragged:
    """Records whose fields are these arrays. Their outermost rows must have the same lengths.

    A scalar, or an array with an entry for each row, is given to all items of the row.

    Examples:
        >>> muons = jrg.zip({"pt": jrg.asarray([[10.0, 30.0], []]), "charge": jrg.asarray([[1, -1], []])})
        >>> muons[muons["pt"] > 20].tolist()
        [[{'charge': -1, 'pt': 30.0}], []]
    """
    op = "zip"
    if not isinstance(fields, Mapping) or not any(map(is_ragged, fields.values())):
        raise TypeError(f"jragged.{op}: pass a dict of one or more Ragged, as in jragged.zip({{'a': x, 'b': y}}).")
    for name in fields:
        _require_name(op, name)
    given = placed(op, device, *(as_operand(op, field) for field in fields.values()))
    return with_capacity(_zip(next(filter(is_ragged, given)), *given, op=op, names=tuple(fields)), capacity, op)


def get_field(x: Ragged, names: str | Sequence[str]) -> Ragged:
    """One field, or a record of several."""
    for name in [names] if isinstance(names, str) else names:
        if name not in x.fields:
            raise KeyError(f"jragged: there is no field {name!r}; the fields are {x.fields}.")
    flat = x.flat_values
    return with_flat(x, flat[names] if isinstance(names, str) else {name: flat[name] for name in sorted(names)})


@rowwise
def _with_field(x: Ragged, value: Any, *, op: str, name: str) -> Ragged:
    rank = len(levels(x))
    offsets, (fields, field) = share_rows(op, [x, spread_like(op, x, value, rank, "value")], rank)
    return nest(offsets, {**fields, name: field})


def with_field(x: Ragged, name: str, value: Ragged | ArrayLike) -> Ragged:
    """`x` with one field added or replaced."""
    op = "with_field"
    _require_name(op, name)
    if not x.fields:
        raise TypeError(f"jragged.{op}: x does not hold records. Make some with jragged.zip.")
    return _with_field(x, as_operand(op, value), op=op, name=name)


@compiled
def _choose(condition: Any, x: Any, y: Any, *, op: str) -> Ragged:
    def member(condition: Any, x: Any, y: Any) -> Ragged:
        like = x if is_ragged(x) and x.fields else y
        rank, sides = len(levels(like)), [side for side in (x, y) if is_ragged(side)]
        offsets, (flags, *fields) = share_rows(op, [spread_like(op, like, condition, rank, "condition"), *sides], rank)
        if not isinstance(flags, jax.Array) or flags.ndim > 1 or any(len(levels(side)) != rank for side in sides):
            raise ValueError(
                f"jragged.{op}: records of shape {like.shape} need one flag each, and others of that shape."
            )
        require_alike(op, fields)
        flags = flags.astype(bool) == is_ragged(x)  # True for the first of the fields.

        def between(a: Any, b: Any) -> Any:
            if not is_ragged(a):
                return jnp.where(K.column(flags, a), a, b)
            index = K.keep_live(K.iota(len(flags)) + jnp.where(flags, 0, len(flags)), offsets[-1][-1], -1)
            return take_rows(join_rows([a, b], SizeResolver(op)), index, SizeResolver(op), within=True)

        def or_fill(field: Any, fill: Any) -> Any:
            return between(
                field, wrap(field.values, 0 * field.offsets) if is_ragged(field) else jnp.full_like(field, fill)
            )

        if len(fields) == 2:
            return nest(offsets, map_fields(between, *fields))
        return nest(offsets, map_filling(or_fill, fields[0], y if is_ragged(x) else x))

    return map_stack(op, member, condition, x, y)


def choose_records(condition: Any, x: Any, y: Any) -> Ragged:
    """`where` for records."""
    op, like = "where", x if is_ragged(x) and x.fields else y
    x, y = (require_ragged(op, side) if is_ragged(side) else as_fills(op, side, like.dtype) for side in (x, y))
    return _choose(as_operand(op, condition), x, y, op=op)
