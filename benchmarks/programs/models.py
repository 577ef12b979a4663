"""Models of one row, each of which gives a loss.

`jragged.vmap` calls them as they are. On a padded row they are also given a mask for each of its ragged arguments.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
import optimistix as optx
from jax import Array, lax

CHUNK, HEADS = 16, 4


def _kept(mask: Array | None, x: Array, other: Any = 0) -> Array:
    """`x` where its leading axes are real."""
    return x if mask is None else jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, other)


def _pairs(mask: Array | None) -> Array | None:
    return None if mask is None else mask[:, None] & mask


def ctc(params: Any, frames: Array, labels: Array, mask: Array | None = None, label_mask: Array | None = None) -> Array:
    gaps = [jnp.zeros(x.shape[0]) if own is None else 1.0 - own for x, own in ((frames, mask), (labels, label_mask))]
    return optax.ctc_loss((frames @ params["out"])[None], gaps[0][None], labels[None], gaps[1][None])[0]


def crf(params: Any, words: Array, tags: Array, mask: Array | None = None) -> Array:
    scores, later = words @ params["out"], None if mask is None else mask[1:]

    def step(alpha: Array, now: tuple[Array, Array | None]) -> tuple[Array, None]:
        return _kept(now[1], jax.nn.logsumexp(alpha[:, None] + params["moves"], axis=0) + now[0], alpha), None

    alpha, _ = lax.scan(step, scores[0], (scores[1:], later))
    gold = _kept(mask, jnp.take_along_axis(scores, tags[:, None], 1)).sum()
    return jax.nn.logsumexp(alpha) - gold - _kept(later, params["moves"][tags[:-1], tags[1:]]).sum()


def selective_scan(params: Any, x: Array, mask: Array | None = None) -> Array:
    rates = -jnp.exp(params["rates"])

    def step(state: Array, now: tuple[Array, ...]) -> tuple[Array, Array]:
        item, pause, write, read = now
        state = jnp.exp(pause[:, None] * rates) * state + (pause * item)[:, None] * write
        return state, state @ read

    inputs = x, jax.nn.softplus(x @ params["pause"]), x @ params["write"], x @ params["read"]
    return _kept(mask, lax.scan(step, jnp.zeros_like(rates), inputs)[1] ** 2).sum()


def chunked_delta_rule(params: Any, x: Array, mask: Array | None = None) -> Array:
    q, k, v = (x @ params[name] for name in "qkv")
    inputs = q, k / jnp.linalg.norm(k + 1e-3, axis=1, keepdims=True), v, jax.nn.sigmoid(x @ params["rate"])
    q, k, v, rate = (jnp.pad(a, ((0, -x.shape[0] % CHUNK), (0, 0))).reshape(-1, CHUNK, a.shape[1]) for a in inputs)
    power, w, u = -jnp.tril((rate * k) @ k.mT, -1), rate * k, rate * v
    for _ in range(CHUNK.bit_length() - 1):  # This solves a triangular system, since the 16th power is zero.
        power, w, u = power @ power, w + power @ w, u + power @ u

    def step(memory: Array, now: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, w, u = now
        news = u - w @ memory
        return memory + k.T @ news, q @ memory + jnp.tril(q @ k.T) @ news

    found = lax.scan(step, jnp.zeros_like(params["q"]), (q, k, w, u))[1]
    return _kept(mask, found.reshape(-1, x.shape[1])[: x.shape[0]] ** 2).sum()


def pair_forces(params: Any, places: Array, features: Array, mask: Array | None = None) -> Array:
    def energy(places: Array) -> Array:
        distances = jnp.sqrt(((places[:, None] - places) ** 2).sum(-1) + 1e-2)
        basis, h = jnp.exp(-((distances[..., None] - jnp.linspace(0, 4, 16)) ** 2)), features
        for layer in "12":
            messages = _kept(_pairs(mask), (basis @ params["filter" + layer]) * h).sum(1)
            h = h + jnp.tanh(messages @ params["mix" + layer] / 8)
        return _kept(mask, h @ params["out"]).sum()

    return _kept(mask, jax.grad(energy)(places) ** 2).sum()


def gaussian_process(params: Any, t: Array, y: Array, mask: Array | None = None) -> Array:
    size, scale, noise = jnp.exp(params["logs"])
    kernel = size * jnp.exp(-(((t[:, None] - t) / scale) ** 2)) + noise * jnp.eye(t.shape[0])
    factor = jnp.linalg.cholesky(kernel if mask is None else _kept(_pairs(mask), kernel, jnp.eye(len(t))))
    whitened = jax.scipy.linalg.solve_triangular(factor, _kept(mask, y), lower=True)
    return whitened @ whitened / 2 + jnp.log(jnp.diagonal(factor)).sum()


def least_squares_fit(params: Any, t: Array, noise: Array, mask: Array | None = None) -> Array:
    def curve(p: Array, t: Array) -> Array:
        return p[0] * jnp.exp(-p[1] * t**2) + p[2]

    def residuals(p: Array, data: Any) -> Array:
        return _kept(data[2], curve(p, data[0]) - data[1])

    data = t, curve(jnp.exp(params["logs"] / 4), t) + 0.02 * noise, mask
    solver: Any = optx.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
    return (optx.least_squares(residuals, solver, jnp.ones(3), data, max_steps=16, throw=False).value ** 2).sum()


def transformer(params: Any, x: Array, mask: Array | None = None) -> Array:
    size = x.shape[1] // HEADS
    angles = jnp.arange(x.shape[0])[:, None, None] * 1e4 ** -(jnp.arange(size // 2) / (size // 2))
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotated(heads: Array) -> Array:
        a, b = jnp.split(heads, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    for layer in "12":
        q, k, v = jnp.unstack((jax.nn.standardize(x) @ params["qkv" + layer]).reshape(-1, 3, HEADS, size), axis=1)
        scores = jnp.einsum("ihd,jhd->hij", rotated(q), rotated(k)) / size**0.5
        weights = jax.nn.softmax(scores if mask is None else jnp.where(mask, scores, -1e30))
        x = x + jnp.einsum("hij,jhd->ihd", weights, v).reshape(x.shape) @ params["out" + layer]
        x = x + jax.nn.gelu(jax.nn.standardize(x) @ params["up" + layer]) @ params["down" + layer]
    return _kept(mask, x**2).sum()
