"""The habits of NumPy, Arrow, IPython and type checkers."""

import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import scipy.special
from op_table import assert_same

import jragged as jrg
from jragged import _protocols
from jragged._array import ragged, signatures

pytestmark = pytest.mark.both_jax

ROWS = [[4.0, 1.25, 9.0], [], [16.0, 2.0]]


@pytest.fixture
def x():
    return jrg.asarray(ROWS, capacity=8)


INSIDE_ROWS = {
    "sqrt": lambda x, axis: np.sqrt(x),
    "arctan2": lambda x, axis: np.arctan2(2.0, x),
    "power": lambda x, axis: np.power(x, 2),
    "a ufunc that only jnp has": lambda x, axis: np.deg2rad(x),
    "divmod": lambda x, axis: np.divmod(x, 3)[1],
    "sum": lambda x, axis: np.sum(x, axis),
    "sum by name": lambda x, axis: np.sum(a=x, axis=axis, out=None),
    "amax": lambda x, axis: np.amax(x, axis, initial=3.0),
    "cumsum": lambda x, axis: np.cumsum(x, axis, np.float32),
    "diff, whose second argument is n": lambda x, axis: np.diff(x, 2),
    "round": lambda x, axis: np.round(x, 1),
    "clip": lambda x, axis: np.clip(x, a_min=2, a_max=5),
    "where": lambda x, axis: np.where(x > 2, x, 0),
    "sort": lambda x, axis: np.sort(x),
    "roll": lambda x, axis: np.roll(x, 1, axis),
    "repeat": lambda x, axis: np.repeat(x, 2, axis),
    "concatenate": lambda x, axis: np.concatenate([x, x], axis),
    "methods": lambda x, axis: x.cumsum(axis).cumprod(axis).round(1).clip(5, 70),
    "argsort": lambda x, axis: x.argsort(),
}


@pytest.mark.parametrize("name", INSIDE_ROWS)
def test_numpy_calls_ours(x, name):
    expected = [INSIDE_ROWS[name](np.float32(row), 0) for row in ROWS]
    assert_same(INSIDE_ROWS[name](x, 1), expected)
    if name != "repeat":
        assert_same(jax.jit(lambda x: INSIDE_ROWS[name](x, 1))(x), expected)


def test_arrays_on_the_left_of_an_operator(x):
    column = np.float32([[1], [2], [3]])
    for left in (column, jnp.asarray(column), np.ma.array(column)):
        assert (left * x).tolist() == [[4, 1.25, 9], [], [48, 6]]
    assert (np.float32(4) == x).tolist() == [[True, False, False], [], [False, False]]


def test_numpy_functions_of_the_whole_array(x):
    assert (np.ndim(x), np.shape(x), np.size(x), np.result_type(x)) == (2, (3, None), 5, np.float32)
    assert np.histogram(x, 2, (0, 20), weights=x)[0].tolist() == [16.25, 16]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (np.asarray, "no dense form"),
        (np.linalg.svd, "numpy.linalg.svd is not implemented.*jragged.vmap"),
        (np.nancumsum, "numpy.nancumsum is not implemented.*nearest function is jragged.cumsum"),
        (lambda x: np.array_equiv(x, x), "nearest function is jragged.array_equal"),
        (lambda x: np.unique(x, axis=1), r"jragged.unique\(x, axis=1\)"),
        (np.modf, "numpy.modf is not implemented"),
        (np.add.reduce, "add.reduce does not take"),
        (lambda x: np.sqrt(x, out=np.zeros(8)), "sqrt with out="),
        (scipy.special.erf, "map_elements"),
        (lambda x: np.sort(x, kind="heap"), "no argument kind="),
        (lambda x: np.stack([x, x], 1), "no argument axis="),
    ],
)
def test_what_numpy_cannot_do_is_refused(x, call, message):
    with pytest.raises(TypeError, match=message):
        call(x)


@pytest.mark.parametrize("call", [np.cumsum, np.flip, np.unique, lambda x: np.roll(x, 1), lambda x: np.repeat(x, 2)])
def test_numpys_default_of_flattening_is_not_taken_for_the_rows(x, call):
    with pytest.raises((TypeError, ValueError), match="axis"):
        call(x)


