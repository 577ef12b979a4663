"""From rows to a flat table, which has a line for each item."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from jragged._array import Ragged, is_ragged
from jragged._core import dtypes, optional
from jragged._interop import arrow, times, transfer
from jragged._interop.columns import Table, as_pyarrow, categories, converted, is_arrow, is_pandas, without_views
from jragged._ops import host

_OP = "to_table"


def _list_depth(pa: Any, kind: Any) -> int:
    return 1 + _list_depth(pa, kind.value_type) if arrow.is_list(pa, kind) or pa.types.is_fixed_size_list(kind) else 0


@dataclasses.dataclass(frozen=True)
class _Restorer:
    """Gives the column `name` the type that it has in the table that it was read from."""

    pa: Any
    compute: Any
    name: str
    clock: times.Clock | None

    def restore(self, array: Any, like: Any) -> Any:
        pa = self.pa
        while _list_depth(pa, like.type) > _list_depth(pa, array.type):  # Those lists have become lines.
            like = self.compute.list_flatten(like)
        if array.type == like.type:
            return array
        if pa.types.is_list(array.type) and arrow.is_list(pa, like.type):
            return pa.ListArray.from_arrays(array.offsets, self.restore(array.values, self.compute.list_flatten(like)))
        if pa.types.is_struct(array.type) and pa.types.is_struct(like.type):
            models = dict(zip([field.name for field in like.type], like.flatten(), strict=True))
            names = [field.name for field in array.type]
            fields = [self.restore(array.field(n), models[n]) if n in models else array.field(n) for n in names]
            return pa.StructArray.from_arrays(fields, names)
        try:
            if pa.types.is_dictionary(like.type):
                return self._categories(array, like)
            if times.is_time(pa, like.type) and arrow.is_number(pa, array.type):
                return self._times(array, like)
            return array.cast(like.type)
        except pa.ArrowException as error:
            raise ValueError(
                f"jragged.{_OP}: {self.name} cannot become {like.type}, as it is in like= ({error}). Give it another "
                "name to keep its own type."
            ) from None

    def _categories(self, array: Any, like: Any) -> Any:
        pa = self.pa
        words, _ = categories(pa, like)
        if arrow.is_number(pa, array.type) and not arrow.is_number(pa, words.type):
            is_missing = self.compute.equal(array, -1)  # It is pandas' code for a null, and the usual fill.
            return self._coded(self.compute.if_else(is_missing, None, array), words, like.type)
        if isinstance(words.type, pa.BaseExtensionType):
            known = {word: code for code, word in enumerate(pa.chunked_array([words]).to_pandas())}
            codes = pa.array([known.get(word) for word in pa.chunked_array([array]).to_pandas()], pa.int32())
        else:
            codes = self.compute.index_in(array.cast(words.type), words)
        if codes.null_count > array.null_count:
            raise pa.ArrowInvalid("a value is none of the categories")
        return self._coded(codes, words, like.type)

    def _coded(self, codes: Any, words: Any, kind: Any) -> Any:
        words = words.cast(kind.value_type)
        return self.pa.DictionaryArray.from_arrays(codes.cast(kind.index_type), words, ordered=kind.ordered)

    def _times(self, array: Any, like: Any) -> Any:
        counts = array.drop_null().cast(self.pa.int64()).to_numpy()
        found = (self.clock or self._infer_clock(counts, like)).times(_OP, self.pa, counts, self.name, like.type)
        if not array.null_count:
            return found
        is_valid = array.is_valid().to_numpy(zero_copy_only=False)
        return found.take(self.pa.array(is_valid.cumsum() - 1, mask=~is_valid))

    def _infer_clock(self, counts: np.ndarray, like: Any) -> times.Clock:
        """The one unit in which all `counts` are times that `like` has."""
        distinct = np.unique(counts)
        known = like.unique()
        fitting = []
        for clock in map(times.Clock, times.NANOSECONDS):
            with contextlib.suppress(ValueError):
                candidates = clock.times(_OP, self.pa, distinct, self.name, like.type)
                if self.compute.index_in(candidates, known).null_count == 0:
                    fitting.append(clock)
        if len(fitting) == 1 or (fitting and not distinct.any()):
            return fitting[0]
        raise ValueError(
            f"jragged.{_OP}: {self.name} holds integers, and like= does not show which times they stand for. Pass the "
            "time_unit= and time_origin= that they were read with."
        )


def _for_each_row(pa: Any, name: str, column: Any, nan_is_null: bool) -> Any:
    """A column with an entry for each row, as an array of pyarrow's."""
    if isinstance(column, Array) or (isinstance(column, np.ndarray) and column.ndim > 1):
        return arrow.write(_OP, pa, np.atleast_1d(host.fetch(_OP, column)), nan_is_null)
    if isinstance(column, (str, bytes)) or not (hasattr(column, "__len__") or is_arrow(column)):
        raise TypeError(f"jragged.{_OP}: column {name!r} is {column!r}, but needs an entry for each row. Pass a list.")
    if is_arrow(column):
        array = as_pyarrow(_OP, pa, column)
    else:
        if optional.is_instance(next(iter(column), None), "pandas", "Period", "Interval", "Timestamp"):
            column = optional.require(_OP, "pandas").array(list(column))  # pyarrow knows these only in such an array.
        elif isinstance(column, (list, tuple)) and all(type(item) is int for item in column):
            column = dtypes.as_operand(_OP, column)
        # Among objects, such as text, NaN can only mean that one is missing.
        has_objects = is_pandas(column) or getattr(column, "dtype", None) == np.dtype(object)
        array = converted(_OP, pa, column, f"column {name!r}", nan_is_null=nan_is_null or has_objects)
    if pa.types.is_dictionary(array.type):
        words, codes = categories(pa, array)
        return pa.DictionaryArray.from_arrays(codes, words, ordered=array.type.ordered)
    array = without_views(pa, array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
    if nan_is_null and pa.types.is_floating(array.type):
        return pa.array(array.to_numpy(zero_copy_only=False), from_pandas=True)
    return array


def _repeated(pa: Any, array: Any, lengths: np.ndarray) -> Any:
    if (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)) and not array.null_count:
        return pa.array(np.repeat(array.to_numpy(), lengths))
    lines = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return array.take(lines)


