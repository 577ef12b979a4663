"""From a flat table, which has a line for each item, to rows."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jragged import _kernels as K
from jragged._array import Ragged, Values, is_ragged, slot_count, wrap
from jragged._core import dtypes, narrowing, optional, placement
from jragged._core.placement import Device
from jragged._dispatch.compiling import compiled
from jragged._dispatch.sizing import SizeResolver
from jragged._interop import arrow, times, transfer
from jragged._interop.columns import Table, as_names, as_pyarrow, converted, is_arrow, is_pandas
from jragged._interop.keys import combined, positions, ranked
from jragged._ops.arguments import as_values, placed
from jragged._ops.items import gather_items
from jragged._ops.selecting.take import take

_OP = "group_by"


@compiled
def _grouped(values: Values, rows: Array, *orders: Array, op: str, nrows: int) -> tuple[Ragged, Array]:
    """The rows, and the line that each of their items came from."""
    order, offsets = K.group(rows, nrows)
    for key in reversed(orders):
        starts = K.expand(offsets[:-1], offsets, len(order))
        order = K.gather(order, starts + K.argsort(K.gather(key, order), offsets))
    return wrap(gather_items(values, order, SizeResolver(op), 1, within=True), offsets), order


def _holds_times(column: np.ndarray) -> bool:
    kinds = datetime.date, datetime.timedelta, datetime.time
    return column.dtype.kind in "Mm" or (column.dtype == object and any(isinstance(one, kinds) for one in column.flat))


def _may_hold_nulls(column: np.ndarray) -> bool:
    return column.dtype == object and (not len(column) or any(one is None for one in column))


def _as_column(name: str, column: Any) -> Any:
    """`column` as a `Ragged`, as an array of JAX's or NumPy's, or as pyarrow's if it has more than numbers to read."""
    if is_arrow(column):
        return as_pyarrow(_OP, optional.require(_OP, "pyarrow"), column)
    column = column if is_ragged(column) else dtypes.as_operand(_OP, column)
    is_vector = isinstance(column, np.ndarray) and column.ndim == 1
    if is_vector and (_holds_times(column) or _may_hold_nulls(column)):
        return converted(_OP, optional.require(_OP, "pyarrow"), column, f"column {name!r}")
    return column


def _is_only_a_label(name: str, column: Any, clock: times.Clock | None) -> bool:
    """Whether it holds text, or anything else that only the host can."""
    if is_ragged(column):
        return False
    if not is_arrow(column):
        column = dtypes.as_operand(_OP, column)
        return column.dtype.kind in "OSUTMm" and not (clock and _holds_times(column))
    if is_pandas(column) and column.dtype == object and len(column):
        return _is_only_a_label(name, np.asarray(column.infer_objects()), clock)
    pa = optional.require(_OP, "pyarrow")
    kind = as_pyarrow(_OP, pa, column).type
    if times.is_time(pa, kind):
        return clock is None
    return not (arrow.is_number(pa, kind) or pa.types.is_dictionary(kind) or pa.types.is_null(kind))


def _wanted(keys: Any, names: list[str], is_one: bool) -> dict[str, np.ndarray]:
    """The argument `keys`, as a column of labels for each of `names`."""
    table = Table(_OP, {names[0]: keys} if is_one and not isinstance(keys, Mapping) else keys)
    found = {}
    for name in as_names(_OP, names, table.names):
        labels, places = ranked(_OP, name, table[name])
        found[name] = labels[places]
    if len({len(column) for column in found.values()}) > 1:
        sizes = {name: len(column) for name, column in found.items()}
        raise ValueError(f"jragged.{_OP}: keys= needs as many entries in each column, but has {sizes}.")
    return found


