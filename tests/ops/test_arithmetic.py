"""The shortcuts that elementwise arithmetic takes change no result."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

LENGTHS = [3, 0, 1, 40, 9]


def sample(item):
    values = np.random.default_rng(0).normal(size=(sum(LENGTHS) + 5, *item)).astype(np.float32)
    values[-5:] = np.nan
    per_row = np.random.default_rng(1).uniform(1, 2, (2, len(LENGTHS), 1, *item)).astype(np.float32)
    return jrg.from_lengths(jnp.asarray(values), LENGTHS), *per_row


@pytest.mark.parametrize("item", [(), (3,), (32,)], ids=str)
def test_scaling_a_difference_from_the_row(item, kernels):
    x, center, scale = sample(item)
    forms = [operator.truediv, operator.mul, lambda d, s: s * d, lambda d, s: s / d, lambda d, s: d / s + d]

    def spread(items):
        return jnp.repeat(items[:, 0], np.array(LENGTHS), axis=0)

    def ragged(values, center, scale):
        return jnp.stack([form(x.with_values(values) - center, scale).values[:-5] for form in forms])

    def dense(values, center, scale):
        return jnp.stack([form(values[:-5] - spread(center), spread(scale)) for form in forms])

    def with_gradient(function):
        result, vjp_of = jax.vjp(function, x.values, center, scale)
        return result, *vjp_of(jnp.ones_like(result))

    with jax.checking_leaks():
        got = jax.jit(ragged)(x.values, center, scale), *jax.jit(lambda: with_gradient(ragged))()
    expected = jax.jit(lambda: with_gradient(dense))()
    for a, b in zip(got, (expected[0], *expected), strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-4)


def test_a_difference_that_is_split_into_other_rows_is_scaled_by_those(kernels):
    def regrouped(x, lengths):
        difference = x - jnp.array([[1.0], [2.0]])
        return jrg.from_lengths(difference.values, lengths) / jnp.array([[1.0], [2.0]])

    assert jax.jit(regrouped)(jrg.asarray([[5.0], [6.0, 8.0]]), jnp.array([2, 1])).tolist() == [[4, 4], [3]]


@pytest.mark.parametrize("capacity", [3, 8, 5000])
@pytest.mark.parametrize("function", [jrg.log, lambda x: x * 2, lambda x: x.astype(int) * 2.0, lambda x: x + x])
def test_eager_and_traced_results_are_alike_down_to_spare_slots_and_weak_types(function, capacity):
    x = jrg.from_lengths(jnp.full(capacity, 2.0, jnp.float32), [1, 0, 2])
    eager, traced = function(x).values, jax.jit(function)(x).values
    np.testing.assert_array_equal(eager, traced)
    assert jax.typeof(eager) == jax.typeof(traced) and not eager[3:].any()


def test_a_chain_on_two_arrays_compares_their_rows_once():
    x = jrg.asarray([[1.0, 2.0], [3.0]])
    assert str(jax.make_jaxpr(lambda a, b: jrg.cumsum(a + b, 1) * b - a)(x, x + 1)).count("role=check_early") == 1
