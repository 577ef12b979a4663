"""Between rows and flat tables, which have a line for each item."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jragged import _kernels as K
from jragged._array import Ragged, Values, is_ragged, slot_count, wrap
from jragged._core import dtypes, optional
from jragged._core.placement import Device
from jragged._dispatch.compiling import compiled
from jragged._dispatch.sizing import SizeResolver
from jragged._interop import arrow, transfer
from jragged._ops import host
from jragged._ops.arguments import as_values, placed
from jragged._ops.items import gather_items


def _ranked(op: str, name: str, column: Any) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a column in order, and the place of each line's among them."""
    if arrow.is_arrow(column):
        pa, compute = optional.require(op, "pyarrow"), optional.require(op, "pyarrow.compute")
        column = pa.chunked_array(arrow.as_pyarrow(op, pa, column))
        if column.null_count:
            raise ValueError(f"jragged.{op}: column {name!r} has {column.null_count} nulls. Fill or drop them first.")
        if not pa.types.is_primitive(column.type):  # Hashing first leaves few strings to sort.
            encoded = compute.dictionary_encode(column).combine_chunks()
            words = encoded.dictionary
            words = words.cast(pa.large_string()) if pa.types.is_string_view(words.type) else words
            ranks, spelling = compute.rank(words, tiebreaker="dense").to_numpy() - 1, np.zeros(len(words), np.int64)
            spelling[ranks] = np.arange(len(words))
            used, places = _ranked(op, name, ranks.astype(np.int32)[encoded.indices.to_numpy()])
            return words.take(spelling[used]).to_numpy(zero_copy_only=False), places
        column = column.to_numpy()
    column = np.asarray(jax.device_get(dtypes.as_operand(op, column)))
    if column.ndim != 1:
        raise ValueError(f"jragged.{op}: column {name!r} has shape {column.shape}, but needs one value a line.")
    if column.dtype.kind in "iu" and len(column) and int(column.max()) - int(least := column.min()) < 2 * len(column):
        steps = np.subtract(column, least, dtype=np.int64, casting="unsafe")
        is_present = np.bincount(steps) > 0
        return np.flatnonzero(is_present).astype(column.dtype) + least, (is_present.cumsum(dtype=np.int32) - 1)[steps]
    return np.unique(column, return_inverse=True)


