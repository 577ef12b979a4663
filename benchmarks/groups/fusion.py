"""Whole jobs, by `jragged.vmap` and by ops under `jragged.fuse`, beside an expert's Numba loop.

Each runs on short rows and on long ones, and each of its operands is an argument of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import jragged as jrg
from benchmarks.groups.gradients import with_gradient
from benchmarks.harness import Cell, Contender, jitted
from benchmarks.peers import in_numba
from benchmarks.programs import for_one_row, with_ops
from benchmarks.workloads import FLOAT

LENGTHS = {"rows of 1–15": (1, 16), "rows of 40–400": (40, 401)}
ITEMS = 3_000_000
LEAST = 0.7  # Of Numba's speed, in any cell.

# Each job's operands, for each of its sets of rows: `n` is normal, `p` is positive and `a` is an angle.
JOBS = {
    "regression": ("nn",),
    "entropy": ("p",),
    "track_length": ("nn",),
    "cut_and_sum": ("pn",),
    "drawdown": ("n",),
    "discounted_returns": ("n",),
    "kalman_filter": ("n",),
    "standardising": ("n",),
    "dimuon_masses": ("pna",),
    "jet_cleaning": ("pna", "na"),
    "expected_errors": ("p",),
    "drug_exposure": ("np",),
    "polygon_area": ("nn",),
    "ray_colour": ("pp",),
    "cox_likelihood": ("nn",),
    "ranking_loss": ("nn",),
    "heart_rate_variability": ("p",),
    "aftershock_likelihood": ("p",),
    "runoff": ("pp",),
    "light_curve_power": ("anp",),
}


def _drawn(kind: str, count: int, rng: np.random.Generator) -> np.ndarray:
    if kind == "n":
        return rng.standard_normal(count, FLOAT)
    return (0.1 + rng.exponential(2, count) if kind == "p" else rng.uniform(-3, 3, count)).astype(FLOAT)


def _cells(name: str, workload: str, scale: float) -> Iterator[Cell]:
    rng, (least, most) = np.random.default_rng(0), LENGTHS[workload]
    each = np.arange(least, most)
    # A job on pairs has as many of those as the others have items. A jet meets one to three leptons.
    size = (each * (each - 1) / 2 if name == "dimuon_masses" else each).mean()
    lengths = rng.integers(least, most, max(int(scale * ITEMS / size), 2))
    leptons = rng.integers(1, 4, len(lengths))
    pairs = {"dimuon_masses": lengths * (lengths - 1) // 2, "jet_cleaning": lengths * leptons}
    rows = zip(JOBS[name], (lengths, leptons), strict=False)
    groups = [[jrg.from_lengths(_drawn(kind, own.sum(), rng), own) for kind in kinds] for kinds, own in rows]
    operands = [x for group in groups for x in group]
    arrays = [np.array(array) for group in groups for array in (group[0].offsets, *(x.values for x in group))]
    in_a_loop = functools.partial(getattr(in_numba, name), *arrays)
    expected = functools.cache(in_a_loop)  # It is written apart from ours, so each is the other's check.

    def is_near(got: np.ndarray) -> None:
        """A mass near 0 loses digits, and a jet can lie on the edge of a cut."""
        assert np.mean(~np.isclose(got, expected(), rtol=1e-3, atol=2e-3)) < 1e-3

    def cell(how: str, job: Callable[..., Any], *others: Contender) -> Cell:
        def gradient(*xs: jrg.Ragged) -> Any:
            def of_values(values: Any) -> Any:
                return job(*(x.with_values(own) for x, own in zip(xs, values, strict=False)), *xs[len(values) :])

            return with_gradient(of_values)([x.values for x in xs[: len(groups[0])]])[1]

        contenders = [
            Contender("jragged", lambda: jitted(job, *operands), "ours"),
            Contender("Numba", lambda: in_a_loop),
            Contender("its gradient", lambda: jitted(gradient, *operands), "reference", None),
            *others,
        ]
        if FLOAT is np.float64:
            contenders.append(Contender("jragged float32", lambda: jitted(job, *narrow()), "reference", None))
        return Cell(f"{name.replace('_', ' ')}, {how}", workload, contenders, is_near, LEAST)

    def narrow() -> list[jrg.Ragged]:
        return [x.astype(np.float32) for x in operands]

    if hasattr(for_one_row, name):
        yield cell("by vmap", jrg.vmap(getattr(for_one_row, name)))
    if hasattr(with_ops, name):
        job = functools.partial(getattr(with_ops, name), **({"pairs": int(pairs[name].sum())} if name in pairs else {}))
        yield cell("by ops", jrg.fuse(job), Contender("unfused", lambda: jitted(job, *operands), "reference"))


def cells(scale: float = 1) -> Iterator[Cell]:
    for name in JOBS:
        for workload in LENGTHS:
            yield from _cells(name, workload, scale)
