"""Orders the labels in a column of keys, on the host."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jragged._core import dtypes, optional
from jragged._interop import columns


class Ranked(NamedTuple):
    """The distinct labels of a column in order, and the place of each line's among them."""

    labels: np.ndarray
    places: np.ndarray


def _objects(items: Any) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _of_objects(op: str, name: str, column: np.ndarray) -> Ranked:
    """Hashing first leaves few to sort. What is missing does not equal itself, and makes one last group."""
    seen: dict[Any, int] = {}
    try:
        codes = np.fromiter((seen.setdefault(item, len(seen)) for item in column), np.int64, len(column))
        distinct = _objects(seen)
        is_missing = np.array([item is None or not _equals_itself(item) for item in distinct], bool)
        order = sorted(np.flatnonzero(~is_missing), key=distinct.__getitem__)
    except TypeError as error:
        raise TypeError(
            f"jragged.{op}: the values of column {name!r} cannot be put in order ({error}). Give them one type. Times "
            "must all have a zone, or none."
        ) from None
    ranks = np.full(len(distinct), len(order))
    ranks[order] = np.arange(len(order))
    return Ranked(distinct[[*order, *np.flatnonzero(is_missing)[:1]]], ranks[codes])


def _equals_itself(item: Any) -> bool:
    return (item == item) is True or (item == item) is np.True_


def _of_array(op: str, name: str, column: np.ndarray) -> Ranked:
    if column.ndim != 1:
        raise ValueError(f"jragged.{op}: column {name!r} has shape {column.shape}, but needs one value a line.")
    if column.dtype == object:
        return _of_objects(op, name, column)
    if column.dtype.kind in "iu" and len(column) and int(column.max()) - int(least := column.min()) < 2 * len(column):
        steps = np.subtract(column, least, dtype=np.int64, casting="unsafe")
        is_present = np.bincount(steps) > 0
        labels = np.flatnonzero(is_present).astype(column.dtype) + least
        return Ranked(labels, (is_present.cumsum(dtype=np.int32) - 1)[steps])
    return Ranked(*np.unique(column, return_inverse=True))


def _on_host(pa: Any, labels: Any) -> np.ndarray:
    """Arrow's `labels` in NumPy, as objects if it has no dtype that keeps their meaning, such as a zone."""
    if getattr(labels.type, "extension_name", "").startswith("pandas."):
        return _objects(pa.chunked_array([labels]).to_pandas())
    if isinstance(labels.type, pa.BaseExtensionType) or getattr(labels.type, "tz", None):
        return _objects(labels.to_pylist())
    return labels.to_numpy(zero_copy_only=False)


def _of_arrow(op: str, name: str, pa: Any, column: Any) -> Ranked:
    compute, kind = optional.require(op, "pyarrow.compute"), column.type
    if column.null_count:
        raise ValueError(f"jragged.{op}: column {name!r} has {column.null_count} nulls. Fill or drop them first.")
    if pa.types.is_null(kind):  # It has no lines.
        return _of_array(op, name, np.zeros(0, object))
    if pa.types.is_run_end_encoded(kind):
        return _of_arrow(op, name, pa, compute.run_end_decode(column))
    if pa.types.is_dictionary(kind):
        words, codes = columns.categories(pa, column)
        used, places = _of_array(op, name, codes.to_numpy())
        if kind.ordered:
            return Ranked(_on_host(pa, words.take(used)), places)
        labels, ranks = _of_arrow(op, name, pa, words.take(used))
        return Ranked(labels, ranks.astype(np.int32)[places])
    if pa.types.is_primitive(kind) and not pa.types.is_interval(kind):
        labels, places = _of_array(op, name, np.asarray(column))
        return Ranked(_on_host(pa, pa.array(labels).cast(kind)) if getattr(kind, "tz", None) else labels, places)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if isinstance(kind, pa.BaseExtensionType):
        return _of_objects(op, name, _on_host(pa, column))
    try:
        encoded = compute.dictionary_encode(column)  # Hashing first leaves few strings to sort.
        words = columns.without_views(pa, encoded.dictionary)
        order = compute.sort_indices(words).to_numpy()
    except pa.ArrowException:
        raise TypeError(
            f"jragged.{op}: column {name!r} holds {kind}, which has no order. Use columns of numbers, text or times."
        ) from None
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order))
    return Ranked(_on_host(pa, words.take(order)), ranks[encoded.indices.to_numpy()])


