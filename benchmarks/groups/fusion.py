"""Whole jobs in plain `jnp` for one row, beside an expert's Numba loop. Each runs on short rows and on long ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jragged as jrg
from benchmarks.groups.gradients import with_gradient
from benchmarks.harness import Cell, Contender, jitted
from benchmarks.peers import in_numba
from benchmarks.workloads import FLOAT

LENGTHS = {"rows of 1–15": (1, 16), "rows of 40–400": (40, 401)}
ITEMS = 3_000_000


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


def dimuon_masses(pt: jrg.Ragged, eta: jrg.Ragged, phi: jrg.Ragged, *, pairs: int) -> jrg.Ragged:
    """This one is written with ops, since `jnp` has no combinations."""
    momenta = {"x": pt * jrg.cos(phi), "y": pt * jrg.sin(phi), "z": pt * jrg.sinh(eta), "e": pt * jrg.cosh(eta)}
    a, b = jrg.combinations(jrg.zip(momenta), 2, capacity=pairs)
    return jrg.sqrt(jrg.maximum(2 * (a["e"] * b["e"] - a["x"] * b["x"] - a["y"] * b["y"] - a["z"] * b["z"]), 0))


# Each job's fields, for each of its sets of rows: `n` is normal, `p` is positive and `a` is an angle.
JOBS: dict[Callable[..., Any], tuple[str, ...]] = {
    regression: ("nn",),
    entropy: ("p",),
    track_length: ("nn",),
    cut_and_sum: ("pn",),
    drawdown: ("n",),
    discounted_returns: ("n",),
    kalman_filter: ("n",),
    standardising: ("n",),
    dimuon_masses: ("pna",),
    jet_cleaning: ("pna", "na"),
}


def _records(fields: str, lengths: np.ndarray, rng: np.random.Generator) -> jrg.Ragged:
    draw: dict[str, Callable[[int], Any]] = {
        "n": rng.standard_normal,
        "p": lambda n: 0.1 + rng.exponential(2, n),
        "a": lambda n: rng.uniform(-3, 3, n),
    }
    return jrg.from_lengths({str(i): draw[kind](lengths.sum()).astype(FLOAT) for i, kind in enumerate(fields)}, lengths)


def _cells(job: Callable[..., Any], workload: str, scale: float) -> Iterator[Cell]:
    rng, (least, most) = np.random.default_rng(0), LENGTHS[workload]
    each = np.arange(least, most)
    # A job on pairs has as many of those as the others have items. A jet meets one to three leptons.
    size = (each * (each - 1) / 2 if job is dimuon_masses else each).mean()
    lengths = rng.integers(least, most, max(int(scale * ITEMS / size), 2))
    rows = zip(JOBS[job], (lengths, rng.integers(1, 4, len(lengths))), strict=False)
    records = [_records(fields, own, rng) for fields, own in rows]
    arrays = [np.array(x) for own in records for x in (own.offsets, *own.values.values())]

    def mine(*records: jrg.Ragged) -> Any:
        fields = [own[name] for own in records for name in own.fields]
        if job is dimuon_masses:
            return jrg.fuse(job)(*fields, pairs=int((lengths * (lengths - 1) // 2).sum()))
        return jrg.vmap(job)(*fields)

    def gradient(first: jrg.Ragged, *others: jrg.Ragged) -> Any:
        return with_gradient(lambda values: mine(first.with_values(values), *others))(first.values)[1]

    def is_near(got: np.ndarray) -> None:
        """A mass near 0 loses digits, and a jet can lie on the edge of a cut."""
        assert np.mean(~np.isclose(got, expected, rtol=1e-3, atol=2e-3)) < 1e-3

    name, in_a_loop = job.__name__.replace("_", " "), functools.partial(getattr(in_numba, job.__name__), *arrays)
    expected = in_a_loop()  # The two are written apart, so each is the other's check.
    contenders = [
        Contender("jragged", lambda: jitted(mine, *records), "ours"),
        Contender("Numba", lambda: in_a_loop),
        Contender("its gradient", lambda: jitted(gradient, *records), "reference", None),
    ]
    if FLOAT is np.float64:
        narrow = [own.with_values(jax.tree.map(lambda x: x.astype(np.float32), own.values)) for own in records]
        contenders.append(Contender("jragged float32", lambda: jitted(mine, *narrow), "reference", None))
    yield Cell(name, workload, contenders, is_near)


def cells(scale: float = 1) -> Iterator[Cell]:
    for job in JOBS:
        for workload in LENGTHS:
            yield from _cells(job, workload, scale)
