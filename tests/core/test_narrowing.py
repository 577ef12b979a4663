"""64-bit data that float32 would destroy is refused at every door, and ordinary data is not."""

import jax
import numpy as np
import pytest

import jragged as jrg

pa = pytest.importorskip("pyarrow")

RNG = np.random.default_rng(0)
DESTROYED = {
    "times": np.array([1709287210.25, 1709287230.5, 1709287250.0]),
    "ids": np.array([20000001.0, 20000003.0]),
    "huge": np.array([1.0, 1e300]),
    "one id among many": np.insert(np.arange(9999.0), [777, 800], [-20000001, np.nan]),
    "an id among huge numbers": np.insert(np.full(9999, 1e30), 777, -20000001),
    "days": 2460310 + np.cumsum(RNG.exponential(0.3, 5000)),
    "bursts far apart": 1.7e9 + np.repeat(np.arange(40) * 1e7, 4) + np.tile([0.5, 20, 45, 70], 40),
}
ORDINARY = {
    "normal": RNG.normal(size=5000),
    "constant": np.full(500, 123456.789),
    "latitudes": 48 + np.cumsum(RNG.normal(0, 1e-6, 500)),
    "fine": np.linspace(0, 1, 100_000),
    "1e30": np.array([1e30, 2e30]),
    "counts": np.arange(5000.0),
    "prices": RNG.lognormal(13, 3, 5000),
    "special": np.array([np.nan, np.inf, -np.inf, 1e-300, 2.0**40]),
}


def loaded(column, path):
    jrg.save(path / "file", {"t": column})
    return jrg.load(path / "file")["t"]


def row(column):
    return jrg.zeros_like(jrg.arange([len(column)]), dtype=float)


DOORS = {
    "lists": lambda c, _: jrg.asarray([c.tolist(), []]),
    "arrays": lambda c, _: jrg.asarray(np.array_split(c, 2)),
    "mixed arrays": lambda c, _: jrg.asarray([c, np.float32([np.nan])])[:1],
    "dense": lambda c, _: jrg.asarray(c[None]),
    "a column of items": lambda c, _: jrg.asarray([np.stack([c, np.full(len(c), 0.5)], 1)])[..., 0],
    "frombuffer": lambda c, _: jrg.frombuffer(c, [len(c)]),
    "from_padded": lambda c, _: jrg.from_padded(np.pad(c, (0, 2))[None], lengths=[len(c)]),
    "with_values": lambda c, _: row(c).with_values(c),
    "operand": lambda c, _: jrg.arange(np.ones(len(c), int)) + c[:, None],
    "named records": lambda c, _: jrg.asarray([[{"t": t} for t in c.tolist()]])["t"],
    "named from_lengths": lambda c, _: jrg.from_lengths({"t": c}, [len(c)])["t"],
    "named from_arrow": lambda c, _: jrg.from_arrow(pa.table({"t": [c]}))["t"],
    "named group_by": lambda c, _: jrg.group_by({"k": np.zeros(len(c), int), "t": c}, "k")[1]["t"],
    "named load": loaded,
}


@pytest.mark.parametrize("door", DOORS)
def test_what_float32_destroys_is_refused(door, tmp_path):
    for column in DESTROYED.values():
        with pytest.raises(ValueError, match=r'jax_enable_x64.*subtract an origin.*dtype="float32"') as caught:
            DOORS[door](column, tmp_path)
        assert ("column 't'" in str(caught.value)) == door.startswith("named")


@pytest.mark.parametrize("door", DOORS)
def test_ordinary_data_loads(door, tmp_path):
    for column in ORDINARY.values():
        found = DOORS[door](column, tmp_path)
        np.testing.assert_array_equal(getattr(found, "values", found)[: len(column)], np.float32(column))


@pytest.mark.parametrize("name", DESTROYED)
def test_the_advice_works(name):
    column = DESTROYED[name]
    with np.errstate(over="ignore"):
        narrow = np.float32(column)
    for rows in ([column], [column.tolist()], column[None]):
        np.testing.assert_array_equal(jrg.asarray(rows, dtype="float32").values, narrow)
    with jax.enable_x64():
        np.testing.assert_array_equal(jrg.asarray([column]).values, column)


def test_neighbours_are_those_of_the_grouped_rows():
    key = np.tile(np.arange(50), 6)
    table = {"k": key, "t": 1.7e9 + key * 1e7 + np.repeat(np.arange(6) * 20.5, 50)}
    with pytest.raises(ValueError, match="column 't'"):
        jrg.group_by(table, "k")


def test_python_floats():
    x, seconds = jrg.asarray([[1.0]]), jrg.asarray([[1709287210]])
    for call in (lambda: x + 1e300, lambda: seconds - 1709287205.0, lambda: jrg.full([1], 20000001.0)):
        with pytest.raises(ValueError, match="in float32"):
            call()
    assert (x * 1e12).tolist() == [[np.float32(1e12)]]
    assert jrg.full([1], 20000001.0, dtype="float32").tolist() == [[2e7]]
