"""`jragged.testing`."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import find, given, strategies as st

import jragged as jrg
from jragged.testing import assert_allclose, ragged_arrays

ROWS = [[1.0, 2.0], [], [3.0]]
RECORDS = [[{"a": 1, "b": [1.5]}], [{"a": 2, "b": []}, {"a": 3, "b": [2.5, 3.5]}]]


def test_capacity_spare_slots_dtype_and_device_are_ignored(cpus):
    other = jrg.from_lengths(np.array([1, 2, 3, np.nan], jnp.bfloat16), [2, 0, 1], device=cpus[1])
    assert_allclose(jrg.asarray(ROWS), other)
    assert_allclose({"x": other, "n": jnp.arange(2)}, {"x": ROWS, "n": [0, 1]})
    assert_allclose(jrg.asarray(RECORDS, capacity=(5, 9)), jrg.asarray(RECORDS))
    assert_allclose(jrg.asarray(RECORDS), RECORDS)
    assert_allclose(jrg.asarray([np.ones((0, 2)), np.ones((1, 2))]), [[], np.ones((1, 2))])
    assert_allclose(jrg.asarray([np.ones((0, 2))]), [[]])


@pytest.mark.parametrize("convert", [jrg.asarray, list], ids=["Ragged", "list"])
@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (ROWS, [[1.0, 2.0], [], [3.5]], "actual[2][0] is 3.0, but 3.5 is expected (1 of 3 differ)"),
        (ROWS, [[1.0], [2.0], [3.0]], "actual[0] has 2 items, but 1 are expected"),
        (ROWS, [[1.0, np.nan], [], [3.0]], "actual[0][1] is 2.0, but nan"),
        (ROWS, ROWS[:2], "actual has"),
        (ROWS, [[[1.0], [2.0]], [], [[3.0]]], "has shape"),
        ([[[1]]], [[1]], "actual"),
        ([[2**30]], [[2**30 + 1]], "actual[0][0] is 1073741824"),
        ([[1j]], [[-1j]], "actual[0][0] is 1j"),
        ([[[1], []], [[], [2, 3]]], [[[1], []], [[], [2, 4]]], "actual[1][1][1] is 3"),
        ([np.eye(2)], [np.tri(2)], "actual[0][1][0] is 0.0"),
        (RECORDS, [RECORDS[0], [RECORDS[1][0], {"a": 3, "b": [2.5, 0.0]}]], "actual[1][1]['b'][1] is 3.5"),
        ([[{"a": 1}]], [[{"b": 1}]], "has the fields ['a'], but ['b']"),
        ([[{"a": 1}]], [[1]], "has the fields ['a'], but none"),
        ([[1]], [[{"a": 1}]], "is an array, unlike"),
    ],
)
def test_the_first_difference_is_named(actual, expected, message, convert):
    with pytest.raises(AssertionError, match=re.escape(message)):
        assert_allclose(jrg.asarray(actual), convert(expected))


def test_tolerances_and_nan():
    x = jrg.asarray([[100.0, np.nan, np.inf]])
    near = [[100.01, np.nan, np.inf]]
    assert_allclose(x, near, rtol=1e-3)
    assert_allclose(x, near, atol=0.1)
    for expected, options in [(near, {}), (x, {"equal_nan": False})]:
        with pytest.raises(AssertionError):
            assert_allclose(x, expected, **options)


def test_trees_and_stacks():
    x = jrg.asarray(ROWS)
    stack = jrg.stack([x, jrg.asarray([[], [4.0], []])])
    assert_allclose(stack, [ROWS, [[], [4], []]])
    assert_allclose(stack, stack)
    for actual, expected, message in [
        (stack, [ROWS, [[], [5], []]], "actual[1][1][0] is 4.0"),
        ({"x": (x, 1.0)}, {"x": (x, 2.0)}, "actual['x'][1] is 1.0"),
        ({"x": x}, {"y": x}, "differ in structure"),
        (x.values, x, "is dense"),
        (x, 1.0, "is a Ragged"),
        (np.ones(3), 1.0, "has shape (3,), but ()"),
        (np.ones(3), [], "has shape (3,), but (0,)"),
    ]:
        with pytest.raises(AssertionError, match=re.escape(message)):
            assert_allclose(actual, expected)
    with pytest.raises(TypeError, match="being traced"):
        jax.jit(assert_allclose)(x, x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "int8", "bool"])
@given(data=st.data())
def test_strategy_keeps_its_shape_and_poisons_spare_slots(dtype, data):
    x = data.draw(ragged_arrays(nrows=3, capacity=7, item_shape=(2,), dtype=dtype))
    assert (x.shape, x.capacity, x.dtype) == ((3, None, 2), 7, jnp.dtype(dtype))
    live, spare = np.split(np.asarray(x.values), [np.asarray(x.offsets)[-1]])
    assert (live == live).all()
    assert ((spare != spare) if "float" in dtype or "complex" in dtype else spare == np.array(127, dtype)).all()


@given(ragged_arrays(nrows=2, capacity=(9, 13), min_length=2, dtype=int, elements=st.integers(5, 6)))
def test_strategy_nests_and_respects_its_bounds(x):
    rows = x.tolist()
    assert x.shape == (2, None, None) and x.values.capacity == 13
    assert all(len(row) >= 2 and all(len(inner) >= 2 and {*inner} <= {5, 6} for inner in row) for row in rows)


def test_strategy_reaches_the_edges():
    assert find(ragged_arrays(), lambda x: True).tolist() == [[]] * 4
    assert sum(map(len, find(ragged_arrays(capacity=3), lambda x: not np.isnan(x.values).any()).tolist())) == 3


def test_strategy_refuses_impossible_sizes():
    with pytest.raises(ValueError, match="no room for 4 rows of 5"):
        ragged_arrays(min_length=5)
    with pytest.raises(ValueError, match="nrows is -1"):
        ragged_arrays(nrows=-1)


def test_hypothesis_is_needed_only_by_the_strategy():
    program = (
        "import sys; sys.modules['hypothesis'] = None; import jragged as jrg; "
        "jrg.testing.assert_allclose(1, 1); jrg.testing.ragged_arrays()"
    )
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ImportError: jragged.testing.ragged_arrays needs Hypothesis" in error
