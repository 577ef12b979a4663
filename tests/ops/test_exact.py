"""Integers keep their digits, no value is cast unasked, and an infinity stays where it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import assert_same

import jragged as jrg

T = 1709287200
TIMES = [T, T + 10, T + 30]
INF = np.inf


def test_spread_of_large_integers(kernels):
    t = jrg.asarray([TIMES, [], [-(2**31), 2**31 - 1]])
    assert_same(t.std(axis=1), [np.std(TIMES), np.nan, 2.0**31])
    assert_same(t[:1].var(), np.var(TIMES))
    assert_same(jrg.stack([t[:1], t[:1]]).var(), np.var(TIMES))
    assert_same(jrg.asarray([np.int32([TIMES])]).std(axis=2), [[np.std(TIMES)]])
    assert_same(jrg.rolling(t[:1], 2, "std"), [[np.nan, 5, 10]])
    assert_same(jrg.log_softmax(t[:1]), [[-30, -20, 0]])
    assert_same(jrg.trapezoid(jrg.ones_like(t), t), [30, 0, 2.0**32])
    assert jrg.isclose(t[:1], T, rtol=0, atol=10).tolist() == [[True, True, False]]


def test_a_chosen_integer_is_exact_or_refused():
    t = jrg.asarray([TIMES])
    for call in (lambda t: jrg.rolling(t, 2, "max"), lambda t: jrg.quantile(t, 0.5, 1, method="lower")):
        with pytest.raises(ValueError, match=r"cannot hold these int32 values.*ubtract an origin"):
            call(t)
        assert np.ravel(call(t - T).tolist())[-1] in (10, 30)
    assert jrg.rolling(t, 2, "max", fill_value=-1).tolist() == [[-1, T + 10, T + 30]]
    assert jrg.rolling(t, 11, "min", by=t, fill_value=0).tolist() == [[T, T, T + 30]]


def test_lookups_among_large_integers():
    t, f = jrg.asarray([TIMES]), jrg.asarray([[0.0, 10.0, 50.0]])
    for point in (T + 5, float(T + 5), np.float64(T + 5)):
        assert jrg.interp(point, t, f).tolist() == [5]
        assert jrg.searchsorted(t, point).tolist() == [1]
    assert jrg.searchsorted(t, 2**40).tolist() == [3]
    with pytest.raises(ValueError, match="in float32"):
        jrg.interp(T + 5.5, t, f)
    assert_same(jrg.interp(jnp.float32([2**30]), t - T + 2**30 - 5, f), [[5]])
    assert jrg.histogram(t, [T, T + 5.0, T + 30], axis=1).tolist() == [[1, 2]]


NUMBERS = {
    "int32": [-(2**31), -1, 0, 1, 2**24 + 1, 2**30 + 1, 2**31 - 1],
    "uint32": [0, 1, 2**24, 2**31, 2**32 - 1],
    "float32": [-INF, -(2.0**31), -1.5, 0, 0.5, 1, 2.0**24, 2.0**30, 2.0**31, 2.0**32, INF],
}


@pytest.mark.thorough
@pytest.mark.parametrize(("own", "other"), [(a, b) for a in NUMBERS for b in NUMBERS if a != b])
def test_two_dtypes_are_compared_exactly(own, other):
    x, y = (jrg.asarray([NUMBERS[name]], dtype=name) for name in (own, other))
    xs, ys = np.float64(NUMBERS[own]), np.float64(NUMBERS[other])
    assert jrg.isin(x, y).tolist() == jrg.isin(x, y.values).tolist() == [np.isin(xs, ys).tolist()]
    for side in ("left", "right"):
        assert jrg.searchsorted(x, y, side=side).tolist() == [np.searchsorted(xs, ys, side).tolist()]
    assert jrg.histogram(x, y.values).tolist() == np.histogram(xs, ys)[0].tolist()


def test_host_numbers_are_not_wrapped():
    top = jrg.asarray([[2**32 - 1]], dtype=np.uint32)
    assert [jrg.isin(top, test).tolist() for test in ([-1], [2**32 - 1], {-1, 2**40})] == [
        [[False]],
        [[True]],
        [[False]],
    ]
    assert jrg.shift(top, fill_value=np.int64(2**32 - 2)).tolist() == [[2**32 - 2]]
    assert jrg.shift(jrg.asarray([[1]]), fill_value=20000001.0).tolist() == [[20000001]]
    for keys in ([2**63 + 5, 2**63 + 6, 1], [2**63 + 5, 2**63 + 6, -1], [2**63 + 5, 2**63 + 6, 0.5]):
        assert jrg.group_by({"u": keys, "v": [1, 2, 3]}, "u")[0].tolist() == sorted(keys)


FILLS = {
    "shift": lambda x, v: jrg.shift(x, -1, fill_value=v),
    "to_padded": lambda x, v: jrg.to_padded(x, fill_value=v, max_length=2),
    "take": lambda x, v: jrg.take(x, 1, 1, fill_value=v),
    "pick": lambda x, v: jrg.pick(x, 1, fill_value=v),
    "full_like": jrg.full_like,
    "max": lambda x, v: x.max(1, initial=v),
    "sum": lambda x, v: x.sum(1, initial=v),
    "at": lambda x, v: x.at[:, 0].multiply(v),
    "records": lambda x, v: jrg.where(x > 1, jrg.zip({"a": x}), v),
}


@pytest.mark.parametrize("name", FILLS)
def test_a_value_that_the_rows_cannot_hold_is_refused(name):
    ints = jrg.asarray([[1, 2], [3]])
    cases = [(ints, 0.5), (ints, np.float32(0.5)), (ints, jnp.array(0.5)), (ints * 1.0, 1j), (ints * 1.0, 1e300)]
    for x, value in cases:
        with pytest.raises(ValueError, match="cannot hold"):
            FILLS[name](x, value)
    with pytest.raises(TypeError, match="cannot hold"):
        jax.jit(FILLS[name])(ints, 0.5)
    assert_same(FILLS[name](ints, 2.0), FILLS[name](ints, 2))


def test_other_casts():
    ints = jrg.asarray([[1, 2], [3]])
    with pytest.raises(TypeError, match="cannot hold"):
        ints.at[:].add(ints / 2)
    with pytest.raises(ValueError, match="bool cannot hold"):
        jrg.shift(ints > 1, fill_value=-1)
    assert jrg.full_like(ints, 2.5, dtype=int).tolist() == [[2, 2], [2]]


@pytest.mark.parametrize("bad", [np.nan, INF, -INF])
def test_interpolation_beside_what_is_not_finite(bad):
    knots, values = np.arange(4.0), np.array([10, 20, bad, 40])
    points = np.arange(-1, 4.5, 0.5)
    assert_same(jrg.interp(points, jrg.asarray([knots]), jrg.asarray([values]))[0], np.interp(points, knots, values))


def test_quantiles_beside_an_infinity():
    x = jrg.asarray([[3, 7, INF], [-INF, -INF, 1], [-3e38, 3e38, 3e38]])
    expected = [[3, -INF, -3e38], [5, -INF, 0], [7, -INF, 3e38], [INF, 1, 3e38]]
    q = [0, 0.25, 0.5, 1]
    assert_same(jrg.quantile(x, q, 1), expected)
    assert_same(jrg.quantile(jrg.asarray(jrg.to_padded(x)[None]), q, 2), [[row] for row in expected])
    assert_same(x.median(1), expected[2])
    assert_same(jax.jit(lambda x: x.median(1))(x), expected[2])
    assert jrg.nanargmax(jrg.asarray([[np.nan, -INF], [np.nan]]), 1).tolist() == [1, -1]
