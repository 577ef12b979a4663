"""Apache Arrow, and with it Parquet, Polars, pandas and whatever offers the Arrow PyCapsule interface."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from jragged._array import is_ragged, wrap
from jragged._core import dtypes, optional, placement
from jragged._core.placement import Device
from jragged._interop import times, transfer
from jragged._interop.columns import as_pyarrow, as_table, categories, is_arrow as is_arrow
from jragged._ops import host


@dataclasses.dataclass(frozen=True)
class Options:
    """What to do with all that is not plain numbers.

    Attributes:
        null_rows: `"raise"` or `"empty"`.
        fill_value: What replaces a null item: None, a number, or a dict by column.
        dtype: The dtype of the elements: None, a dtype, or a dict by column.
        clock: How times are counted. Without one they are refused.
        has_codes: Whether categories become their codes. Otherwise they are refused as text is.
    """

    null_rows: str = "raise"
    fill_value: Any = None
    dtype: Any = None
    clock: times.Clock | None = None
    has_codes: bool = False


_STRICT = Options()


def is_number(pa: Any, kind: Any) -> bool:
    """Whether the Arrow type `kind` is one of integers, floats or booleans."""
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def is_list(pa: Any, kind: Any) -> bool:
    """Whether the Arrow type `kind` is one of lists that may differ in length."""
    types = pa.types
    return any(
        test(kind) for test in (types.is_list, types.is_large_list, types.is_list_view, types.is_large_list_view)
    )


def _buffers(pa: Any, data: Any) -> Iterator[np.ndarray]:
    if isinstance(data, pa.Array):
        yield from (np.frombuffer(buffer, np.uint8) for buffer in data.buffers() if buffer is not None)
    else:
        for part in data.columns if isinstance(data, pa.Table) else data.chunks:
            yield from _buffers(pa, part)


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Reads pyarrow's arrays into a host tree."""

    op: str
    pa: Any
    options: Options

    def read(self, array: Any, path: tuple[str, ...] = (), *, as_rows: bool = False) -> Any:
        """`array` as a host tree. `as_rows` makes a fixed-size list ragged, though it could be dense."""
        pa, types = self.pa, self.pa.types
        if isinstance(array, pa.Table):
            self._require_no_extension(array.schema, path)
            return self._record(array.column_names, array.columns, path)
        if types.is_dictionary(array.type) and self.options.has_codes and self._is_label(array.type.value_type):
            return self.read(categories(pa, array)[1], path)
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            return self._extension(array, path, as_rows)
        self._require_no_extension([kind.field(i) for i in range(kind.num_fields)], path)
        if types.is_dictionary(kind):
            if self._is_label(kind.value_type):
                fix = "Encode them as their codes by naming the column in columns="
                raise self._refusal(path, f"categories of {kind.value_type}", fix)
            return self.read(array.dictionary_decode(), path, as_rows=as_rows)
        if types.is_run_end_encoded(kind):
            return self.read(optional.require(self.op, "pyarrow.compute").run_end_decode(array), path, as_rows=as_rows)
        if types.is_struct(kind):
            return self._record([field.name for field in kind], array.flatten(), path)
        if types.is_fixed_size_list(kind):
            items = self.read(array.flatten(), path)
            if as_rows or not isinstance(items, np.ndarray):
                return wrap(items, self._offsets(array, path))
            return self._filled(
                array, items.reshape(len(array) - array.null_count, kind.list_size, *items.shape[1:]), path
            )
        if is_list(pa, kind):
            return wrap(self.read(array.flatten(), path), self._offsets(array, path))
        if types.is_null(kind):
            dtype = transfer.for_column(self.options.dtype, path) or dtypes.canonical(float)
            return self._filled(array, np.zeros(0, dtype), path)
        if is_number(pa, kind):
            present = array.drop_null() if array.null_count else array
            return self._filled(array, present.to_numpy(zero_copy_only=False), path)
        if times.is_time(pa, kind):
            return self._times(array, path)
        raise self._refusal(path, kind, "Encode it as numbers")

    def _is_label(self, kind: Any) -> bool:
        """Whether the values of a dictionary are names for categories, rather than the data itself."""
        return not (is_number(self.pa, kind) or times.is_time(self.pa, kind) or self.pa.types.is_nested(kind))

    def _refusal(self, path: tuple[str, ...], what: Any, fix: str) -> TypeError:
        reader = "group_by" if self.op == "group_by" else "from_arrow"
        return TypeError(
            f"jragged.{self.op}: {transfer.name_of(path)} holds {what}, but only numbers, booleans, lists and structs "
            f"can be stored. {fix}, or leave it out by choosing the columns= of jragged.{reader}."
        )

    def _times(self, array: Any, path: tuple[str, ...]) -> np.ndarray:
        if self.options.clock is None:
            raise self._refusal(path, array.type, "Pass a time_unit=, such as 's', to count times as integers")
        asked = transfer.for_column(self.options.dtype, path)
        dtype = dtypes.canonical(int) if asked is None else np.dtype(np.int64)  # The caller's dtype is checked later.
        counts = self.options.clock.counts(self.op, self.pa, array.drop_null(), transfer.name_of(path), dtype)
        return self._filled(array, counts, path)

    def _extension(self, array: Any, path: tuple[str, ...], as_rows: bool) -> Any:
        kind = array.type
        if kind.extension_name == "arrow.bool8":
            return self.read(array.storage.cast(self.pa.bool_()), path)
        if kind.extension_name != "arrow.fixed_shape_tensor":
            self._require_transparent(kind.extension_name, path)
            return self.read(array.storage, path, as_rows=as_rows)
        axes = [0, *(1 + axis for axis in kind.permutation or range(len(kind.shape)))]
        if not as_rows or not kind.shape:
            return self.read(array.storage, path).reshape(len(array), *kind.shape).transpose(axes)
        flat, count = self.read(array.storage, path, as_rows=True).values, len(array) - array.null_count
        tensors = flat.reshape(count, *kind.shape).transpose(axes)
        lengths = array.storage.is_valid().to_numpy(zero_copy_only=False) * tensors.shape[1]
        return wrap(tensors.reshape(count * tensors.shape[1], *tensors.shape[2:]), host.offsets_of(lengths))

    def _require_transparent(self, extension: str, path: tuple[str, ...]) -> None:
        """Refuse an extension type, unless it is one that gives its storage no other meaning."""
        if extension != "awkward" and not extension.startswith("datasets.features."):
            raise TypeError(
                f"jragged.{self.op}: {transfer.name_of(path)} has the extension type {extension}, whose meaning would "
                "be lost. Convert it to plain numbers, as by a cast to its storage type, or leave it out."
            )

    def _require_no_extension(self, fields: Any, path: tuple[str, ...]) -> None:
        """An extension type that is not registered in this process shows only in the metadata of its field."""
        for field in fields:
            extension = (field.metadata or {}).get(b"ARROW:extension:name")
            if extension and not isinstance(field.type, self.pa.BaseExtensionType):
                self._require_transparent(extension.decode(), (*path, field.name))

    def _record(self, names: list[str], columns: list[Any], path: tuple[str, ...]) -> dict[str, Any]:
        if not names or len(set(names)) < len(names):
            raise ValueError(f"jragged.{self.op}: {transfer.name_of(path)} needs distinct fields, but has {names}.")
        return {name: self.read(column, (*path, name)) for name, column in zip(names, columns, strict=True)}

    def _offsets(self, lists: Any, path: tuple[str, ...]) -> np.ndarray:
        if lists.null_count and self.options.null_rows == "raise":
            raise ValueError(
                f"jragged.{self.op}: {transfer.name_of(path)} has {lists.null_count} null rows. "
                "Pass null_rows='empty' to jragged.from_arrow to read them as empty rows."
            )
        lengths = optional.require(self.op, "pyarrow.compute").list_value_length(lists)
        return host.offsets_of(lengths.fill_null(0).to_numpy())

    def _filled(self, array: Any, present: np.ndarray, path: tuple[str, ...]) -> np.ndarray:
        """The items of `array`, from those that are not null."""
        if not array.null_count:
            return present
        name, fill_value = transfer.name_of(path), transfer.for_column(self.options.fill_value, path)
        if fill_value is None:
            raise ValueError(
                f"jragged.{self.op}: {name} has {array.null_count} null items. "
                f"Pass fill_value= to jragged.{'group_by' if self.op == 'group_by' else 'from_arrow'} to replace them."
            )
        dtype = transfer.for_column(self.options.dtype, path) or present.dtype
        with np.errstate(invalid="ignore"):
            fill = np.asarray(fill_value).astype(dtype)
        if dtype.kind in "biu" and fill.item() != fill_value:
            raise ValueError(
                f"jragged.{self.op}: {name} is {dtype}, which cannot hold the fill value {fill_value}. "
                "Choose another, or pass dtype=."
            )
        dtypes.require_fit(self.op, present, dtype)
        items = np.full((len(array), *present.shape[1:]), fill)
        items[array.is_valid().to_numpy(zero_copy_only=False)] = present
        return items


