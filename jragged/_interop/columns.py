"""Finds the columns of a table of any library, without converting those that are not wanted."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from jragged._array import is_ragged
from jragged._core import optional
from jragged._interop import hugging_face


def is_arrow(obj: Any) -> bool:
    """Whether `obj` offers the Arrow PyCapsule interface, or is a pandas column, which pyarrow reads as well."""
    ways = "__arrow_c_array__", "__arrow_c_stream__"
    return is_pandas(obj) or (not is_ragged(obj) and any(hasattr(type(obj), way) for way in ways))


def is_pandas(column: Any) -> bool:
    """Whether `column` is one of the kinds of column that pandas has."""
    is_array = optional.is_instance(column, "pandas.api.extensions", "ExtensionArray")
    return is_array or optional.is_instance(column, "pandas", "Series", "Index")


def converted(op: str, pa: Any, column: Any, name: str, *, nan_is_null: bool = True) -> Any:
    """A pandas column, a NumPy array or a list as Arrow data. `name` is what an error calls it."""
    if getattr(getattr(column, "dtype", None), "kind", None) in ("M", "m") and not is_pandas(column):
        if column.dtype.name.endswith(("[h]", "[m]", "[W]", "[M]", "[Y]")) or column.dtype.name == "timedelta64[D]":
            column = column.astype(f"{column.dtype.kind}8[s]")  # Arrow has no such units.
    try:
        return pa.array(column, from_pandas=nan_is_null)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise TypeError(
            f"jragged.{op}: {name} holds values that have no common type ({error}). Convert it, or leave it out."
        ) from None


def as_pyarrow(op: str, pa: Any, obj: Any) -> Any:
    """`obj` as an array, a chunked array or a table of pyarrow's."""
    if isinstance(obj, (pa.Array, pa.ChunkedArray, pa.Table)):
        return obj
    if optional.is_instance(obj, "pandas", "DataFrame"):
        return as_table(op, pa, obj, None)
    if is_pandas(obj):
        name = getattr(obj, "name", None)
        return converted(op, pa, obj, "the column" if name is None else f"column {name!r}")
    if optional.is_instance(obj, "datasets", "Dataset", "Column"):
        return hugging_face.as_arrow(op, obj)
    if not is_arrow(obj):
        raise TypeError(
            f"jragged.{op}: a {type(obj).__name__} is not Arrow data. Pass an Arrow array or table, or use "
            "jragged.asarray."
        )
    return pa.array(obj) if hasattr(obj, "__arrow_c_array__") else pa.chunked_array(obj)


def as_names(op: str, given: Any, known: Sequence[str]) -> list[str]:
    """One name of a column, several, or None, as a list."""
    if given is None:
        return []
    names = list(given) if isinstance(given, (list, tuple)) or is_pandas(given) else [given]
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"jragged.{op}: {name!r} is not the name of a column. The columns are {list(known)}.")
    return list(dict.fromkeys(names))


class Table:
    """The columns of a dict, a data frame or an Arrow table. Each stays in its own library's form until it is read."""

    def __init__(self, op: str, table: Any) -> None:
        self._op = op
        if isinstance(table, Mapping):
            pairs = list(table.items())
        elif optional.is_instance(table, "pandas", "DataFrame"):
            # An index that has a name is data, such as the times of a series.
            levels = [name for name in table.index.names if name is not None and name not in table.columns]
            pairs = [(str(name), table.index.get_level_values(name)) for name in levels]
            pairs += [(str(name), column) for name, column in table.items()]
        elif optional.is_instance(table, "polars", "DataFrame"):
            pairs = [(column.name, column) for column in table]
        else:
            table = self._as_arrow(table)
            pairs = list(zip(table.column_names, table.columns, strict=True))
        self._source = table
        self._counts = collections.Counter(name for name, _ in pairs)
        self._columns = dict(pairs)
        self.names = list(self._columns)

    def _as_arrow(self, table: Any) -> Any:
        pa = optional.require(self._op, "pyarrow")
        data = as_pyarrow(self._op, pa, table)
        if isinstance(data, pa.Table):
            return data
        if not pa.types.is_struct(data.type):
            raise TypeError(
                f"jragged.{self._op}: pass a table, a data frame or a dict of columns, not one column of {data.type}."
            )
        return pa.Table.from_arrays(data.flatten(), schema=pa.schema(data.type))

    def __getitem__(self, name: str) -> Any:
        if self._counts[name] > 1:
            raise ValueError(
                f"jragged.{self._op}: {self._counts[name]} columns are named {name!r}. Rename all but one."
            )
        return self._columns[name]

    def to_arrow(self, pa: Any, names: Sequence[str]) -> Any:
        """These columns as a `pyarrow.Table`, with what their fields say about them."""
        columns = {name: self[name] for name in names}
        if isinstance(self._source, pa.Table):
            return self._source.select(names)
        if optional.is_instance(self._source, "polars", "DataFrame"):
            return pa.table(self._source[list(names)])

        def one(name: str, column: Any) -> Any:
            if is_arrow(column):
                return as_pyarrow(self._op, pa, column)
            return converted(self._op, pa, column, f"column {name!r}")

        return pa.table({name: one(name, column) for name, column in columns.items()})


def as_table(op: str, pa: Any, obj: Any, wanted: Any) -> Any:
    """The columns `wanted` of the table `obj`, or for None all, as a `pyarrow.Table`."""
    table = Table(op, obj)
    return table.to_arrow(pa, table.names if wanted is None else as_names(op, wanted, table.names))


def categories(pa: Any, array: Any) -> tuple[Any, Any]:
    """The dictionary of a dictionary-encoded Arrow column, and its int32 codes. All chunks get one dictionary."""
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    kind = array.type.value_type
    if not chunks:
        return pa.array([], kind), pa.array([], pa.int32())
    if all(chunk.dictionary.equals(chunks[0].dictionary) for chunk in chunks[1:]):
        codes = pa.concat_arrays([chunk.indices.cast(pa.int32()) for chunk in chunks])
        return without_views(pa, chunks[0].dictionary), codes
    plain = [
        pa.DictionaryArray.from_arrays(chunk.indices.cast(pa.int32()), without_views(pa, chunk.dictionary))
        for chunk in chunks
    ]
    whole = pa.chunked_array(plain).unify_dictionaries().combine_chunks()
    return whole.dictionary, whole.indices


def _plain_type(pa: Any, kind: Any) -> Any:
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_large_list(kind):
        return pa.large_list(_plain_type(pa, kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain_type(pa, field.type)) for field in kind])
    return kind


def without_views(pa: Any, array: Any) -> Any:
    """`array` with ordinary strings for the views that Polars gives, which few of pyarrow's functions take."""
    plain = _plain_type(pa, array.type)
    return array if plain == array.type else array.cast(plain)
