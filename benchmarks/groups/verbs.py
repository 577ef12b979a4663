"""The everyday verbs, called eagerly, beside the quickest way that we know in each of Awkward, Polars and pandas.

A peer may start from lists or from a flat table that is sorted by row, whichever suits it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import awkward as ak
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import jragged as jrg
from benchmarks.harness import Cell, Contender, flat
from benchmarks.workloads import Workload, over, workload

Calls = dict[str, Callable[[], Any]]
EDGES = np.linspace(-3, 3, 13, dtype=np.float32)
WINDOW = 8
SPAN = 100


def _read(result: Any) -> np.ndarray:
    if isinstance(result, (pl.DataFrame, pd.DataFrame)):
        result = result[result.columns[-1]]
    if isinstance(result, pl.Series):
        result = result.to_arrow()
    if isinstance(result, (pa.Array, pa.ChunkedArray)):
        result = ak.from_arrow(result)
    if isinstance(result, ak.Array):
        result = ak.to_numpy(ak.ravel(ak.fill_none(result, np.nan, axis=-1)))
    return flat(np.asarray(result) if isinstance(result, pd.Series) else result)


def _verbs(w: Workload) -> dict[str, Calls]:
    whole, holed = np.int32(np.floor(2 * w.values)), np.where(w.values > 1, np.nan, w.values)
    columns: dict[str, Any] = {"x": w.values, "n": whole, "h": holed, "c": whole % 3, "t": np.float32(2 * w.positions)}
    x, n, h, c, t = (jrg.from_lengths(column, w.lengths) for column in columns.values())
    ax, an, ah, ac, at = (ak.unflatten(column, w.lengths) for column in columns.values())
    offsets = pa.array(w.offsets)
    lists = pl.DataFrame(
        {name: pa.LargeListArray.from_arrays(offsets, pa.array(own, from_pandas=True)) for name, own in columns.items()}
    )
    long = pl.DataFrame({"id": pl.Series(w.ids).set_sorted(), **columns})
    groups, e, col = pd.DataFrame({"id": w.ids, **columns}).groupby("id"), pl.element(), pl.col
    best, mask, wanted = x.argmax(1), x > 0, np.array([-3, 0, 2, 5], np.int32)
    their_best, their_mask, pieces = ak.argmax(ax, axis=1, keepdims=True), ax > 0, jrg.run_lengths(n)
    their_pieces, nested, their_nested = (
        ak.run_lengths(an),
        jrg.chunk(x, 2),
        ak.unflatten(ax, ak.ravel(ak.run_lengths(ak.local_index(ax) // 2)), axis=1),
    )
    order = np.random.default_rng(0).permutation(len(w.ids))
    lines = pa.table({"id": w.ids[order], "t": columns["t"][order], "x": w.values[order]})
    frame, ids = pl.DataFrame(lines), np.arange(w.nrows, dtype=np.int32)
    with_ids = lists.select(id=ids, x="x")
    bins = len(EDGES) - 1
    cell = ((col("x") + 3) * 2).floor().cast(pl.Int32)

    points, their_points, index = t[:, :-1] + 1, ak.to_packed(at[:, :-1] + 1), pl.Series(np.asarray(best))

    def end_to_end(times: ak.Array) -> np.ndarray:
        """No peer interpolates by row, so the rows are put far apart on one axis."""
        return ak.to_numpy(ak.ravel(times + 1e4 * ids))

    def rolling(name: str, **options: Any) -> Calls:
        window = getattr(col("x"), f"rolling_{name}")(WINDOW, min_samples=1, **options)
        return {
            "jragged": lambda: jrg.rolling(x, WINDOW, name, min_items=1),  # type: ignore[arg-type]
            "Polars": lambda: long.select(window.over("id")),
        }

    def without_nan(name: str, **options: Any) -> Calls:
        return {
            "jragged": lambda: getattr(jrg, f"nan{name}")(h, 1),
            "Polars": lambda: lists.select(getattr(col("h").list, name)(**options)),
        } | ({} if name == "median" else {"Awkward": lambda: getattr(ak, f"nan{name}")(ah, axis=1)})

    return {
        "repeat": {
            "jragged": lambda: jrg.repeat(x, c, 1),
            "Awkward": lambda: ak.unflatten(
                np.repeat(ak.to_numpy(ak.ravel(ax)), ak.to_numpy(ak.ravel(ac))), ak.sum(ac, axis=1)
            ),
        },
        "chunk": {
            "jragged": lambda: jrg.chunk(x, 3),
            "Awkward": lambda: ak.unflatten(ax, ak.ravel(ak.run_lengths(ak.local_index(ax) // 3)), axis=1),
        },
        "split": {
            "jragged": lambda: jrg.split(x, mask),
            "Polars": lambda: long.group_by(
                (col("id") + (col("x") > 0).cum_sum()).set_sorted(), maintain_order=True
            ).agg("x"),
        },
        "unflatten": {
            "jragged": lambda: jrg.unflatten(x, pieces),
            "Awkward": lambda: ak.unflatten(ax, ak.ravel(their_pieces), axis=1),
        },
        "run_lengths": {"jragged": lambda: jrg.run_lengths(n), "Awkward": lambda: ak.run_lengths(an)},
        "shift": {
            "jragged": lambda: jrg.shift(x, 1),
            "Polars": lambda: lists.select(col("x").list.shift(1)),
            "pandas": lambda: groups.x.shift(1),
        },
        "rolling mean": rolling("mean"),
        "rolling max": rolling("max"),
        "rolling std": rolling("std", ddof=0),
        "interp": {
            "jragged": lambda: jrg.interp(points, t, x),
            "Awkward": lambda: np.interp(end_to_end(their_points), end_to_end(at), ak.to_numpy(ak.ravel(ax))),
        },
        "unique with counts": {
            "jragged": lambda: jrg.unique(n, 1, return_counts=True)[1],
            "Awkward": lambda: ak.run_lengths(ak.sort(an)),
        },
        "isin": {
            "jragged": lambda: jrg.isin(n, wanted),
            "Polars": lambda: lists.select(col("n").list.eval(e.is_in(wanted.tolist()))),
        },
        "isin by row": {
            "jragged": lambda: jrg.isin(n, n[:, :2]),
            "Polars": lambda: long.select(col("n").is_in(col("n").head(2).implode()).over("id")),
            "Awkward": lambda: ak.any(np.equal(*ak.unzip(ak.cartesian([an, an[:, :2]], nested=True))), axis=2),
        },
        "histogram": {
            "jragged": lambda: jrg.histogram(x, EDGES, axis=1),
            "Polars": lambda: np.bincount(
                long.select((col("id") * bins + cell).filter(abs(col("x")) < 3))["id"], minlength=w.nrows * bins
            ),
        },
        "sum with where": {
            "jragged": lambda: x.sum(1, where=mask),
            "Awkward": lambda: ak.sum(ax[their_mask], axis=1),
            "Polars": lambda: lists.select(col("x").list.eval(e.clip(0)).list.sum()),
        },
        "nanmean": without_nan("mean"),
        "nanstd": without_nan("std", ddof=0),
        "nanmedian": without_nan("median"),
        "sum over an outer axis": {"jragged": lambda: nested.sum(1), "Awkward": lambda: ak.sum(their_nested, axis=1)},
        "pick": {
            "jragged": lambda: jrg.pick(x, best, fill_value=np.nan),
            "Awkward": lambda: ak.firsts(ax[their_best]),
            "Polars": lambda: lists.select(col("x").list.get(pl.lit(index), null_on_oob=True)),
        },
        "group_by": {
            "jragged": lambda: jrg.group_by(lines, "id", sort_by="t")[1]["x"],
            "Polars": lambda: frame.group_by("id").agg("t", col("x").sort_by("t")).sort("id"),
            "Polars, sorted first": lambda: frame.sort("id", "t").group_by("id", maintain_order=True).agg("t", "x"),
        },
        "to_table": {
            "jragged": lambda: jrg.to_table({"id": ids, "x": x})["x"],
            "Polars": lambda: with_ids.explode("x", empty_as_null=False),
        },
    }


def _in_time(w: Workload) -> dict[str, Calls]:
    """Readings 1 to 20 seconds apart. A peer gets them sorted as it needs them, and for a join that is by time."""
    rng = np.random.default_rng(0)
    elapsed = np.cumsum(rng.integers(1, 21, len(w.values)))
    seconds = np.int32(elapsed - elapsed[w.offsets[w.ids]])
    asked = seconds + np.int32(w.ids % 7 - 3)
    x, t, u = (jrg.from_lengths(column, w.lengths) for column in (w.values, seconds, asked))
    long = pl.DataFrame({"id": pl.Series(w.ids).set_sorted(), "t": seconds, "x": w.values})
    questions = pl.DataFrame({"id": long["id"], "t": asked})
    lists = long.group_by("id", maintain_order=True).agg("x")
    frame = pd.DataFrame({"id": w.ids, "x": w.values}, index=pd.to_datetime(seconds, unit="s"))
    left, right = (table.to_pandas().sort_values("t", kind="stable") for table in (questions, long))
    back = np.argsort(left.index)

    def window(name: str) -> Calls:
        theirs = getattr(pl.col("x"), f"rolling_{name}_by")("t", f"{SPAN}i")
        return {
            "jragged": lambda: jrg.rolling(x, SPAN, name, by=t),  # type: ignore[arg-type]
            "Polars": lambda: long.select(theirs.over("id")),
            "pandas": lambda: getattr(frame.groupby("id").x.rolling(f"{SPAN}s"), name)(),
        }

    return {
        "mean over a time": window("mean"),
        "max over a time": window("max"),
        "rank": {
            "jragged": lambda: jrg.rank(x, 1),
            "Polars": lambda: long.select(pl.col("x").rank().over("id")),
            "Polars, on lists": lambda: lists.select(pl.col("x").list.eval(pl.element().rank())),
            "pandas": lambda: frame.groupby("id").x.rank(),
        },
        "as-of join": {
            "jragged": lambda: jrg.pick(x, jrg.searchsorted(t, u, side="right") - 1, fill_value=np.nan),
            "Polars": lambda: questions.join_asof(long, on="t", by="id", check_sortedness=False),
            "pandas": lambda: pd.merge_asof(left, right, on="t", by="id")["x"].to_numpy()[back],
        },
    }


def _cell(verb: str, name: str, calls: Calls, warm_ups: int = 32) -> Cell:
    expected = _read(calls["jragged"]())

    def agrees(got: np.ndarray) -> None:
        """A number can lie on the edge of a bin."""
        assert np.mean(~np.isclose(got, expected, rtol=1e-3, atol=2e-3, equal_nan=True)) < 1e-5

    for _ in range(warm_ups):  # An eager call that is repeated gets compiled.
        calls["jragged"]()
    contenders = [
        Contender(own, lambda call=call: call, "ours" if own == "jragged" else "peer", _read)
        for own, call in calls.items()
    ]
    return Cell(verb, name, contenders, agrees)


def cells_in_time(scale: float = 1) -> Iterator[Cell]:
    """On rows of like lengths, and with a quarter of the items in one row."""
    medium = workload("medium", scale)
    rest = medium.lengths[: 3 * medium.nrows // 4]
    for w in (medium, over("one long row", np.append(rest, rest.sum() // 3))):
        for verb, calls in _in_time(w).items():
            yield _cell(verb, w.name, calls, warm_ups=10)


def cells(scale: float = 1) -> Iterator[Cell]:
    for name in ("short", "medium"):
        for verb, calls in _verbs(workload(name, scale)).items():
            yield _cell(verb, name, calls)
    yield from cells_in_time(scale)