def read(
    op: str,
    obj: Any,
    copy: bool | None,
    options: Options = _STRICT,
    *,
    as_rows: bool = True,
    path: tuple[str, ...] = (),
) -> Any:
    """Arrow data as a host tree. `as_rows` makes an outermost fixed-size list ragged, and `path` names a column."""
    pa = optional.require(op, "pyarrow")
    data = as_pyarrow(op, pa, obj)
    tree = _Reader(op, pa, options).read(data, path, as_rows=as_rows)
    if copy is False:
        transfer.require_views(op, tree, list(_buffers(pa, data)))
    return tree


def as_options(
    op: str, null_rows: str, fill_value: Any, dtype: Any, clock: times.Clock | None, *, has_codes: bool
) -> Options:
    """The arguments of those names, checked."""
    if null_rows not in ("raise", "empty"):
        raise ValueError(f"jragged.{op}: null_rows must be 'raise' or 'empty', but is {null_rows!r}.")

    def one_fill(given: Any) -> Any:
        fill = dtypes.as_operand(op, given)
        if fill is not None and (np.ndim(fill) or np.asarray(fill).dtype.kind in "OSU"):
            raise TypeError(f"jragged.{op}: fill_value must be one number, or a dict of them, but has {given!r}.")
        return fill

    def each(function: Any, option: Any) -> Any:
        return jax.tree.map(function, option, is_leaf=lambda node: not isinstance(node, dict))

    return Options(null_rows, each(one_fill, fill_value), each(dtypes.optional, dtype), clock, has_codes)