def ranked(op: str, name: str, column: Any) -> Ranked:
    """The labels of any column. Ordered categories keep their order, and NaN is one label, the last."""
    if columns.is_pandas(column):
        # Arrow would make a null of NaN, and cannot hold every object.
        marks_by_nan = isinstance(getattr(column.dtype, "na_value", None), float) and column.dtype.name != "category"
        if column.dtype in (object, np.float32, np.float64) or (marks_by_nan and column.isna().any()):
            return _of_array(op, name, np.asarray(column))
    if columns.is_arrow(column):
        pa = optional.require(op, "pyarrow")
        return _of_arrow(op, name, pa, columns.as_pyarrow(op, pa, column))
    array = np.asarray(jax.device_get(dtypes.as_operand(op, column)))
    if isinstance(column, (list, tuple)) and array.dtype.kind in "USf" and len(set(map(type, column))) > 1:
        # NumPy would make 1 and "1" the same label, or round a large integer.
        if array.dtype.kind != "f" or (abs(array) >= 2**53).any():
            array = _objects(column)
    return _of_array(op, name, array)


def combined(op: str, ranks: Mapping[str, Ranked]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The combinations of the labels of several columns that occur, in order, and each line's place among them."""
    (first, (own, places)), *others = ranks.items()
    labels = {first: own}
    for name, (own, own_places) in others:
        pairs, places = _of_array(op, name, places.astype(np.int64) * len(own) + own_places)
        earlier, latest = np.divmod(pairs, max(len(own), 1))
        labels = {other: found[earlier] for other, found in labels.items()}
        labels[name] = own[latest]
    return labels, places


def _comparable(labels: np.ndarray) -> np.ndarray:
    """Dates and times without a zone as NumPy's, which equal one another whatever their unit."""
    if labels.dtype == object and len(labels):
        if all(isinstance(one, datetime.date) and not getattr(one, "tzinfo", None) for one in labels):
            return np.array([np.datetime64(getattr(one, "asm8", one)) for one in labels])  # pandas has nanoseconds.
        if all(isinstance(one, datetime.timedelta) for one in labels):
            return np.array([np.timedelta64(getattr(one, "asm8", one)) for one in labels])
    return labels


def _joined(op: str, name: str, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Two columns of labels end to end, with none rounded or turned into text."""
    first, second = _comparable(first), _comparable(second)
    if first.dtype.kind == second.dtype.kind:
        return np.concatenate([first, second])
    if len(first) and len(second) and {first.dtype.kind, second.dtype.kind} & {"M", "m"}:
        raise TypeError(
            f"jragged.{op}: column {name!r} holds {first[0]!r}, but keys= has {second[0]!r}. Give them one type. Times "
            "must all have a zone, or none."
        )
    return np.concatenate([first.astype(object), second.astype(object)])


def positions(op: str, labels: Mapping[str, np.ndarray], wanted: Mapping[str, np.ndarray]) -> np.ndarray:
    """Where each of the combinations `wanted` is among the distinct `labels`, or their number if it is not."""
    count = len(next(iter(labels.values())))
    both = {name: _of_array(op, name, _joined(op, name, own, wanted[name])) for name, own in labels.items()}
    _, places = combined(op, both)
    found = np.full(len(places), count, np.int32)
    found[places[:count]] = np.arange(count)
    return found[places[count:]]
