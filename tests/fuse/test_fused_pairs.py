"""Combinations and Cartesian products give in a loop what they give unfused, and so do their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_grammar import count_loops
from test_fusion import ragged

import jragged as jrg

pytestmark = pytest.mark.newest_jax

A = ragged([5, 0, 16, 17, 1, 18, 2, 33, 140, *[3] * 20, *[4] * 20])
B = ragged([2, 3, 0, 1, 130, 4, 1, 20, 2, *[1, 2] * 20], seed=1)


def compared(job, *xs):
    """The compiled texts of the fused job and of its gradient."""

    def loss(job, values, xs):
        results = jax.tree.leaves(job(*(x.with_values(own) for x, own in zip(xs, values, strict=True))))
        return sum(jnp.sin(jnp.where(jnp.isfinite(x), x, 0)).sum() for x in results if x.dtype != jnp.int32)

    texts = []
    for function in (lambda job, xs: job(*xs), lambda job, xs: jax.grad(loss, 1)(job, [x.values for x in xs], xs)):
        plain, fused = (jax.jit(function, static_argnums=0).lower(own, xs) for own in (job, jrg.fuse(job)))
        assert count_loops(fused)
        compiled = fused.compile()
        for want, got in zip(*(jax.tree.leaves(own(xs)) for own in (plain.compile(), compiled)), strict=True):
            np.testing.assert_allclose(got, want, rtol=2e-3, atol=5e-4)
        texts.append(compiled.as_text())
    return texts


def as_vectors(x):
    return x.with_values(jnp.stack([x.values, 1 - x.values / 2], axis=-1))


def nested(a, b):
    return jrg.cartesian(a, b, nested=True, capacity=23_456)


def nearest(a, b):
    left, right = nested(a - a.mean(1, keepdims=True, fill_value=0), jrg.sin(b))
    return jrg.where(((left - right) ** 2).min(2) < 1, a, 0).sum(1)


def for_each_item(a, b):
    left, right = nested(a, b)
    products = left * right
    return products.max(2), products.argmin(2), (left > right).any(2), products.var(2, fill_value=1)


def for_each_row(a, b):
    """Its maxima have ties, which share their gradient among all the pairs of a row."""
    left, right = jrg.cartesian(a, b, capacity=23_456)
    level = [x.with_values(x.values + jax.lax.stop_gradient(jnp.round(x.values) - x.values)) for x in (left, right)]
    return jrg.exp(-abs(left - right)).sum(1) / 99, abs(level[0] * level[1]).max(1)


def with_itself(a, b):
    left, right = nested(*[as_vectors(a)] * 2)
    return jrg.tanh(left - 2 * right).sum(2) / 99, b.sum(1)


@pytest.mark.parametrize("job", [nearest, for_each_item, for_each_row, with_itself])
def test_a_product_that_is_only_reduced_is_never_written_out(job):
    for text in compared(job, A, B):
        assert "[23456" not in text


def test_a_product_whose_pairs_are_needed_stays():
    def job(a, b):
        left, right = nested(a, b)
        return jrg.sin(left * right), ((left - right) ** 2).sum(2) / 99, jrg.cumsum(right * left, 2).max(2)

    assert "[23456" in compared(job, A, B)[0]


def test_a_product_is_checked_though_it_needs_no_room():
    def job(a, b):
        return jrg.multiply(*jrg.cartesian(a, b, nested=True, capacity=99)).sum(2)

    with pytest.raises(Exception, match="capacity"):
        jax.block_until_ready(jax.jit(jrg.fuse(job))(A, B))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_combinations_that_are_only_reduced_need_no_buffer(dtype):
    def gaps(x):
        a, b = jrg.combinations(jrg.zip({"v": jrg.sin(x), "up": x > 0}), 2, capacity=12_345)
        found = jrg.where(a["up"], a["v"] - b["v"], b["v"])
        return abs(found - found.mean(1, keepdims=True, fill_value=0)).sum(1) / 99, abs(found).argmin(1)

    with jax.enable_x64(dtype == np.float64):
        for text in compared(gaps, A.astype(dtype)):
            assert "[12345" not in text


def test_combinations_of_vectors_that_are_results():
    def gaps(x):
        a, b = jrg.combinations(as_vectors(x), 2, capacity=12_345)
        return (a * jrg.sin(b)).sum(2) / 9

    assert 'kernel = "pair_sums"' not in compared(gaps, A)[1]