def group_by(
    table: Any,
    key: str | Sequence[str],
    /,
    *,
    sort_by: str | Sequence[str] | None = None,
    fill_value: Any = None,
    dtype: DTypeLike | dict[str, Any] | None = None,
    device: Device | None = None,
    columns: str | Sequence[str] | None = None,
    keys: Any = None,
    time_unit: str | None = None,
    time_origin: Any = None,
) -> tuple[Any, Ragged]:
    """Make a row of records from the lines of a flat table that have one key.

    Args:
        table: An Arrow table, a Polars or pandas frame, or a dict of columns.
        key: The name of a column, which may hold text, times or categories; or a list of names.
        sort_by: One or more columns that order each row. Lines otherwise keep their order. One that holds text, or
            times without `time_unit`, is no field of the records.
        fill_value: What replaces a null, as in `from_arrow`. pandas gives its NaN as a null.
        dtype: As in `from_arrow`.
        device: Where to put the records, by default beside the columns.
        columns: The columns that become fields, by default all but the key. Categories become their codes.
        keys: The keys of the rows, in the form that this returns. A key that the table lacks gets an empty row, and
            lines with other keys are left out. Pass the keys of one table to line another up with it.
        time_unit: As in `from_arrow`.
        time_origin: As in `from_arrow`.

    Returns:
        The distinct keys in order, as a NumPy array or for a list of names a dict of them; and for each a row. Ordered
        categories keep their order, and times their zone.

    Examples:
        >>> table = {"name": ["Bo", "Al", "Bo"], "hour": [6, 0, 0], "wind": [50, 20, 35]}
        >>> names, tracks = jrg.group_by(table, "name", sort_by="hour")
        >>> names.tolist(), tracks["wind"].tolist()
        (['Al', 'Bo'], [[20], [35, 50]])
        >>> jrg.group_by(table, "name", keys=["Cy", "Al"])[1]["wind"].tolist()
        [[], [20]]
    """
    source = Table(_OP, table)
    options = arrow.as_options(
        _OP, "raise", fill_value, dtype, times.clock(_OP, time_unit, time_origin), has_codes=True
    )
    key_names = as_names(_OP, key, source.names)
    order_names = as_names(_OP, sort_by, source.names)
    labels_only = [name for name in order_names if _is_only_a_label(name, source[name], options.clock)]
    chosen = source.names if columns is None else as_names(_OP, columns, source.names)
    field_names = [name for name in chosen if name not in key_names + labels_only]
    sizes = {name: len(source[name]) for name in key_names + order_names + field_names}
    if not key_names or not field_names or len(set(sizes.values())) > 1:
        raise ValueError(f"jragged.{_OP}: needs a key, another column, and as many lines in each, but has {sizes}.")
    given = {name: _as_column(name, source[name]) for name in field_names}
    transfer.require_columns(_OP, given, fill_value=options.fill_value, dtype=options.dtype)
    rounded: dict[str, np.ndarray] = {}

    def read(name: str, column: Any) -> Any:
        asked = transfer.for_column(options.dtype, [name])
        if is_arrow(column):
            column = arrow.read(_OP, column, None, options, as_rows=False, path=(name,))
        elif is_ragged(column) or (isinstance(column, Array) and asked is None):
            return column
        field = transfer.place(_OP, column, options.dtype, None, device, (name,))
        if isinstance(column, np.ndarray) and asked is None and dtypes.is_narrowed(column.dtype, field.dtype):
            rounded[name] = column
        return field

    def order_of(name: str) -> Any:
        """A field may have been rounded from 64 bits, cast or coded, and is then no guide to the order."""
        field = values.get(name)
        is_coded = hasattr(getattr(given.get(name), "type", None), "ordered")
        is_changed = name in rounded or is_coded or transfer.for_column(options.dtype, [name]) is not None
        if isinstance(field, Array) and field.ndim == 1 and not is_changed:
            return field
        if name in rounded and rounded[name].ndim == 1:
            return ranked(_OP, name, rounded[name]).places.astype(np.int32)
        return ranked(_OP, name, source[name]).places.astype(np.int32)

    values = as_values(_OP, {name: read(name, column) for name, column in given.items()})
    labels, rows = combined(_OP, {name: ranked(_OP, name, source[name]) for name in key_names})
    dtypes.static_int(_OP, "the number of lines", slot_count(values))
    operands = placed(_OP, device, values, rows.astype(np.int32, copy=False), *map(order_of, order_names))
    records, lines = _grouped(*operands, op=_OP, nrows=len(labels[key_names[0]]))
    if rounded and not placement.is_traced(lines):
        _require_distinct(rounded, jax.device_get(lines))
    if keys is not None:
        wanted = _wanted(keys, key_names, isinstance(key, str))
        records = take(records, positions(_OP, labels, wanted), 0, fill_value=0)
        labels = wanted
    return labels[key] if isinstance(key, str) else labels, records


def _require_distinct(rounded: Mapping[str, np.ndarray], lines: np.ndarray) -> None:
    """Numbers that lay far apart in the table may be neighbours in a row, and too close for float32."""
    for name, column in rounded.items():
        if column.dtype.kind == "f":
            with narrowing.in_column(name):
                narrowing.require_distinct(_OP, column, lines)