def from_arrow(
    obj: Any,
    /,
    *,
    null_rows: Literal["raise", "empty"] = "raise",
    fill_value: Any = None,
    dtype: DTypeLike | dict[str, Any] | None = None,
    copy: bool | None = None,
    device: Device | None = None,
    columns: str | Sequence[str] | None = None,
    time_unit: str | None = None,
    time_origin: Any = None,
) -> Any:
    """Read Arrow data: lists become a `Ragged`, numbers an array, and a table or structs a dict of these.

    A fixed-size list of numbers becomes a dense axis, unless it is `obj` itself. Text, maps and unknown
    extension types are refused. Given `columns` or `time_unit`, categories become their int32 codes.

    Args:
        obj: A pyarrow array, chunked array or table; any object with the Arrow PyCapsule interface, such as a Polars
            or pandas column or frame; or a Hugging Face `Dataset` or one of its columns.
        null_rows: Whether a null list raises or becomes an empty row, at any depth.
        fill_value: The number that replaces a null item. Without it, one raises. A dict has one for each column
            that it names.
        dtype: The dtype of all elements, by default each column's own; or likewise a dict.
        copy: False shares the values, or raises and says why it cannot.
        device: Where to put the result, by default on JAX's default device.
        columns: The columns of a table to read, by default all.
        time_unit: `"D"`, `"h"`, `"m"`, `"s"`, `"ms"`, `"us"` or `"ns"`. Timestamps, dates and durations become
            integers of this unit. One that is not whole, or does not fit, is refused.
        time_origin: The time that counts as 0, by default the start of 1970. A time without a zone is taken as UTC.

    Examples:
        >>> import pyarrow as pa
        >>> table = pa.table({"hits": [[1, None], None, [3]], "label": [0, 1, 1]})
        >>> columns = jrg.from_arrow(table, null_rows="empty", fill_value=-1)
        >>> columns["hits"].tolist(), columns["label"].tolist()
        ([[1, -1], [], [3]], [0, 1, 1])
    """
    op = "from_arrow"
    clock = times.clock(op, time_unit, time_origin)
    options = as_options(op, null_rows, fill_value, dtype, clock, has_codes=columns is not None or clock is not None)
    if device is not None:
        placement.require_device(op, device)
        placement.require_whole_rows(op, device, 0)
    if columns is not None:
        obj = as_table(op, optional.require(op, "pyarrow"), obj, columns)
    tree = read(op, obj, copy, options)
    transfer.require_columns(op, tree, fill_value=options.fill_value, dtype=options.dtype)
    return transfer.place(op, tree, options.dtype, copy, device)


def write(op: str, pa: Any, part: Any, nan_is_null: bool) -> Any:
    """A host tree as an array of pyarrow's."""
    if isinstance(part, dict):
        return pa.StructArray.from_arrays([write(op, pa, field, nan_is_null) for field in part.values()], list(part))
    if is_ragged(part):
        return pa.ListArray.from_arrays(part.offsets, write(op, pa, part.values, nan_is_null))
    if part.dtype.kind not in "biuf" or part.dtype.name.startswith("float8"):
        fix = "Write jragged.real(x) and jragged.imag(x)" if part.dtype.kind == "c" else "Use x.astype(float)"
        raise TypeError(f"jragged.{op}: Arrow has no {part.dtype}. {fix}.")
    if part.ndim == 1:
        return pa.array(part, mask=np.isnan(part) if nan_is_null else None)
    items = write(op, pa, part.reshape(part.shape[0] * part.shape[1], *part.shape[2:]), nan_is_null)
    return pa.Array.from_buffers(pa.list_(items.type, part.shape[1]), len(part), [None], children=[items])


def to_arrow(x: Any, /, *, nan_is_null: bool = False) -> Any:
    """A `Ragged` as a `pyarrow.ListArray`, or a dict of columns as a `pyarrow.Table`.

    Records become structs, and item axes fixed-size lists. On a CPU the numbers are shared, not copied. With
    `nan_is_null`, each NaN becomes a null.

    Examples:
        >>> jrg.to_arrow(jrg.asarray([[1, 2], [], [3]])).to_pylist()
        [[1, 2], [], [3]]
    """
    op = "to_arrow"
    pa = optional.require(op, "pyarrow")
    tree = transfer.columns(op, x)
    if isinstance(x, dict):
        return pa.table({name: write(op, pa, tree[name], nan_is_null) for name in x})
    return write(op, pa, tree, nan_is_null)
