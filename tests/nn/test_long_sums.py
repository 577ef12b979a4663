"""Sums over a million items of one row keep float32's accuracy."""

import jax
import numpy as np
from layer_checks import close

import jragged as jrg

SIZE = 10**6


def test_the_gradient_of_a_rows_matrix(kernels):
    x = jrg.from_lengths(np.full((SIZE, 1), 0.1, np.float32), [SIZE, 0])
    close(
        jax.jit(jax.grad(lambda w, x: (x @ w).sum()))(np.ones((2, 1, 1), np.float32), x),
        np.array([[[1e5]], [[0]]]),
        1e-5,
    )


def test_attention_over_a_long_key_row(kernels):
    logits = np.linspace(0, 2, SIZE, dtype=np.float32)
    k = jrg.from_lengths(logits.reshape(SIZE, 1, 1), [SIZE])
    v = k.with_values(np.stack([np.full(SIZE, 10.1, np.float32), logits], axis=1)[:, None])
    weights = np.exp(logits.astype(np.float64))
    expected = np.array([[[10.1, logits.mean(dtype=np.float64)]], [[10.1, weights @ logits / weights.sum()]]])
    close(jrg.nn.attention(jrg.from_lengths(np.float32([[[0]], [[1]]]), [2]), k, v).values, expected, 1e-5)
