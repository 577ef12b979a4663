"""Whole jobs in plain `jnp`, for `jragged.vmap`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def regression(x: Array, y: Array) -> Array:
    a, b = x - x.mean(), y - y.mean()
    return (a * b).sum() / ((a * a).sum() + 1)


def entropy(counts: Array) -> Array:
    shares = counts / counts.sum()
    return -(shares * jnp.log(shares)).sum()


def track_length(x: Array, y: Array) -> Array:
    return jnp.sqrt(jnp.diff(x) ** 2 + jnp.diff(y) ** 2).sum()


def cut_and_sum(pt: Array, eta: Array) -> Array:
    return jnp.where((pt > 1) & (abs(eta) < 1.5), pt, 0).sum()


def drawdown(returns: Array) -> Array:
    level = returns.cumsum()
    return (lax.cummax(level) - level).max()


def discounted_returns(rewards: Array) -> Array:
    return lax.scan(
        lambda later, reward: (reward + 0.99 * later,) * 2, jnp.zeros((), rewards.dtype), rewards, reverse=True
    )[1]


def kalman_filter(readings: Array) -> Array:
    def step(state: tuple[Array, Array], reading: Array) -> Any:
        mean, variance = state
        gain = (variance + 0.1) / (variance + 0.6)
        mean += gain * (reading - mean)
        return (mean, 0.5 * gain), mean

    return lax.scan(step, (jnp.zeros((), readings.dtype), jnp.ones((), readings.dtype)), readings)[1]


def standardising(x: Array) -> Array:
    return (x - x.mean()) / jnp.sqrt(x.var() + 1e-2)


def jet_cleaning(pt: Array, eta: Array, phi: Array, their_eta: Array, their_phi: Array) -> Array:
    along, around = eta[:, None] - their_eta, jnp.pi - abs(abs(phi[:, None] - their_phi) - jnp.pi)
    return jnp.where((along**2 + around**2).min(1) > 0.16, pt, 0).sum()


def expected_errors(quality: Array) -> Array:
    """Sequencing: the wrong bases to expect in a read, from its Phred scores."""
    return (10 ** (-quality / 10)).sum()


def drug_exposure(hours: Array, level: Array) -> Array:
    """Pharmacology: the area under a curve, over its peak."""
    return jnp.trapezoid(level, hours) / level.max()


def polygon_area(x: Array, y: Array) -> Array:
    """Maps: the shoelace formula."""
    return abs((x * jnp.roll(y, -1) - y * jnp.roll(x, -1)).sum()) / 2


def ray_colour(density: Array, colour: Array) -> Array:
    """Rendering: samples along a ray, each dimmed by those before it."""
    depth = 0.02 * density
    return (jnp.exp(depth - depth.cumsum()) * (1 - jnp.exp(-depth)) * colour).sum()


def cox_likelihood(risk: Array, event: Array) -> Array:
    """Survival: one stratum, latest time first."""
    return jnp.where(event > 0, risk - jnp.log(jnp.exp(risk).cumsum()), 0).sum()


def ranking_loss(score: Array, relevance: Array) -> Array:
    """Search: ListNet's cross-entropy."""
    return -(jax.nn.softmax(relevance) * jax.nn.log_softmax(score)).sum()


def heart_rate_variability(intervals: Array) -> Array:
    """Cardiology: the root mean square of the steps between beats, without artefacts."""
    steps = jnp.diff(intervals)
    return jnp.sqrt((steps[abs(steps) < 4] ** 2).sum() / intervals.shape[0] + 1e-2)


def aftershock_likelihood(gaps: Array) -> Array:
    """Seismology: a Hawkes process."""

    def step(excited: Array, decay: Array) -> tuple[Array, Array]:
        return decay * excited + 1, decay * excited

    return jnp.log(0.2 + 0.5 * lax.scan(step, jnp.zeros((), gaps.dtype), jnp.exp(-gaps))[1]).sum() - 0.2 * gaps.sum()


def runoff(rain: Array, heat: Array) -> Array:
    """Hydrology: what spills from a bucket of soil each day."""

    def step(water: Array, day: tuple[Array, Array]) -> tuple[Array, Array]:
        water = jnp.maximum(water + day[0] - day[1], 0)
        return 0.9 * jnp.minimum(water, 5), jnp.maximum(water - 5, 0)

    return lax.scan(step, jnp.zeros((), rain.dtype), (rain, heat))[1]


def light_curve_power(phase: Array, flux: Array, error: Array) -> Array:
    """Astronomy: the weighted power of a star's light at one period."""
    weights = 1 / error**2
    shares = weights * (flux - (weights * flux).sum() / weights.sum()) / weights.sum()
    return (shares * jnp.cos(phase)).sum() ** 2 + (shares * jnp.sin(phase)).sum() ** 2
