"""Polars and PyArrow, on list columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness import Contender, Unable, flat
from benchmarks.peers import K
from benchmarks.workloads import Workload


def _lists(w: Workload) -> pa.Array:
    values = pa.array(w.values.ravel())
    items = values if w.values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values, w.values.shape[1])
    return pa.LargeListArray.from_arrays(w.offsets, items)


def _polars(op: str, w: Workload) -> Callable[[], Any]:
    frame, x, e = pl.DataFrame({"x": _lists(w)}), pl.col("x"), pl.element()
    if op == "take":
        rows = pl.Series(w.shuffle).cast(pl.UInt32)
        return lambda: frame[rows]
    shifted = (e - e.max()).exp()
    expressions = {
        "sum": [x.list.sum()],
        "mean": [x.list.mean()],
        "max": [x.list.max()],
        "argmax": [x.list.arg_max()],
        "softmax": [x.list.eval(shifted / shifted.sum())],
        "cumsum": [x.list.eval(e.cum_sum())],
        "standardise": [x.list.eval((e - e.mean()) / (e.var(0) + 1e-6).sqrt())],
        "sort": [x.list.sort()],
        "argsort": [x.list.eval(e.arg_sort())],
        "top_k": [
            x.list.sort(descending=True).list.head(K),
            x.list.eval(e.arg_sort(descending=True)).list.head(K).alias("i"),
        ],
        "filter": [x.list.filter(e > 0)],
        "concatenate": [x.list.concat(x)],
    }
    if op not in expressions or (w.values.ndim > 1 and op != "concatenate"):
        raise Unable
    return lambda: frame.select(expressions[op])


def _pyarrow(op: str, w: Workload) -> Callable[[], Any]:
    x = _lists(w)
    if op == "take":
        rows = pa.array(w.shuffle)
        return lambda: x.take(rows)
    if op not in ("sum", "mean", "max") or w.values.ndim > 1:
        raise Unable
    return lambda: pa.table({"row": pc.list_parent_indices(x), "x": x.values}).group_by("row").aggregate([("x", op)])


def _numbers(array: pa.Array) -> np.ndarray:
    while pa.types.is_nested(array.type):
        array = array.flatten()
    return array.to_numpy(zero_copy_only=False)


def contenders(op: str, w: Workload) -> list[Contender]:
    def read_arrow(result: Any) -> np.ndarray:
        if not isinstance(result, pa.Table):
            return _numbers(result)
        out = np.zeros(w.nrows)
        out[result["row"].to_numpy()] = result[f"x_{op}"].to_numpy()
        return out

    return [
        Contender(
            "Polars", lambda: _polars(op, w), read=lambda frame: flat([_numbers(s.rechunk().to_arrow()) for s in frame])
        ),
        Contender("PyArrow", lambda: _pyarrow(op, w), read=read_arrow),
    ]