SQUARE = np.float32([[3, 1, 2], [5, 9, 4], [8, 7, 6]])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.isin(x, x[::-1, :1]),
        lambda x: np.isin([1, 5, 0], x),
        lambda x: np.roll(x, (1, 1), axis=1),
        lambda x: np.roll(x, np.array([1, 0, 1]), axis=1),
        lambda x: np.roll(x, (1, 2), axis=(0, 1)),
        lambda x: np.roll(x, 1, axis=(0, 1)),
        lambda x: np.repeat(x, [2], axis=1),
        lambda x: np.repeat(x, [2, 0, 1], axis=0),
        lambda x: np.append(x, np.float32(0.5)),
        lambda x: np.append(x, x, axis=1),
        lambda x: np.var(x, axis=1, correction=1),
        lambda x: np.nanstd(x, correction=1),
        lambda x: np.take_along_axis(x, np.argsort(x), 1),
        lambda x: np.linalg.norm(x, 1, 1),
        lambda x: np.average(x, 0, [1, 2, 3]),
        lambda x: np.trapezoid(x, x),
        lambda x: np.percentile(x, [10, 50], 1),
        lambda x: np.isclose(x, 2.1, 0.1),
    ],
)
def test_rows_of_one_length_give_numpys_answer(call):
    assert_same(call(jrg.asarray(SQUARE)), call(SQUARE))


def test_counts_for_positions_are_not_taken_for_rows():
    with pytest.raises(ValueError, match=r"each position.*call jragged.repeat"):
        np.repeat(jrg.asarray(SQUARE), [2, 0, 1], axis=1)


def test_an_axis_that_numpy_requires(x):
    """NumPy 2.0 has no default for it."""

    def take_along_axis(arr, indices, axis): ...

    assert_same(_protocols._translated(take_along_axis, jrg.take_along_axis, (x, x.argsort(), 1), {}), x.sort())


class Metres:
    units = "m"

    def __array__(self, dtype=None, copy=None):
        return np.float32(2)[...]

    def __array_ufunc__(self, *args, **options):
        return "its own ufunc"

    def __array_function__(self, *args):
        return "its own function"


def test_a_type_that_we_do_not_know_gets_its_turn(x):
    assert np.multiply(x, Metres()) == "its own ufunc"
    assert np.clip(x, Metres(), None) == "its own function"
    with pytest.raises(TypeError, match="unit of a Metres would be lost"):
        jrg.multiply(x, Metres())


def test_size(x):
    nested = jrg.asarray([[[1], [2, 3]], [[4]]])
    cases = [(x, 5), (nested[:1], 3), (x[..., None] * jnp.ones((1, 1, 2)), 10), (jrg.stack([x, x]), 10)]
    for one, size in [*cases, (jrg.from_offsets(nested.values, [0, 1]), 1), (jrg.zip({"a": x, "b": x}), 5)]:
        assert (type(one.size), one.size) == (int, size)
        assert jax.jit(lambda one: one.size)(one) == size


def test_arrow(x):
    assert pa.array(x).to_pylist() == pl.Series(x).to_list() == ROWS
    assert pa.array(x, pa.large_list(pa.float64())).type == pa.large_list(pa.float64())
    assert pl.DataFrame({"x": x})["x"].to_list() == ROWS
    assert jrg.asarray(x) is x or jrg.asarray(x).capacity == 8


def test_fields_are_attributes(x):
    records = jrg.zip({"pt": x, "sum": x, "two words": x})
    assert records.pt.tolist() == jax.jit(lambda records: records.pt)(records).tolist() == ROWS
    assert callable(records.sum)
    assert {"pt", "tolist"} <= set(dir(records))
    assert records._ipython_key_completions_() == ("pt", "sum", "two words")
    assert pickle.loads(pickle.dumps(records)).pt.tolist() == ROWS
    with pytest.raises(AttributeError, match="eta"):
        records.eta  # noqa: B018
    with pytest.raises(AttributeError, match="only records have keys"):
        x.keys  # noqa: B018


def test_the_declared_options_of_reductions_are_those_of_the_functions():
    source = inspect.getsource(ragged).splitlines()
    declared = {
        line.split()[0]: line.rpartition(".")[2][:-1]
        for line in source
        if line.startswith(" ") and "signatures." in line
    }
    assert len(declared) == 15
    for name, family in declared.items():
        assert [*inspect.signature(getattr(signatures, family)).parameters] == [
            *inspect.signature(getattr(jrg, name)).parameters
        ][1:]


@pytest.mark.slow
def test_mypy_knows_reductions_and_indexing(tmp_path):
    program = """import jragged as jrg
def f(x: jrg.Ragged) -> None:
    x.sum(1, keepdims=True)
    x.sum(keepdim=True)
    x.var(initial=0)
    x["a"].lengths.nrows
    x.max().nrows
    x[{}]
"""
    root = Path(jrg.__file__).parents[1]
    (tmp_path / "program.py").write_text(program)
    run = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "program.py"], capture_output=True, text=True, cwd=root
    )
    assert {int(line.split(":")[1]) for line in run.stdout.splitlines() if ": error" in line} == {4, 5, 6, 7, 8}
