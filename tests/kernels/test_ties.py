"""Zeros of both signs tie in a sort, and on a CPU so do subnormals. Every kernel set orders them as `jnp` does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

LENGTHS = [2, 0, 7, 1, 40, 300]


def near_zero(shape, dtype):
    limits = jnp.finfo(dtype)
    least, normal = float(limits.smallest_subnormal), float(limits.smallest_normal)
    sizes = np.array([0, 0, least, 3 * least, normal - least, normal, 1])
    return np.random.default_rng(0).choice([*sizes, *-sizes], shape).astype(dtype)


def bits(array):
    array = np.asarray(array)
    return array.view(f"u{array.itemsize}").tolist()


def orders(module, x, axis):
    return [getattr(module, op)(x, axis, descending=down) for op in ("sort", "argsort") for down in (False, True)]


@pytest.mark.parametrize("item", [(), (3,)], ids=str)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64])
def test_sort_argsort_and_top_k(kernels, dtype, item):
    with jax.enable_x64(dtype == jnp.float64):
        values = near_zero((sum(LENGTHS), *item), dtype)
        x = jrg.from_lengths(values, LENGTHS)
        found = jax.device_get(jax.jit(lambda x: [*orders(jrg, x, 1), *jrg.top_k(x, 30, 1)])(x))
        for i, row in enumerate(np.split(values, np.cumsum(LENGTHS)[:-1])):
            expected = jax.device_get(jax.jit(lambda row: orders(jnp, row, 0))(row))
            best = expected[-1][:30].astype(np.int32)
            for got, want in zip(found, [*expected, np.take_along_axis(row, best, 0), best], strict=True):
                assert bits(got.values[got.offsets[i] : got.offsets[i + 1]]) == bits(want)


def test_top_k_of_a_row_that_threads_share(kernels):
    values = -np.abs(near_zero(300_000, np.float32))
    best, positions = jrg.top_k(jrg.asarray([values]), 9, 1)
    expected = np.flatnonzero(values > -np.finfo(np.float32).smallest_normal)[:9]
    assert positions[0].tolist() == expected.tolist() and bits(best[0]) == bits(values[expected])


@pytest.mark.parametrize("descending", [False, True])
def test_the_gradient_of_a_sort_at_ties(kernels, descending):
    row, weights = jnp.array([2.0, 1, 2, -0.0, 1, 0]), jnp.arange(6.0)

    def ours(row):
        return jrg.sort(jrg.from_lengths(row, [0, 6]), descending=descending).values @ weights

    expected = jax.grad(lambda row: jnp.sort(row, descending=descending) @ weights)(row)
    assert jax.jit(jax.grad(ours))(row).tolist() == expected.tolist()
