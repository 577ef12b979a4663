"""Windows of time, ranks, the as-of join and their kin, on input that the table of ops does not reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from op_table import assert_same, ragged, random_rows

import jragged as jrg

LENGTHS = (40, 0, 1, 150, 9)


def series(dtype, first):
    rng = np.random.default_rng(0)
    times = [(first + np.cumsum(rng.choice([0, 0, 1, 2, 3, 17], n))).astype(dtype) for n in LENGTHS]
    return times, [rng.choice([np.nan, 1e30, *rng.normal(size=30)], n).astype(np.float32) for n in LENGTHS]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "first", "span"),
    [("int32", -50, 5), ("int32", -(2**31), 2.5), ("int32", 9, 2**31 - 1), ("uint32", 0, 1), ("float32", -99.5, 3),
     ("float32", 2.0**30, 1e-3), ("int64", 2**60, 7), ("float64", 1.7e9, 7.5)],
)  # fmt: skip
def test_windows_of_time(dtype, first, span, kernels):
    times, rows = series(dtype, first)
    with jax.enable_x64("64" in dtype):
        x, by = ragged(rows, 222), ragged(times, 210, dtype)
        for name in ("sum", "min"):
            expected = []
            for row, own in zip(rows, times, strict=True):
                ages = own.astype(object)[:, None] - own.astype(object)
                windows = [row[(age >= 0) & (age < span) & ~np.isnan(row)] for age in ages]
                expected.append([getattr(np, name)(np.float64(w)) if len(w) >= 2 else np.nan for w in windows])
            assert_same(jrg.rolling(x, span, name, by=by, min_items=2), expected, name)


def test_rounding_moves_only_items_at_the_edge_of_a_window():
    times = np.float32(0.1) * np.arange(3000, dtype=np.float32)
    by = jrg.asarray([times])
    counts = jrg.rolling(jrg.ones_like(by), 0.3, "sum", by=by)
    assert set(counts.tolist()[0][3:]) <= {3, 4}


@pytest.mark.parametrize("times", [[[0, 2, 1], [0]], [[0.0, 1.0, 2.0], [np.nan]]])
def test_times_that_are_not_sorted_fail_a_check(times):
    x, by = jrg.asarray([[1.0, 2.0, 3.0], [4.0]]), jrg.asarray(times)
    with pytest.raises(ValueError, match="finite and sorted"):
        jrg.rolling(x, 2, "sum", by=by)
    error, _ = jax.jit(jrg.checked(lambda x, by: jrg.rolling(x, 2, "sum", by=by)))(x, by)
    with pytest.raises(ValueError, match="finite and sorted"):
        error.throw()


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x: jrg.rolling(x, np.timedelta64(1, "h"), "sum", by=x), "in the unit of by="),
        (lambda x: jrg.rolling(x, 0, "sum", by=x), "must be positive"),
        (lambda x: jrg.rolling(x, 1, "sum", by=x[:, 1:]), "different row lengths"),
        (lambda x: jrg.rolling(x, 1, "sum", by=x[..., None]), "one time for each item"),
        (lambda x: jrg.rank(x, method="first"), "method must be"),
        (lambda x: jrg.pick(x, x - 2), "negative.*fill_value="),
        (lambda x: jrg.percentile(x, 101, 1), "between 0 and 100"),
        (lambda x: jrg.trapezoid(x, np.arange(2)), "x must be a Ragged"),
        (lambda x: jrg.linalg.norm(x, 1), "needs one axis"),
        (lambda x: jrg.nn.one_hot(x / 2, 3), "must hold integers"),
    ],
)
def test_refusals(call, text):
    with pytest.raises((TypeError, ValueError, IndexError), match=text):
        call(jrg.asarray([[1, 2], [3]]))


@pytest.mark.parametrize("method", ["average", "min", "max", "dense", "ordinal"])
def test_ranks(method):
    rows = [np.float32(row) for row in ([2, -0.0, np.inf, 0, 2, 2], [], [1, np.nan], [7])]
    assert_same(jrg.rank(ragged(rows), 1, method=method), [scipy.stats.rankdata(row, method) for row in rows])


@pytest.mark.thorough
def test_item_axes_and_columns():
    rows = random_rows((3, 3), item=(3, 4))
    x, dense, weights = ragged(rows), np.stack(rows), np.float32([1, 2, 4])
    assert_same(jrg.rank(x, 2), scipy.stats.rankdata(dense, axis=2))
    assert_same(jrg.trapezoid(x, weights, axis=2), np.trapezoid(dense, weights, axis=2))
    assert_same(jrg.trapezoid(x, x * x), np.trapezoid(dense, dense * dense))
    assert_same(jrg.trapezoid(x, dx=2, axis=1), np.trapezoid(dense, dx=2, axis=1))
    assert_same(jrg.average(x, 2, weights=weights, returned=True), np.average(dense, 2, weights, returned=True))
    assert_same(jrg.average(x), dense.mean())
    assert_same(jrg.nanargmin(x, 0), dense.argmin(0))
    assert_same(jrg.linalg.norm(x, axis=(1, 2)), np.linalg.norm(dense, axis=(1, 2)))
    for order in (0, 1, 3, -1, np.inf, -np.inf):
        assert_same(jrg.linalg.norm(x, order, 1), np.linalg.norm(dense, order, 1))


def test_a_row_of_a_stack():
    members = [[[1, 2], [3, 4, 5]], [[6], [7, 8]], [[], [9]]]
    draws = jrg.stack([jrg.asarray(rows) for rows in members])
    seconds = [rows[1] for rows in members]
    assert draws[:, 1].tolist() == jrg.take(draws, -1, 1).tolist() == seconds
    assert jax.jit(lambda draws, i: draws[:, i])(draws, jnp.int32(1)).tolist() == seconds
    assert draws[:, 1, -1].tolist() == [5, 8, 9]
    assert draws[1:, 1, :1].tolist() == [[7], [9]]
    assert jrg.stack([draws, draws])[:, :, 1].tolist() == [seconds, seconds]
    assert draws.at[:, 1].set(0)[1].tolist() == [[6], [0, 0]]
    with pytest.raises(IndexError, match="out of range"):
        draws[:, 2]
