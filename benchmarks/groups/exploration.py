"""Thirty cells of a notebook that explores collision events, beside the same cells in Awkward.

`jnp` compiles its own functions for each shape, so the cells hand dense results to NumPy, as they do in Awkward. The
contender "with jnp" keeps them in JAX.
"""

from __future__ import annotations

import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import awkward as ak
import jax
import numpy as np

import jragged as jrg
from benchmarks.harness import Cell, Contender, Role

Sample = dict[str, tuple[np.ndarray, dict[str, np.ndarray]]]
"""For each kind of particle, how many each event has, and their fields."""

EDGES = np.linspace(0, 200, 41, dtype=np.float32)


def sample(events: int) -> Sample:
    rng, kinds = np.random.default_rng(events), {}
    for kind, mean in (("muons", 2.3), ("jets", 4)):
        lengths = np.int32(rng.poisson(mean, events))
        n = lengths.sum()
        fields = {"pt": 5 + rng.exponential(25, n), "eta": rng.normal(0, 1.3, n), "phi": rng.uniform(-3.14, 3.14, n)}
        fields["charge"] = rng.choice([-1, 1], n)
        kinds[kind] = np.asarray(lengths), {name: field.astype(np.float32) for name, field in fields.items()}
    return kinds


def in_jragged(data: Sample, cut: float, dense: Callable[[Any], Any] = np.asarray) -> list[Any]:
    muons, jets = (jrg.from_lengths(fields, lengths) for lengths, fields in data.values())
    shown = [repr(muons), muons[3]["pt"], muons.lengths, muons.pt.mean(), muons.pt.max(axis=1)]
    good = muons[(muons.pt > cut) & (abs(muons.eta) < 2.4)]
    good = good[jrg.argsort(good.pt, axis=1, descending=True)]
    two = good[dense(good.lengths) >= 2]
    shown += [two[:, 0]["pt"], two[:, :2].charge.sum(axis=1), jrg.histogram(good.pt, EDGES)]
    a, b = jrg.combinations(two, 2)
    mass = jrg.sqrt(2 * a.pt * b.pt * (jrg.cosh(a.eta - b.eta) - jrg.cos(a.phi - b.phi)))
    mass = mass[a.charge != b.charge]
    shown += [jrg.histogram(mass, EDGES), jrg.pick(mass, abs(mass - 91).argmin(axis=1), fill_value=0)]
    jets = jets[jets.pt > cut]
    j, m = jrg.cartesian(jets, good, nested=True)
    clean = jets[((j.eta - m.eta) ** 2 + (j.phi - m.phi) ** 2 > 0.16).all(axis=2)]
    shown += [clean.pt.sum(axis=1), clean.pt.std(axis=1), (clean.pt > 2 * cut).sum(axis=1), jrg.ravel(clean.eta)]
    both = jrg.concatenate([clean.pt, good.pt], axis=1)
    shown += [jrg.ravel(jrg.sort(both / both.sum(axis=1, keepdims=True), axis=1)), jrg.where(both > 50, both, 0).sum()]
    return jax.block_until_ready(shown)


def in_awkward(data: Sample, cut: float) -> list[Any]:
    muons, jets = (ak.unflatten(ak.zip(fields), lengths) for lengths, fields in data.values())
    shown = [repr(muons), muons[3].pt, ak.num(muons), ak.mean(muons.pt), ak.max(muons.pt, axis=1, mask_identity=False)]
    good = muons[(muons.pt > cut) & (abs(muons.eta) < 2.4)]
    good = good[ak.argsort(good.pt, axis=1, ascending=False)]
    two = good[ak.num(good) >= 2]

    def histogram(x: ak.Array) -> np.ndarray:
        return np.histogram(ak.to_numpy(ak.ravel(x)), 40, (0, 200))[0]

    shown += [two[:, 0].pt, ak.sum(two[:, :2].charge, axis=1), histogram(good.pt)]
    a, b = ak.unzip(ak.combinations(two, 2))
    mass = np.sqrt(2 * a.pt * b.pt * (np.cosh(a.eta - b.eta) - np.cos(a.phi - b.phi)))
    mass = mass[a.charge != b.charge]
    shown += [histogram(mass), ak.fill_none(ak.firsts(mass[ak.argmin(abs(mass - 91), axis=1, keepdims=True)]), 0)]
    jets = jets[jets.pt > cut]
    j, m = ak.unzip(ak.cartesian([jets, good], nested=True))
    clean = jets[ak.all((j.eta - m.eta) ** 2 + (j.phi - m.phi) ** 2 > 0.16, axis=2)]
    shown += [
        ak.sum(clean.pt, axis=1),
        ak.std(clean.pt, axis=1),
        ak.sum(clean.pt > 2 * cut, axis=1),
        ak.ravel(clean.eta),
    ]
    both = ak.concatenate([clean.pt, good.pt], axis=1)
    return [*shown, ak.ravel(ak.sort(both / ak.sum(both, axis=1), axis=1)), ak.sum(ak.where(both > 50, both, 0))]


def _summary(shown: list[Any]) -> np.ndarray:
    """Rounding can move a mass across the edge of a bin, so results are compared by their means."""
    arrays = [np.asarray(result, np.float64) for result in shown[1:]]
    return np.array([abs(array[np.isfinite(array)]).mean() for array in arrays])


_EXPLORERS: dict[str, Callable[[Sample, float], list[Any]]] = {
    "jragged": in_jragged,
    "jragged, with jnp": lambda data, cut: in_jragged(data, cut, lambda x: x),
    "Awkward": in_awkward,
}
_ROLES: dict[str, Role] = {"jragged": "ours", "Awkward": "peer"}


def _cell(what: str, events: int, *, new_cut: bool = False, new_sample: bool = False) -> Cell:
    data, turns = sample(events), itertools.count(1)

    def runs(explore: Callable[[Sample, float], list[Any]]) -> Callable[[], Any]:
        others = iter([sample(events + next(turns)) for _ in range(40 * new_sample)])
        for _ in range(0 if new_cut or new_sample else 40):  # Repeated calls are compiled.
            explore(data, 20.0)
        return lambda: explore(next(others) if new_sample else data, 20 + next(turns) / 16 if new_cut else 20.0)

    def agrees(_: Any) -> None:
        np.testing.assert_allclose(_summary(in_jragged(data, 20.0)), _summary(in_awkward(data, 20.0)), rtol=1e-3)

    contenders = [
        Contender(name, lambda own=own: runs(own), _ROLES.get(name, "reference"), _summary)
        for name, own in _EXPLORERS.items()
        if "jnp" not in name or new_sample
    ]
    return Cell(what, f"{events:,} events", contenders, agrees, 1 / 3 if events <= 1000 else 2)


def cells() -> Iterator[Cell]:
    yield _cell("another cut", 1000, new_cut=True)
    yield _cell("another sample", 1000, new_sample=True)
    yield _cell("another cut", 1_000_000, new_cut=True)
    yield _cell("the same again", 1_000_000)


def notes() -> Iterator[str]:
    seconds = min(float(subprocess.check_output([sys.executable, "-m", __name__])) for _ in range(3))
    yield f"The first run in a new process, on 1,000 events, takes {seconds:.1f} s after the imports."


if __name__ == "__main__":
    start = time.perf_counter()
    in_jragged(sample(1000), 20.0)
    print(time.perf_counter() - start)
