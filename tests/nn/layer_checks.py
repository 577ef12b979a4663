"""Compares a layer on flat buffers, whose spare slots hold NaN, with a dense oracle that is given zeros there."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def rows_of(lengths, capacity):
    """The row of each slot, and -1 for spare ones."""
    return np.concatenate([np.repeat(np.arange(len(lengths)), lengths), np.full(capacity - sum(lengths), -1)]).astype(
        int
    )


def normal(seed, shape, live=None, dtype=np.float32):
    """Random numbers, with NaN from slot `live` on."""
    array = np.random.default_rng(seed).standard_normal(shape).astype(dtype)
    if live is not None:
        array[live:] = np.nan
    return array


def close(actual, expected, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(1, np.abs(b).max(initial=0)), equal_nan=False)


@functools.partial(jax.jit, static_argnums=0)
def value_and_vjp(f, layout, primals, tangents, cotangent):
    result, pull = jax.vjp(functools.partial(f, layout), *primals)
    return result, pull(cotangent)


@functools.partial(jax.jit, static_argnums=0)
def jvp(f, layout, primals, tangents, cotangent):
    return jax.jvp(functools.partial(f, layout), primals, tangents)[1]


def _gradient(f, layout, cotangent):
    # The square makes the cotangent depend on the primals, so that its own derivative is tested too.
    return lambda *primals: jax.vjp(lambda *xs: jnp.square(f(layout, *xs)), *primals)[1](cotangent)


@functools.partial(jax.jit, static_argnums=0)
def forward_over_reverse(f, layout, primals, tangents, cotangent):
    return jax.jvp(_gradient(f, layout, cotangent), primals, tangents)[1]


@functools.partial(jax.jit, static_argnums=0)
def reverse_over_reverse(f, layout, primals, tangents, cotangent):
    return jax.vjp(_gradient(f, layout, cotangent), *primals)[1](tangents)


# Both kinds of second derivative go through the same rules, and are slow to compile in XLA, so it runs only one.
each_transform = pytest.mark.parametrize(
    ("kernels", "transform"),
    [
        *itertools.product(["native", "xla"], [value_and_vjp, jvp, reverse_over_reverse]),
        ("native", forward_over_reverse),
    ],
    indirect=["kernels"],
    ids=lambda x: getattr(x, "__name__", x),
)


def agree(transform, layer, layout, oracle, dense_layout, arrays, tolerance=2e-5):
    """`arrays` are the primals, their tangents and a cotangent."""
    clean = jax.tree.map(lambda array: np.nan_to_num(array.astype(np.float32)), arrays)
    close(transform(layer, layout, *arrays), transform(oracle, dense_layout, *clean), tolerance)
