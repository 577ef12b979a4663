"""The jobs of `for_one_row.py` in jragged's ops, for `jragged.fuse`.

No op steps through a row with any function, so the Kalman filter and the runoff are not here. And `jnp` has no
combinations, so the dimuon masses are only here. A job on pairs is told how many there are.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

import jragged as jrg
from jragged import Ragged


def _decaying_sum(decay: Ragged, x: Ragged, *, reverse: bool = False) -> Ragged:
    return jrg.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (decay, x), 1, reverse=reverse)[1]


def regression(x: Ragged, y: Ragged) -> Array:
    a, b = x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)
    return (a * b).sum(1) / ((a * a).sum(1) + 1)


def entropy(counts: Ragged) -> Array:
    shares = counts / counts.sum(1, keepdims=True)
    return -(shares * jrg.log(shares)).sum(1)


def track_length(x: Ragged, y: Ragged) -> Array:
    return jrg.sqrt(jrg.diff(x) ** 2 + jrg.diff(y) ** 2).sum(1)


def cut_and_sum(pt: Ragged, eta: Ragged) -> Array:
    return pt[(pt > 1) & (abs(eta) < 1.5)].sum(1)


def drawdown(returns: Ragged) -> Array:
    level = returns.cumsum(1)
    return (jrg.cummax(level, 1) - level).max(1)


def discounted_returns(rewards: Ragged) -> Ragged:
    return _decaying_sum(jrg.full_like(rewards, 0.99), rewards, reverse=True)


def standardising(x: Ragged) -> Ragged:
    return (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, keepdims=True) + 1e-2)


def dimuon_masses(pt: Ragged, eta: Ragged, phi: Ragged, *, pairs: int) -> Ragged:
    momenta = {"x": pt * jrg.cos(phi), "y": pt * jrg.sin(phi), "z": pt * jrg.sinh(eta), "e": pt * jrg.cosh(eta)}
    a, b = jrg.combinations(jrg.zip(momenta), 2, capacity=pairs)
    return jrg.sqrt(jrg.maximum(2 * (a["e"] * b["e"] - a["x"] * b["x"] - a["y"] * b["y"] - a["z"] * b["z"]), 0))


def jet_cleaning(pt: Ragged, eta: Ragged, phi: Ragged, their_eta: Ragged, their_phi: Ragged, *, pairs: int) -> Array:
    jets, leptons = jrg.zip({"eta": eta, "phi": phi}), jrg.zip({"eta": their_eta, "phi": their_phi})
    a, b = jrg.cartesian(jets, leptons, nested=True, capacity=pairs)
    along, around = a["eta"] - b["eta"], jnp.pi - abs(abs(a["phi"] - b["phi"]) - jnp.pi)
    return jrg.where((along**2 + around**2).min(2) > 0.16, pt, 0).sum(1)


def expected_errors(quality: Ragged) -> Array:
    return (10 ** (-quality / 10)).sum(1)


def drug_exposure(hours: Ragged, level: Ragged) -> Array:
    return jrg.trapezoid(level, hours, axis=1) / level.max(1)


def polygon_area(x: Ragged, y: Ragged) -> Array:
    return abs((x * jrg.roll(y, -1, 1) - y * jrg.roll(x, -1, 1)).sum(1)) / 2


def ray_colour(density: Ragged, colour: Ragged) -> Array:
    depth = 0.02 * density
    return (jrg.exp(depth - depth.cumsum(1)) * (1 - jrg.exp(-depth)) * colour).sum(1)


def cox_likelihood(risk: Ragged, event: Ragged) -> Array:
    return jrg.where(event > 0, risk - jrg.log(jrg.exp(risk).cumsum(1)), 0).sum(1)


def ranking_loss(score: Ragged, relevance: Ragged) -> Array:
    return -(jrg.softmax(relevance, 1) * jrg.log_softmax(score, 1)).sum(1)


def heart_rate_variability(intervals: Ragged) -> Array:
    steps = jrg.diff(intervals)
    return jnp.sqrt((steps[abs(steps) < 4] ** 2).sum(1) / intervals.lengths + 1e-2)


def aftershock_likelihood(gaps: Ragged) -> Array:
    decay = jrg.exp(-gaps)
    excited = _decaying_sum(decay, jrg.where(jrg.positions(gaps, 1) > 0, decay, 0))
    return jrg.log(0.2 + 0.5 * excited).sum(1) - 0.2 * gaps.sum(1)


def light_curve_power(phase: Ragged, flux: Ragged, error: Ragged) -> Array:
    weights = 1 / error**2
    shares = weights * (flux - jrg.average(flux, 1, weights=weights, keepdims=True)) / weights.sum(1, keepdims=True)
    return (shares * jrg.cos(phase)).sum(1) ** 2 + (shares * jrg.sin(phase)).sum(1) ** 2
