"""Tables with times and categories: in, through windows and joins, and out again with their types."""

import datetime

import jax
import numpy as np
import pytest

import jragged as jrg

pa, pd, pl = (pytest.importorskip(name) for name in ("pyarrow", "pandas", "polars"))

LEVELS = ["low", "mid", "high"]
# Clocks in Berlin went forward at 01:00 UTC.
UTC = pd.to_datetime(["2024-03-31 01:30", "2024-03-31 00:30", "2024-03-30 23:00", "2024-03-31 00:30"], utc=True)
SECONDS = [int(t.timestamp()) for t in UTC]
FRAME = pd.DataFrame(
    {
        "id": ["b", "b", "a", "a"],
        "t": UTC.tz_convert("Europe/Berlin"),
        "level": pd.Categorical(["high", "low", "mid", "low"], LEVELS, ordered=True),
        "wait": pd.to_timedelta([1, 2, 3, 4], "min"),
        "note": ["w", "x", "y", "z"],
        "v": [1, 2, 3, 4],
    }
)


def in_polars(frame):
    return pl.from_pandas(frame).with_columns(pl.col("level").cast(pl.String).cast(pl.Enum(LEVELS)))


def in_chunks(frame):
    table = pa.Table.from_pandas(frame)
    return pa.concat_tables([table.slice(3), table.slice(0, 2), table.slice(2)]).slice(1)


def with_an_index(frame):
    return frame.set_index(["id", "t"])


def in_a_dict(frame):
    return dict(frame.items())


forms = pytest.mark.parametrize("form", [pd.DataFrame, with_an_index, in_polars, in_chunks, in_a_dict])


@forms
def test_there_and_back(form):
    table = form(FRAME)
    names = ["t", "level", "wait", "v"]
    ids, rows = jrg.group_by(table, "id", sort_by="t", columns=names, time_unit="s")
    assert rows["t"].tolist() == [[SECONDS[2], SECONDS[3]], [SECONDS[1], SECONDS[0]]]
    assert rows["level"].tolist() == [[1, 0], [0, 2]]
    assert rows["wait"].tolist() == [[180, 240], [120, 60]]
    expected = FRAME.sort_values(["id", "t"], ignore_index=True)[["id", *names]]
    for options in ({}, {"time_unit": "s"}):
        back = jrg.to_table({"id": ids, **rows}, like=table, **options)
        assert back.to_pydict() == pa.Table.from_pandas(expected).to_pydict()
        assert back["t"].type.tz == "Europe/Berlin" and back["level"].type.ordered and back["v"].type == pa.int64()
    if form is in_polars:
        assert pl.DataFrame(back).select(expected.columns).schema == table.select(expected.columns).schema
    assert jrg.from_arrow(table, columns=["level"])["level"].tolist() == [2, 0, 1, 0]


@forms
def test_keys_keep_their_order_and_zone(form):
    table = form(FRAME)
    levels, rows = jrg.group_by(table, "level", columns="v")
    assert levels.tolist() == LEVELS and rows["v"].tolist() == [[2, 4], [3], [1]]
    assert jrg.group_by(table, "id", sort_by="level", columns="v")[1]["v"].tolist() == [[4, 3], [2, 1]]
    days, rows = jrg.group_by(table, "t", columns="v")
    assert days[0].isoformat() == "2024-03-31T00:00:00+01:00"
    assert jrg.to_table({"t": days, **rows})["t"].type.tz == "Europe/Berlin"
    assert jrg.group_by(table, "t", columns="v", keys=[UTC[0], UTC[2]])[1]["v"].tolist() == [[1], [3]]


@forms
def test_keys_line_two_tables_up(form):
    ids, rows = jrg.group_by(form(FRAME), "id", columns="v", keys=pl.Series(["c", "b", "b"]))
    assert ids.tolist() == ["c", "b", "b"] and rows["v"].tolist() == [[], [1, 2], [1, 2]]
    keys = {"id": ["b", "a", "a"], "level": ["low", "high", "mid"]}
    assert jrg.group_by(form(FRAME), ["id", "level"], columns="v", keys=keys)[1]["v"].tolist() == [[2], [], [3]]


@forms
def test_a_table_with_no_lines(form):
    table = form(FRAME)
    empty = {name: column[:0] for name, column in table.items()} if isinstance(table, dict) else table[:0]
    for key in ("id", "t", "level", ["id", "level"]):
        keys, rows = jrg.group_by(empty, key, sort_by="note", columns=["v", "wait"], time_unit="s")
        assert len(rows) == 0
    assert jrg.to_table({**keys, **rows}, like=empty).num_rows == 0
    assert jrg.group_by(empty, "id", columns="v", keys=["a"])[1].tolist() == [[]]


