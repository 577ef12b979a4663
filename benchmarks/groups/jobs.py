"""Whole jobs, from end to end, beside the array libraries."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import awkward as ak
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq

import jragged as jrg
from benchmarks.groups import ops
from benchmarks.harness import Cell, Contender, close_to, jitted
from benchmarks.workloads import DATA, NAMES, over, workload

FIELDS = ("pt", "eta", "phi", "mass", "charge")


def _muons() -> tuple[str, np.ndarray, dict[str, np.ndarray]]:
    """A million events: 1,000 real ones tiled, or simulated ones if the data is absent."""
    if (path := DATA / "cms_dimuon_2012.parquet").exists():
        columns = {name: pq.read_table(path)[f"Muon_{name}"].combine_chunks() for name in FIELDS}
        fields = {name: np.tile(column.flatten().to_numpy(), 1000) for name, column in columns.items()}
        return "1M CMS events", np.tile(columns["pt"].value_lengths().to_numpy(), 1000), fields
    rng = np.random.default_rng(0)
    lengths = rng.poisson(2.4, 1_000_000)
    n = lengths.sum()
    floats = rng.exponential(20, n), rng.uniform(-2.4, 2.4, n), rng.uniform(-np.pi, np.pi, n), np.full(n, 0.1057)
    arrays = [*(array.astype(np.float32) for array in floats), rng.choice([-1, 1], n).astype(np.int32)]
    return "1M simulated events", lengths, dict(zip(FIELDS, arrays, strict=True))


def _momenta(xp: Any, mu: Any) -> dict[str, Any]:
    pz = mu["pt"] * xp.sinh(mu["eta"])
    energy = xp.sqrt(mu["pt"] ** 2 + pz**2 + mu["mass"] ** 2)
    return {
        "x": mu["pt"] * xp.cos(mu["phi"]),
        "y": mu["pt"] * xp.sin(mu["phi"]),
        "z": pz,
        "e": energy,
        "q": mu["charge"],
    }


def _opposite_masses(xp: Any, a: Any, b: Any) -> Any:
    e, x, y, z = (a[name] + b[name] for name in "exyz")
    return xp.sqrt(xp.maximum(e**2 - x**2 - y**2 - z**2, 0))[a["q"] != b["q"]]


def _dimuon() -> Cell:
    name, lengths, fields = _muons()
    pairs = int((lengths.astype(np.int64) * (lengths - 1) // 2).sum())

    @jrg.fuse
    def mine(mu: jrg.Ragged) -> jrg.Ragged:
        return _opposite_masses(jrg, *jrg.combinations(jrg.zip(_momenta(jrg, mu)), 2, capacity=pairs))

    def in_awkward(dtype: Any) -> Any:
        mu = ak.zip(
            {k: ak.unflatten(v.astype(dtype) if v.dtype.kind == "f" else v, lengths) for k, v in fields.items()}
        )
        return lambda: _opposite_masses(np, *ak.unzip(ak.combinations(ak.zip(_momenta(np, mu)), 2)))

    expected = ak.to_numpy(ak.flatten(in_awkward(np.float64)()))

    def check(got: np.ndarray) -> None:
        # Single masses lose digits to E² − p² in float32.
        assert got.shape == expected.shape
        np.testing.assert_allclose(got.sum(dtype=np.float64), expected.sum(), rtol=1e-4)

    contenders = [
        Contender("jragged", lambda: jitted(mine, jrg.from_lengths(fields, lengths)), "ours"),
        Contender("Awkward", lambda: in_awkward(np.float32), read=lambda masses: ak.to_numpy(ak.flatten(masses))),
    ]
    return Cell("dimuon masses", name, contenders, check, 3)


def _graph_attention() -> Cell:
    rng, nodes, heads, dim = np.random.default_rng(0), 100_000, 8, 8
    w = over("skewed, 100,000 rows", workload("skewed").lengths[:nodes])
    sources = rng.integers(0, nodes, len(w.values), np.int32)
    features = rng.standard_normal((nodes, 64), np.float32)
    params = [rng.standard_normal(shape, np.float32) / 8 for shape in ((64, heads * dim), (heads, dim), (heads, dim))]

    def scores(params: Any, features: Any) -> Any:
        h = (features @ params[0]).reshape(nodes, heads, dim)
        return h, (h * params[1]).sum(-1), (h * params[2]).sum(-1)

    def mine(params: Any, features: Any, neighbours: jrg.Ragged) -> Any:
        h, own, other = scores(params, features)
        logits = jrg.take(other, neighbours, axis=0) + own[:, None]
        weights = jrg.softmax(jrg.where(logits >= 0, logits, 0.2 * logits), axis=1)
        return (jrg.nn.embedding_bag(h, neighbours, weights=weights) ** 2).mean()

    def by_hand(params: Any, features: Any, sources: Any, ids: Any) -> Any:
        h, own, other = scores(params, features)
        logits = jax.nn.leaky_relu(other[sources] + own[ids], 0.2)
        e = jnp.exp(
            logits - jax.lax.stop_gradient(jax.ops.segment_max(logits, ids, nodes, indices_are_sorted=True))[ids]
        )
        weights = e / jax.ops.segment_sum(e, ids, nodes, indices_are_sorted=True)[ids]
        return (jax.ops.segment_sum(weights[..., None] * h[sources], ids, nodes, indices_are_sorted=True) ** 2).mean()

    with jax.enable_x64(True):
        exact = jax.tree.map(np.float64, (params, features))
        expected = jax.device_get(jax.jit(jax.value_and_grad(by_hand))(*exact, sources, w.ids))
    contenders = [
        Contender(
            "jragged",
            lambda: jitted(jax.value_and_grad(mine), params, features, jrg.from_lengths(sources, w.lengths)),
            "ours",
        ),
        Contender("jax.ops", lambda: jitted(jax.value_and_grad(by_hand), params, features, sources, w.ids)),
    ]
    return Cell("graph attention, 8 heads of 8, and gradient", w.name, contenders, close_to(expected, 1e-2, 1e-5), 3)


def cells() -> Iterator[Cell]:
    yield _dimuon()
    yield from (ops.cell("standardise", workload(name), 3) for name in NAMES)
    yield _graph_attention()
