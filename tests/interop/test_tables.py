"""Flat tables in and out, and the everyday verbs against pandas, Polars and Awkward on the real data."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

pa, pd, pl, ak = (pytest.importorskip(name) for name in ("pyarrow", "pandas", "polars", "awkward"))
pq = pytest.importorskip("pyarrow.parquet")

DAYS = [datetime.datetime(2020, 1, day) for day in (3, 1, 2, 1)]
LINES = {"name": ["Bo", "Al", "Bo", "Bo"], "day": DAYS, "wind": [50, 20, 35, 10]}


def chunked(lines):
    table = pa.table(lines)
    return pa.concat_tables([table.slice(3), table.slice(0, 2), table.slice(2)]).slice(1)


def categorical(lines):
    return pl.DataFrame(lines).with_columns(pl.col("name").cast(pl.Categorical))


@pytest.mark.parametrize("make", [dict, pa.table, chunked, pd.DataFrame, pl.DataFrame, categorical])
def test_any_table_groups_alike(make):
    names, tracks = jrg.group_by(make(LINES), "name", sort_by="day")
    assert names.tolist() == ["Al", "Bo"] and tracks.fields == ("wind",)
    assert tracks["wind"].tolist() == [[20], [10, 35, 50]]
    keys, lines = jrg.group_by(make(LINES), ["day", "name"])
    assert keys["name"].tolist() == ["Al", "Bo", "Bo", "Bo"] and lines["wind"].tolist() == [[20], [10], [35], [50]]
    assert jrg.to_table({**keys, **lines}).column("day").to_pylist() == sorted(DAYS)


def test_keys_and_order_keep_all_their_digits():
    table = {"id": np.array([2**40, -5, 2**40], ">i8"), "t": 1.7e9 + np.array([2.0, 0, 1]), "v": jnp.arange(3.0)}
    ids, records = jrg.group_by(table, "id", sort_by="t", dtype={"t": "float32"})
    assert ids.tolist() == [-5, 2**40] and records["v"].tolist() == [[1], [2, 0]]
    small, _ = jrg.group_by({"k": np.tile(np.int8([127, -128]), 200), "v": np.arange(400)}, "k")
    assert small.tolist() == [-128, 127]
    assert jax.grad(lambda v: jrg.group_by(table | {"v": v}, "id", columns="v")[1]["v"].max(1).sum())(
        table["v"]
    ).tolist() == [
        0,
        1,
        1,
    ]
    ids, records = jrg.group_by(pa.table(LINES).select(["name", "wind"]).slice(0, 0), "name")
    assert len(ids) == len(records) == 0


def test_nulls_and_dtypes_by_column():
    table = pa.table({"k": [0, 0], "n": [None, 2], "x": [[None, 1.5], [2.0]], "m": [1, None]})
    options = {"fill_value": {"n": -1, "x": np.nan, "m": np.nan}, "dtype": {"m": float}}
    columns = jrg.from_arrow(table, **options)
    assert [columns[name].dtype for name in "nxm"] == [np.int32, np.float32, np.float32]
    assert jrg.to_arrow(columns, nan_is_null=True).to_pydict() == table.to_pydict() | {"n": [-1, 2]}
    keys, records = jrg.group_by(table, "k", **options)
    assert jrg.to_table({"k": keys, **records}, nan_is_null=True).to_pydict() == table.to_pydict() | {"n": [-1, 2]}


X = [[1], [2, 3]]


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: jrg.group_by(LINES, "nam"), "'nam' is not the name of a column"),
        (lambda: jrg.group_by(pa.table(LINES), "day"), "column 'name' holds string"),
        (lambda: jrg.group_by(LINES, "day"), "found strings.*column 'name'"),
        (lambda: jrg.group_by(pa.table({"k": [1, None], "v": [1, 2]}), "k"), "'k' has 1 nulls"),
        (lambda: jrg.group_by(pa.table({"k": [1], "v": [None]}), "k"), "Pass fill_value= to jragged.group_by"),
        (lambda: jrg.group_by({"k": [1, 2], "v": [1]}, "k"), "as many lines"),
        (lambda: jrg.group_by({"k": np.ma.array([1, 2], mask=[0, 1]), "v": [1, 2]}, "k"), "mask"),
        (lambda: jrg.from_arrow(pa.table({"a": [1]}), dtype={"b": int}), "dtype names the column 'b'"),
        (lambda: jrg.from_arrow(pa.table({"a": [1], "b": [None]}), fill_value={"a": 0}), "'b' has 1 null items"),
        (lambda: jrg.to_table({"a": jrg.asarray(X), "b": jrg.asarray(X[::-1])}), "different row lengths"),
        (lambda: jrg.to_table({"a": jrg.asarray(X), "b": [1, 2, 3]}), "'b' has 3 entries"),
        (lambda: jrg.to_table(jrg.asarray(X)), "pass records"),
    ],
)
def test_refusals(call, text):
    with pytest.raises((TypeError, ValueError), match=text):
        call()


def same(ours, theirs):
    ours = jrg.ravel(ours) if isinstance(ours, jrg.Ragged) else ours
    theirs = ak.to_numpy(ak.ravel(theirs)) if isinstance(theirs, ak.Array) else np.asarray(theirs)
    np.testing.assert_allclose(np.ravel(ours), theirs.astype(float).ravel(), rtol=2e-5, atol=2e-5)


def test_storms_against_pandas_and_polars(data):
    names = ["hours", "wind", "category"]
    long = pl.read_parquet(data / "storms.parquet").select(names).with_row_index("id").explode(names)
    long = long.cast({"category": pl.Float32}).unique(["id", "hours"], keep="first").sort("id", "hours")
    ids, storms = jrg.group_by(long.sample(fraction=1, shuffle=True, seed=0), "id", sort_by="hours", fill_value=np.nan)
    assert pl.from_arrow(jrg.to_table({"id": ids, **storms}, nan_is_null=True)).select(long.columns).equals(long)
    groups, (hours, wind, category) = long.to_pandas().groupby("id"), (storms[name] for name in names)
    for name in ("sum", "mean", "min", "max", "std"):
        same(jrg.rolling(category, 5, name, min_items=2, ddof=1), getattr(groups.category.rolling(5, 2), name)())
    for name in ("sum", "mean", "min", "max", "median"):
        same(getattr(jrg, f"nan{name}")(category, 1), groups.category.agg(name))
    same(jrg.nanvar(category, 1, ddof=1), groups.category.var())
    same(jrg.shift(category, -2), groups.category.shift(-2))
    same(
        wind.mean(1, where=category > 1),
        long.group_by("id", maintain_order=True).agg(pl.col("wind").filter(pl.col("category") > 1).mean())["wind"],
    )
    same(jrg.isin(wind, wind[:, :3]), groups.wind.transform(lambda own: own.isin(own[:3])))
    same(jrg.unique(wind, 1, return_counts=True)[1], groups.wind.value_counts().sort_index())
    edges, points = np.arange(0, 200, 25), np.arange(0, 300, 7)
    same(jrg.histogram(wind, edges, axis=1), [np.histogram(own.wind, edges)[0] for _, own in groups])
    found = jrg.interp(points, hours - hours[:, 0][:, None], wind)
    same(found, [np.interp(points, own.hours - own.hours.iloc[0], own.wind) for _, own in groups])


def test_papers_and_jets_against_awkward(data):
    papers = pq.read_table(data / "federalist.parquet")["tokens"]
    ours, theirs = jrg.from_arrow(papers), ak.Array(papers.to_pylist())
    same(ours.max(1), ak.max(theirs, axis=1))
    same(ours.sum(0), ak.sum(theirs, axis=0))
    same(jrg.run_lengths(ours // 500), ak.run_lengths(theirs // 500))
    words, flat = jrg.flatten(ours, 2), ak.flatten(theirs, axis=2)
    assert jrg.array_equal(jrg.unflatten(words, (ours >= 0).sum(2)), ours)
    assert jrg.array_equal(jrg.split(words, jrg.flatten(jrg.positions(ours), 2) == 0), ours)
    same((jrg.chunk(words, 64) >= 0).sum(2), ak.run_lengths(ak.local_index(flat) // 64))
    same(
        jrg.repeat(words, words % 3, 1),
        pl.Series(ak.to_numpy(ak.ravel(flat)))
        .to_frame("w")
        .select(pl.col("w").repeat_by(pl.col("w") % 3).explode().drop_nulls()),
    )
    jets = pq.read_table(data / "cms_ttbar_2015.parquet")["Jet_pt"]
    ours, theirs = jrg.from_arrow(jets), ak.from_arrow(jets)
    same(jrg.pick(ours, ours.argmin(1), fill_value=0), ak.fill_none(ak.min(theirs, axis=1), 0))
    same(jrg.argcombinations(ours, 3)[1], ak.argcombinations(theirs, 3)["1"])
    same(jrg.argcartesian(ours, ours[:, 1:])[1], ak.argcartesian([theirs, theirs[:, 1:]])["1"])