@pytest.mark.parametrize(
    "key",
    [
        pd.cut([15, 5, 15], [0, 10, 20]),
        pd.PeriodIndex(["2024-10", "2024-02", "2024-10"], freq="M"),
        pd.Series([np.nan, "a", float("nan")], dtype=object),
        pd.Series([np.nan, "a", np.nan]),
        pd.Series([np.nan, 1.0, float("nan")], dtype=object),
    ],
)
def test_keys_that_pandas_makes(key):
    frame = pd.DataFrame({"k": key, "v": [1, 2, 3]})
    for table in (frame, {"k": key, "v": [1, 2, 3]}, {"k": np.array(list(key), object), "v": [1, 2, 3]}):
        keys, rows = jrg.group_by(table, "k")
        assert rows["v"].tolist() == [[2], [1, 3]] and keys[0] == frame["k"][1]
        assert jrg.to_table({"k": keys, **rows}).to_pandas()["k"][0] == frame["k"][1]
    assert jrg.to_table({"k": keys, **rows}, like=frame)["k"].type == pa.array(frame["k"]).type


def test_missing_values():
    frame = pd.DataFrame({"k": 0, "c": pd.Categorical(["x", None])})
    _, rows = jrg.group_by(frame, "k", fill_value=-1)
    assert jrg.to_table(rows, like=frame)["c"].to_pylist() == ["x", None]
    assert jrg.group_by({"k": [0, 0], "v": [1, None]}, "k", fill_value=9)[1]["v"].tolist() == [[1, 9]]
    assert jrg.group_by(pd.DataFrame(columns=["k", "v"]), "k", sort_by="v")[1].fields == ("v",)


def test_polars_columns_in_to_table():
    x = jrg.asarray([[1, 2], [3]])
    columns = {
        "s": pl.Series(["a", "b"]),
        "c": pl.Series(["a", "b"], dtype=pl.Categorical),
        "f": pl.Series([np.nan, 1]),
    }
    table = jrg.to_table({"x": x, **columns}, nan_is_null=True)
    assert table.to_pydict() == {"x": [1, 2, 3], "s": [*"aab"], "c": [*"aab"], "f": [None, None, 1]}
    assert jrg.to_table({"x": x, "n": pl.Series([[{"s": "a"}], []])})["n"].to_pylist() == [[{"s": "a"}]] * 2 + [[]]


@pytest.mark.parametrize(
    "origin",
    ["2024-03-31", "2024-03-31T01:00+01:00", np.datetime64("2024-03-31"), datetime.date(2024, 3, 31),
     pd.Timestamp("2024-03-31 09:00", tz="Asia/Tokyo")],
)  # fmt: skip
def test_an_origin(origin):
    options = {"time_unit": "ms", "time_origin": origin}
    table = pa.table({"t": [[UTC[2], None]], "day": [datetime.date(2024, 4, 1)]})
    columns = jrg.from_arrow(table, fill_value=np.nan, dtype={"t": float}, **options)
    np.testing.assert_equal(columns["t"].tolist(), [[-3_600_000, np.nan]])
    assert columns["day"].tolist() == [86_400_000]
    back = jrg.to_table(columns, like=table, nan_is_null=True, **options)
    assert back.to_pydict() == {"t": [UTC[2], None], "day": [datetime.date(2024, 4, 1)] * 2}


def test_nanoseconds_and_numpy_times():
    stamps = np.array(["2024-01-01T00:00:00.000000001", "1900-01-01"], "M8[ns]")
    with jax.enable_x64():
        _, rows = jrg.group_by({"k": [0, 0], "t": stamps}, "k", sort_by="t", time_unit="ns")
        assert rows["t"].tolist() == [stamps.view(np.int64)[::-1].tolist()]
    _, rows = jrg.group_by({"k": [0, 0], "t": stamps.astype("M8[h]")}, "k", time_unit="D")
    assert rows["t"].tolist() == [[19723, -25567]]
    days = stamps.astype("M8[D]")
    assert jrg.group_by({"k": days, "v": [1, 2]}, "k", keys=days.tolist()[:1])[1]["v"].tolist() == [[1]]


