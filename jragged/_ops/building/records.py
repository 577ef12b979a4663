"""Records: named fields that share one set of rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jragged._core.placement import Device
from jragged._ragged import Capacity, Ragged, levels
from jragged._ragged.arguments import placed
from jragged._ragged.broadcast import nest, share_rows
from jragged._ragged.capacity import with_capacity
from jragged._ragged.structure import require_ragged, rowwise, with_flat


@rowwise
def _zip(*xs: Ragged, op: str, names: tuple[str, ...]) -> Ragged:
    offsets, values = share_rows(op, xs, 1)
    return nest(offsets, {name: values[i] for i, name in enumerate(names)})


def _require_name(op: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"jragged.{op}: a field's name must be a str, but is {name!r}.")


def zip(fields: Mapping[str, Ragged], /, *, capacity: Capacity = None, device: Device | None = None) -> Ragged:
    """Records whose fields are these arrays. Their outermost rows must have the same lengths.

    Examples:
        >>> muons = jrg.zip({"pt": jrg.asarray([[10.0, 30.0], []]), "charge": jrg.asarray([[1, -1], []])})
        >>> muons[muons["pt"] > 20].tolist()
        [[{'charge': -1, 'pt': 30.0}], []]
    """
    op = "zip"
    if not isinstance(fields, Mapping) or not fields:
        raise TypeError(f"jragged.{op}: pass a dict of one or more Ragged, as in jragged.zip({{'a': x, 'b': y}}).")
    for name, field in fields.items():
        _require_name(op, name)
        require_ragged(op, field, f"field {name!r}")
    return with_capacity(_zip(*placed(op, device, *fields.values()), op=op, names=tuple(fields)), capacity, op)


def get_field(x: Ragged, names: str | Sequence[str]) -> Ragged:
    """One field, or a record of several."""
    for name in [names] if isinstance(names, str) else names:
        if name not in x.fields:
            raise KeyError(f"jragged: there is no field {name!r}; the fields are {x.fields}.")
    flat = x.flat_values
    return with_flat(x, flat[names] if isinstance(names, str) else {name: flat[name] for name in sorted(names)})


@rowwise
def _with_field(x: Ragged, value: Ragged, *, op: str, name: str) -> Ragged:
    offsets, (fields, field) = share_rows(op, [x, value], len(levels(x)))
    return nest(offsets, {**fields, name: field})


def with_field(x: Ragged, name: str, value: Ragged) -> Ragged:
    """`x` with one field added or replaced."""
    op = "with_field"
    _require_name(op, name)
    if not x.fields:
        raise TypeError(f"jragged.{op}: x does not hold records. Make some with jragged.zip.")
    if len(levels(require_ragged(op, value, "value"))) < len(levels(x)):
        raise ValueError(f"jragged.{op}: the records have shape {x.shape}, but the field has shape {value.shape}.")
    return _with_field(x, value, op=op, name=name)
