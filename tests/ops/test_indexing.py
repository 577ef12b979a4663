"""`x[key]` and `x.at[key]`, against Python's lists."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import s_
from op_table import as_lists

import jragged as jrg

X = [[1, 2, 3], [6], [4, 5]]
NESTED = [[[1], [2, 3]], [], [[4, 5, 6], []]]
ITEMS = [np.array([[0, 1], [2, 3], [4, 5]]), np.array([[6, 7]])]
RECORDS = [[{"a": 1, "b": [1, 2]}, {"a": 3, "b": []}], [{"a": 5, "b": [3]}]]
YES_NO_YES = np.array([True, False, True])


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_slices_follow_python_on_every_row(step, kernels):
    @jax.jit
    def slices(x, start, stop):
        return x[:, start:stop:step], x[:, start::step], x[:, :stop:step]

    @hypothesis.settings(max_examples=100)
    @hypothesis.given(st.lists(st.integers(0, 6), min_size=5, max_size=5), st.integers(-8, 8), st.integers(-8, 8))
    def run(lengths, start, stop):
        x = jrg.from_lengths(np.arange(30), lengths)
        for result, key in zip(slices(x, start, stop), s_[start:stop:step, start::step, :stop:step], strict=True):
            assert result.tolist() == [row[key] for row in x.tolist()]

    run()


@pytest.mark.parametrize(
    ("rows", "key", "expected"),
    [
        (X, -1, [4, 5]),
        (X, np.int64(1), [6]),
        (X, s_[0, 1], 2),
        (X, s_[0, 1:], [2, 3]),
        (X, s_[[0, 2], [2, 1]], [3, 5]),
        (X, [], []),
        (X, s_[5:], []),
        (X, s_[:, [0, -1]], [[1, 3], [6, 6], [4, 5]]),
        (X, s_[..., 0], [1, 6, 4]),
        (X, s_[..., None], [[[1], [2], [3]], [[6]], [[4], [5]]]),
        (X, None, [X]),
        (X, YES_NO_YES, [[1, 2, 3], [4, 5]]),
        (X, s_[::-1, ::-1], [[5, 4], [6], [3, 2, 1]]),
        (X, s_[::2, 1], [2, 5]),
        (X, s_[:, 10**12 :], [[], [], []]),
        (X, s_[:, : np.array([1, 0, 2])], [[1], [], [4, 5]]),
        (NESTED, 2, [[4, 5, 6], []]),
        (NESTED, s_[0, 1], [2, 3]),
        (NESTED, s_[0, 1, 1], 3),
        (NESTED, s_[::2, 0], [[1], [4, 5, 6]]),
        (NESTED, s_[:, :1, ::-1], [[[1]], [], [[6, 5, 4]]]),
        (ITEMS, s_[..., 1], [[1, 3, 5], [7]]),
        (ITEMS, s_[:, 0, ::-1], [[1, 0], [7, 6]]),
        (ITEMS, s_[..., np.array([False, True])], [[[1], [3], [5]], [[7]]]),
        (RECORDS, "b", [[[1, 2], []], [[3]]]),
        (RECORDS, ["a"], [[{"a": 1}, {"a": 3}], [{"a": 5}]]),
        (RECORDS, 0, {"a": [1, 3], "b": [[1, 2], []]}),
        (RECORDS, s_[1, 0], {"a": 5, "b": [3]}),
    ],
)
def test_keys(rows, key, expected):
    assert as_lists(jrg.asarray(rows, capacity=8)[key]) == expected


@pytest.mark.parametrize(
    ("rows", "update", "expected"),
    [
        (X, lambda x, i: x.at[i].set(jnp.array([7, 8, 9])), [[7, 8, 9], [6], [4, 5]]),
        (X, lambda x, i: x.at[i, 1].add(5), [[1, 7, 3], [6], [4, 5]]),
        (X, lambda x, i: x.at[:, i].min(jnp.array([7, 0, 2])), [[1, 2, 3], [0], [2, 5]]),
        (X, lambda x, i: x.at[x > 2].set(-x[x > 2]), [[1, 2, -3], [-6], [-4, -5]]),
        (X, lambda x, i: x.at[x * i].add(1), [[4, 2, 3], [7], [6, 5]]),
        (X, lambda x, i: x.at[x.lengths > 1].set(i), [[0, 0, 0], [6], [0, 0]]),
        (NESTED, lambda x, i: x.at[i, 1].set(0), [[[1], [0, 0]], [], [[4, 5, 6], []]]),
        (NESTED, lambda x, i: x.at[i, 1, 1].max(9), [[[1], [2, 9]], [], [[4, 5, 6], []]]),
        (ITEMS, lambda x, i: x.at[i].set(jnp.array([8, 9])), [[[8, 9]] * 3, [[6, 7]]]),
        (RECORDS, lambda x, i: x.at["a"].set(i)["a"], [[0, 0], [0]]),
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_updates(rows, update, expected, transform):
    x = jrg.asarray(rows, capacity=8)
    assert transform(update)(x, 0).tolist() == expected


def test_iteration():
    for rows in (X, NESTED):
        x = jrg.asarray(rows, capacity=8)
        assert (len(x), [row.tolist() for row in x]) == (3, rows)


def test_a_stack_has_its_own_axes_first():
    x = jrg.asarray(X)
    stack = jrg.stack([x, x * 10])
    assert stack[1].tolist() == (x * 10).tolist()
    assert stack[:, :, 0].tolist() == [[1, 6, 4], [10, 60, 40]]
    assert stack[::-1, [1]].tolist() == [[[60]], [[6]]]


def test_a_ragged_index_can_choose_rows():
    assert jrg.take(jrg.asarray(X), jrg.asarray([[1, 1], [], [2]]), 0).tolist() == [[[6], [6]], [], [[4, 5]]]
    assert jrg.take(jrg.asarray(X), [7, 1], 0, fill_value=0).tolist() == [[], [6]]


def test_records_take_a_fill_for_each_field():
    x, fill = jrg.asarray(RECORDS), {"a": -1, "b": -2}
    assert as_lists(jrg.take(x, 1, 1, fill_value=fill)) == {"a": [3, -1], "b": [[], []]}
    padded = {"a": [[1, 3], [5, -1]], "b": [[[1, 2], [-2, -2]], [[3, -2], [-2, -2]]]}
    assert as_lists(jrg.to_padded(x, fill_value=fill)) == padded