def to_table(
    columns: Mapping[str, Any] | Ragged,
    /,
    *,
    nan_is_null: bool = False,
    like: Any = None,
    time_unit: str | None = None,
    time_origin: Any = None,
) -> Any:
    """A `pyarrow.Table` with a line for each item. An empty row has none.

    Args:
        columns: Records, or a dict. Each `Ragged` in it must have the same row lengths, and its further ragged axes
            become lists. Any other column has an entry for each row, which is repeated, and may hold text or times.
        nan_is_null: Whether each NaN becomes a null.
        like: The table that the columns were read from. Those with a name that it has get back its types: times with
            their zones, and categories for codes.
        time_unit: The unit that times were read with. It may be left out if they were counted from 1970, and all are
            times that `like` has.
        time_origin: The origin that times were read with.

    Examples:
        >>> jrg.to_table({"name": ["Al", "Bo"], "wind": jrg.asarray([[20], [35, 50]])}).to_pydict()
        {'name': ['Al', 'Bo', 'Bo'], 'wind': [20, 35, 50]}
    """
    pa, compute = optional.require(_OP, "pyarrow"), optional.require(_OP, "pyarrow.compute")
    clock = times.clock(_OP, time_unit, time_origin)
    if clock and like is None:
        raise ValueError(f"jragged.{_OP}: time_unit= needs like=, which says which columns hold times.")
    named: dict[str, Any] = dict(columns) if hasattr(columns, "keys") else {}
    ragged = {name: transfer.columns(_OP, x) for name, x in named.items() if is_ragged(x)}
    if not ragged:
        raise TypeError(f"jragged.{_OP}: pass records, or a dict with one or more Ragged, as in {{'wind': x}}.")
    (first, rows), *_ = ragged.items()
    source = Table(_OP, {} if like is None else like)
    models = source.to_arrow(pa, [name for name in named if name in source.names])

    def restored(name: str, array: Any) -> Any:
        if name not in models.column_names:
            return array
        return _Restorer(pa, compute, f"column {name!r}", clock).restore(array, models[name])

    def one(name: str, column: Any) -> Any:
        if name in ragged:
            if not np.array_equal(ragged[name].offsets, rows.offsets):
                raise ValueError(f"jragged.{_OP}: columns {first!r} and {name!r} have different row lengths.")
            return restored(name, arrow.write(_OP, pa, ragged[name].values, nan_is_null))
        array = _for_each_row(pa, name, column, nan_is_null)
        if len(array) != rows.nrows:
            raise ValueError(
                f"jragged.{_OP}: column {name!r} has {len(array)} entries, but needs one for each of {rows.nrows} rows."
            )
        return restored(name, _repeated(pa, array, np.diff(rows.offsets)))

    def field(name: str, array: Any) -> Any:
        # Polars keeps the categories of an Enum in the field.
        metadata = models.field(name).metadata if name in models.column_names else None
        return pa.field(name, array.type, metadata=metadata)

    arrays = [one(name, column) for name, column in named.items()]
    return pa.Table.from_arrays(arrays, schema=pa.schema(map(field, named, arrays)))