def _groups(op: str, columns: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """`_ranked`, for the combinations of several columns that occur."""
    labels: dict[str, np.ndarray] = {}
    places = np.zeros(0, np.int32)
    for name, column in columns.items():
        own, ranks = _ranked(op, name, column)
        if labels:
            pairs, ranks = _ranked(op, name, places.astype(np.int64) * len(own) + ranks)
            earlier, latest = np.divmod(pairs, max(len(own), 1))
            labels, own = {other: found[earlier] for other, found in labels.items()}, own[latest]
        labels[name], places = own, ranks
    return labels, places


@compiled
def _grouped(values: Values, rows: Array, *orders: Array, op: str, nrows: int) -> Ragged:
    order, offsets = K.group(rows, nrows)
    for key in reversed(orders):
        starts = K.expand(offsets[:-1], offsets, len(order))
        order = K.gather(order, starts + K.argsort(K.gather(key, order), offsets))
    return wrap(gather_items(values, order, SizeResolver(op), 1, within=True), offsets)


def _names(op: str, given: Any, columns: Mapping[str, Any]) -> list[str]:
    names = list(given) if isinstance(given, (list, tuple)) else [] if given is None else [given]
    for name in names:
        if not isinstance(name, str) or name not in columns:
            raise ValueError(f"jragged.{op}: {name!r} is not the name of a column. The columns are {list(columns)}.")
    return names


def _columns_of(op: str, table: Any) -> dict[str, Any]:
    if isinstance(table, Mapping):
        return dict(table)
    pa = optional.require(op, "pyarrow")
    data = arrow.as_pyarrow(op, pa, table)
    if not isinstance(data, pa.Table) and not pa.types.is_struct(data.type):
        raise TypeError(
            f"jragged.{op}: pass a table, a data frame or a dict of columns, not one column of {data.type}."
        )
    data = data if isinstance(data, pa.Table) else pa.table(data)
    return dict(zip(data.column_names, data.columns, strict=True))


def _is_a_label(op: str, column: Any) -> bool:
    """Whether it holds strings, dates or the like, which only the host can."""
    if not arrow.is_arrow(column):
        return not is_ragged(column) and dtypes.as_operand(op, column).dtype.kind in "OSUTMm"
    pa = optional.require(op, "pyarrow")
    kind = arrow.as_pyarrow(op, pa, column).type
    return not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def group_by(
    table: Any,
    key: str | Sequence[str],
    /,
    *,
    sort_by: str | Sequence[str] | None = None,
    fill_value: Any = None,
    dtype: DTypeLike | dict[str, Any] | None = None,
    device: Device | None = None,
) -> tuple[Any, Ragged]:
    """Make a row of records from the lines of a flat table that have one key.

    Args:
        table: An Arrow table, a Polars or pandas frame, or a dict of columns.
        key: The name of a column, which may hold strings or dates; or a list of names.
        sort_by: One or more columns that order each row. Lines otherwise keep their order. Such a column may hold
            strings or dates too, and is then left out of the records.
        fill_value: What replaces a null, as in `from_arrow`. pandas gives its NaN as a null.
        dtype: As in `from_arrow`.
        device: Where to put the records, by default beside the columns.

    Returns:
        The distinct keys in order, as a NumPy array or for a list of names a dict of them; and for each a row, with a
        field for every other column.

    Examples:
        >>> table = {"name": ["Bo", "Al", "Bo"], "hour": [6, 0, 0], "wind": [50, 20, 35]}
        >>> names, tracks = jrg.group_by(table, "name", sort_by="hour")
        >>> names.tolist(), tracks["wind"].tolist()
        (['Al', 'Bo'], [[20], [35, 50]])
    """
    op = "group_by"
    columns, (fill_value, dtype) = _columns_of(op, table), arrow.as_options(op, fill_value, dtype)
    keys, sorted_by = _names(op, key, columns), _names(op, sort_by, columns)
    left_out = [*keys, *(name for name in sorted_by if _is_a_label(op, columns[name]))]
    kept = {name: column for name, column in columns.items() if name not in left_out}
    if not keys or not kept or len({len(column) for column in columns.values()}) > 1:
        sizes = {name: len(column) for name, column in columns.items()}
        raise ValueError(f"jragged.{op}: needs a key, another column, and as many lines in each, but has {sizes}.")
    transfer.require_columns(op, kept, fill_value=fill_value, dtype=dtype)

    def read(name: str, column: Any) -> Any:
        if arrow.is_arrow(column) and not is_ragged(column):
            column = arrow.read(op, column, None, "raise", fill_value, dtype, as_rows=False, path=(name,))
        elif is_ragged(column) or (isinstance(column, Array) and transfer.for_column(dtype, [name]) is None):
            return column
        return transfer.place(op, dtypes.as_operand(op, column), dtype, None, device, (name,))

    def order_of(name: str) -> Any:
        """A field may have been rounded from 64 bits, or cast, and is then no guide to the order."""
        field, column = values.get(name), columns[name]
        if isinstance(field, Array) and field.ndim == 1 and transfer.for_column(dtype, [name]) is None:
            if field is column or field.dtype.kind != "f" or np.asarray(column).dtype == field.dtype:
                return field
        return _ranked(op, name, column)[1].astype(np.int32)

    values = as_values(op, {name: read(name, column) for name, column in kept.items()})
    labels, rows = _groups(op, {name: columns[name] for name in keys})
    dtypes.static_int(op, "the number of lines", slot_count(values))
    operands = placed(op, device, values, rows.astype(np.int32, copy=False), *map(order_of, sorted_by))
    records = _grouped(*operands, op=op, nrows=len(labels[keys[0]]))
    return labels[key] if isinstance(key, str) else labels, records


def to_table(columns: Mapping[str, Any] | Ragged, /, *, nan_is_null: bool = False) -> Any:
    """A `pyarrow.Table` with a line for each item. An empty row has none.

    Args:
        columns: Records, or a dict. Each `Ragged` in it must have the same row lengths, and its further ragged axes
            become lists. Any other column has an entry for each row, which is repeated, and may hold strings or dates.
        nan_is_null: Whether each NaN becomes a null.

    Examples:
        >>> jrg.to_table({"name": ["Al", "Bo"], "wind": jrg.asarray([[20], [35, 50]])}).to_pydict()
        {'name': ['Al', 'Bo', 'Bo'], 'wind': [20, 35, 50]}
    """
    op = "to_table"
    pa = optional.require(op, "pyarrow")
    named: dict[str, Any] = dict(columns) if hasattr(columns, "keys") else {}
    ragged = {name: transfer.columns(op, x) for name, x in named.items() if is_ragged(x)}
    if not ragged:
        raise TypeError(f"jragged.{op}: pass records, or a dict with one or more Ragged, as in {{'wind': x}}.")
    (first, like), *_ = ragged.items()
    lengths = np.diff(like.offsets)

    def one(name: str, column: Any) -> Any:
        if name in ragged:
            if not np.array_equal(ragged[name].offsets, like.offsets):
                raise ValueError(f"jragged.{op}: columns {first!r} and {name!r} have different row lengths.")
            return arrow.write(op, pa, ragged[name].values, nan_is_null)
        if isinstance(column, Array) or (isinstance(column, np.ndarray) and column.ndim > 1):
            column = arrow.write(op, pa, np.atleast_1d(host.fetch(op, column)), nan_is_null)
        column = (
            arrow.as_pyarrow(op, pa, column) if arrow.is_arrow(column) else pa.array(column, from_pandas=nan_is_null)
        )
        if len(column) != like.nrows:
            raise ValueError(
                f"jragged.{op}: column {name!r} has {len(column)} entries, but needs one for each of {like.nrows} rows."
            )
        if (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)) and not column.null_count:
            return np.repeat(column.to_numpy(), lengths)
        return column.take(np.repeat(np.arange(like.nrows, dtype=np.int32), lengths))

    return pa.table({name: one(name, column) for name, column in named.items()})
