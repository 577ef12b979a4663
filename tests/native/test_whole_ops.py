"""Three ops that have a native kernel of their own agree with NumPy, and with their definitions in their gradients."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_native import variants

import jragged as jrg

pytestmark = pytest.mark.skipif(jrg.kernels() != "native", reason="the native kernels are not in use here")


def assert_native_with_the_same_gradient(kernel, function, x):
    def gradient(x):
        def total(values):
            result = function(jax.tree.map(lambda leaf: values if leaf.dtype == values.dtype else leaf, x))
            return jrg.nansum(jrg.sin(result)) if isinstance(result, jrg.Ragged) else jnp.nansum(result)

        return jax.grad(total)(x.flat_values)

    assert f'kernel = "{kernel}"' in jax.jit(function).lower(x).as_text()
    found = jax.jit(gradient)(x)
    with jrg.options(kernels="xla"):
        np.testing.assert_allclose(found, jax.jit(gradient)(x), rtol=1e-4, atol=1e-5)
    assert found.any()


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_quantiles_of_long_rows(dtype):
    rng = np.random.default_rng(0)
    normal = rng.normal(size=20_001) * 1000
    periodic = np.arange(20_480) % 20  # A sample of it holds only zeros.
    rows = [normal, normal[:5], normal[1:], np.sort(normal), normal.round(-3), np.full(17_000, 3), periodic]
    if dtype != "int32":
        rows += [np.where(normal > 3000, np.nan, normal), np.where(normal > 2000, np.inf, normal)]
    rows = [row.astype(dtype) for row in rows]
    with jax.enable_x64(dtype == "float64"):
        x = jrg.from_lengths(np.concatenate(rows), [len(row) for row in rows])
        for _, q, method in itertools.product(variants(), (0.0, 0.25, 0.5, 1.0), ("lower", "higher")):
            expected = [np.quantile(row, q, method=method) for row in rows]
            np.testing.assert_array_equal(jrg.quantile(x, q, axis=1, method=method), expected)
        np.testing.assert_allclose(jrg.median(x, axis=1), [np.median(row) for row in rows], rtol=1e-6)
        if dtype == "float32":
            assert_native_with_the_same_gradient("sort_at", lambda x: jrg.median(x, axis=1), x[:3])


@pytest.mark.parametrize(("dtype", "item"), [("float32", ()), ("float64", (3,)), ("int32", ())], ids=str)
def test_sums_over_an_outer_axis(dtype, item):
    rng = np.random.default_rng(0)
    groups = np.array([3, 0, 700, 1, 2, 0])
    lengths = rng.integers(0, 9, groups.sum() + 2)  # The last two rows are spare, and not empty.
    lengths[-2:] = 4
    values = (rng.normal(size=(lengths.sum() + 3, *item)) * 9).astype(dtype)
    rows = np.split(values, np.cumsum(lengths))
    expected = []
    for first, end in itertools.pairwise(np.cumsum([0, *groups])):
        total = np.zeros((max(lengths[first:end], default=0), *item))
        for row in rows[first:end]:
            total[: len(row)] += row
        expected.append(total)
    with jax.enable_x64(dtype == "float64"):
        x = jrg.from_lengths(jrg.from_lengths(values, lengths), groups)
        for kernels in ("native", "xla"):
            with jrg.options(kernels=kernels):
                found = x.sum(axis=1)
            assert found.dtype == dtype
            for row, want in zip(found, expected, strict=True):
                np.testing.assert_allclose(row, want, rtol=1e-5, atol=1e-4)
        if dtype == "float32":
            assert_native_with_the_same_gradient("overlay_sum", lambda x: (x / 99).sum(axis=1), x)


def test_a_sum_over_a_long_outer_axis_does_not_drift():
    x = jrg.from_lengths(jrg.from_lengths(np.full(400_000, 0.1, np.float32), np.full(200_000, 2)), [200_000])
    np.testing.assert_allclose(x.sum(axis=1)[0], [20_000, 20_000], rtol=1e-7)


@pytest.mark.parametrize(("size", "least", "ddof"), [(1, 1, 0), (4, 2, 1), (7, 7, 0), (50, 1, 2)])
@pytest.mark.parametrize(("dtype", "item"), [("float32", ()), ("float64", (2,))], ids=str)
def test_rolling_standard_deviations(dtype, item, size, least, ddof):
    rng = np.random.default_rng(0)
    lengths = [0, 1, 3, 8, 120, 0, 61]
    values = (1e5 + rng.normal(size=(sum(lengths), *item))).astype(dtype)
    values[rng.random(values.shape) < 0.2] = np.nan
    values[20] = 1e12
    values[140] = np.inf

    def std(window):
        numbers = window[~np.isnan(window)].astype(np.float64)
        with np.errstate(invalid="ignore"):
            return numbers.std(ddof=ddof) if len(numbers) >= max(least, ddof + 1) else -1.0

    rows = np.split(values, np.cumsum(lengths)[:-1])
    expected = [np.apply_along_axis(std, 0, row[max(i + 1 - size, 0) : i + 1]) for row in rows for i in range(len(row))]
    with jax.enable_x64(dtype == "float64"):
        x = jrg.from_lengths(values, lengths)
        for _ in variants():
            found = jrg.rolling(x, size, "std", min_items=least, ddof=ddof, fill_value=-1.0)
            np.testing.assert_allclose(found.values, expected, rtol=2e-7 if dtype == "float32" else 1e-9)


def test_the_gradient_of_a_rolling_standard_deviation():
    x = jrg.from_lengths(np.random.default_rng(0).normal(size=40).astype(np.float32), [9, 0, 28])
    assert_native_with_the_same_gradient("rolling_std", lambda x: jrg.rolling(x, 4, "std"), x)
