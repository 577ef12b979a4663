"""Hugging Face data sets, as the Arrow data that indexing them would show."""

from __future__ import annotations

from typing import Any

from jragged._core.optional import is_instance


def _is_converted(dataset: Any) -> bool:
    """Whether the format gives other values than those stored."""
    return dataset.format["type"] == "custom" or "dtype" in dataset.format["format_kwargs"]


def is_stored_column(obj: Any) -> bool:
    """Whether `obj` is a column of a data set, or a field of one, that gives its values as they are stored."""
    if not is_instance(obj, "datasets", "Column"):
        return False
    return (
        not _is_converted(obj.source)
        if is_instance(obj.source, "datasets", "Dataset")
        else is_stored_column(obj.source)
    )


def as_arrow(op: str, obj: Any) -> Any:
    """A `Dataset` as a table of the columns that its format shows, or a `Column` as a chunked array."""
    if is_instance(obj, "datasets", "Column"):
        whole = as_arrow(op, obj.source)
        if is_instance(whole, "pyarrow", "Table"):
            return whole[obj.column_name]
        return whole.flatten()[whole.type.get_field_index(obj.column_name)]
    if _is_converted(obj):
        raise ValueError(
            f"jragged.{op}: the data set has a transform, or a format with a dtype, which its Arrow data does not "
            "follow. Store a transform's results with dataset.with_format(None).map(transform, batched=True), or read "
            "the stored values from dataset.with_format(None)."
        )
    columns = None if obj.format["output_all_columns"] else obj.format["columns"]
    # Unlike `obj.data`, this follows a `shuffle` or `select`.
    table = obj.with_format("arrow")[:]
    return table if columns is None else table.select(columns)