def hours():
    return {"t": jrg.asarray([[1, 2]])}


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: jrg.group_by(FRAME, "id", columns="t"), "'t' holds timestamp.*time_unit="),
        (lambda: jrg.group_by(FRAME, "id", time_unit="s"), "'note' holds.*columns="),
        (lambda: jrg.group_by(FRAME, "id", columns="t", time_unit="h"), "'t' are not whole.*finer unit"),
        (lambda: jrg.group_by(FRAME, "id", columns="t", time_unit="ms"), "'t' do not fit in int32.*time_origin="),
        (lambda: jrg.from_arrow(FRAME, time_origin="2024-01-01"), "time_unit must be one of"),
        (lambda: jrg.from_arrow(FRAME, columns=["tt"]), "'tt' is not the name"),
        (lambda: jrg.group_by(FRAME[["id", "v", "v"]], "id"), "2 columns are named 'v'"),
        (lambda: jrg.group_by(pa.table([[1], [2], [3]], ["k", "v", "v"]), "k"), "2 columns are named 'v'"),
        (lambda: jrg.group_by({"k": [1, "1"], "v": [1, 2]}, "k"), "cannot be put in order"),
        (lambda: jrg.group_by(FRAME, "id", columns="v", keys=[1]), "Give them one type"),
        (lambda: jrg.group_by(FRAME, "t", columns="v", keys=[datetime.datetime(2024, 1, 1)]), "all have a zone"),
        (lambda: jrg.to_table(hours(), like=FRAME), "Pass the time_unit="),
        (lambda: jrg.to_table({"level": hours()["t"] * 2}, like=FRAME), "'level' cannot become"),
        (lambda: jrg.to_table({"v": hours()["t"] / 2}, like=FRAME), "'v' cannot become int64"),
    ],
)
def test_refusals(call, text):
    with pytest.raises((TypeError, ValueError, OverflowError), match=text):
        call()


def test_storms_against_polars_and_pandas(data):
    names = ["hours", "wind", "category"]
    lines = pl.read_parquet(data / "storms.parquet").select(names).with_row_index("id").explode(names)
    # Every track starts two days before summer time does, and some times come twice.
    since = pl.duration(hours=(pl.col("hours") - pl.col("hours").min().over("id")) // 9 * 9)
    start = pl.lit(datetime.datetime(2024, 3, 29, tzinfo=datetime.UTC))
    lines = lines.select("id", "wind", pl.col("category").cast(float), t=(start + since).dt.convert_time_zone("CET"))
    shuffled = lines.sample(fraction=1, shuffle=True, seed=0)
    lines = shuffled.sort("id", "t", maintain_order=True)
    ids, storms = jrg.group_by(shuffled, "id", sort_by="t", time_unit="s", fill_value={"category": np.nan})
    assert pl.DataFrame(jrg.to_table({"id": ids, **storms}, like=lines, nan_is_null=True))[lines.columns].equals(lines)

    def same(ours, theirs):
        ours = jrg.ravel(ours) if isinstance(ours, jrg.Ragged) else ours
        np.testing.assert_allclose(ours, np.asarray(theirs, float), rtol=2e-5, atol=2e-5)

    for name in ("sum", "mean", "min", "max", "std"):
        window = getattr(pl.col("category"), f"rolling_{name}_by")("t", "27h", min_samples=2).over("id")
        ours = jrg.rolling(storms["category"], 27 * 3600, name, by=storms["t"], min_items=2, ddof=1)
        same(ours, lines.select(window).to_series())
    for method in ("average", "min", "max", "dense", "ordinal"):
        same(jrg.rank(storms["wind"], 1, method=method), lines.select(pl.col("wind").rank(method).over("id"))["wind"])

    reports = shuffled.filter(pl.col("wind") > 60).select("id", "t", strong="wind")
    _, strong = jrg.group_by(reports, "id", sort_by="t", time_unit="s", keys=ids)
    latest = jrg.searchsorted(strong["t"], storms["t"], side="right") - 1
    left, right = (table.to_pandas().sort_values("t", kind="stable") for table in (lines, reports))
    joined = pd.merge_asof(left, right, on="t", by="id").set_index(left.index).sort_index()
    same(jrg.pick(strong["strong"], latest, fill_value=-1), joined["strong"].fillna(-1))

    groups = lines.to_pandas().groupby("id")
    same(jrg.nanquantile(storms["category"], 0.3, 1), groups["category"].quantile(0.3))
    same(jrg.percentile(storms["wind"], 90, 1), groups["wind"].quantile(0.9))
    peaks = lines.group_by("id", maintain_order=True).agg(pl.col("category").arg_max())["category"]
    same(jrg.nanargmax(storms["category"], 1), peaks.cast(int).fill_null(-1))
    seconds = [(own["t"] - own["t"].min()).dt.total_seconds() for _, own in groups]
    winds = [own["wind"].astype(float) for _, own in groups]
    same(jrg.trapezoid(storms["wind"], storms["t"]), list(map(np.trapezoid, winds, seconds)))
    same(jrg.average(storms["wind"], 1, weights=storms["wind"]), [np.average(w, weights=w) for w in winds])
    same(jrg.linalg.norm(storms["wind"], axis=1), list(map(np.linalg.norm, winds)))
