"""The eight ADL benchmark queries of particle physics (IRIS-HEP), each of which gives the numbers for a histogram.

    python examples/adl_queries.py
    python examples/adl_queries.py events.parquet

The Parquet file has the columns of CMS NanoAOD, such as `Jet_pt` and `MET_phi`. Without a file, events are generated.
"""

from __future__ import annotations

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jragged as jrg

Columns = dict[str, Any]


def generate(count: int = 1000) -> Columns:
    rng = np.random.default_rng(0)
    columns: Columns = {
        "MET_pt": jnp.asarray(rng.exponential(30, count)),
        "MET_phi": jnp.asarray(rng.uniform(-3, 3, count)),
    }
    for kind, mean, mass in (("Jet", 4, 8.0), ("Muon", 1.5, 0.106), ("Electron", 1, 0.0005)):
        lengths = rng.poisson(mean, count)
        n = lengths.sum()
        fields = {"pt": 5 + rng.exponential(35, n), "eta": rng.normal(0, 1.3, n), "phi": rng.uniform(-np.pi, np.pi, n)}
        fields |= {"btagCSVV2": rng.random(n)} if kind == "Jet" else {"charge": rng.choice([-1, 1], n)}
        columns |= {
            f"{kind}_{name}": jrg.from_lengths(x, lengths) for name, x in (fields | {"mass": np.full(n, mass)}).items()
        }
    return columns


def particles(events: Columns, kind: str) -> jrg.Ragged:
    """Records with the columns of one kind of particle, and its momentum `p`: px, py, pz and the energy."""
    x = jrg.zip({name.removeprefix(f"{kind}_"): column for name, column in events.items() if name.startswith(kind)})

    def momentum(x: dict[str, Array]) -> Array:
        along = x["pt"] * jnp.stack([jnp.cos(x["phi"]), jnp.sin(x["phi"]), jnp.sinh(x["eta"])])
        return jnp.append(along, jnp.sqrt(along @ along + x["mass"] ** 2))

    return x.with_field("p", jrg.map_elements(momentum, x))


def mass(p: jrg.Ragged) -> jrg.Ragged:
    return jrg.sqrt(jrg.maximum(p[..., 3] ** 2 - (p[..., :3] ** 2).sum(-1), 0))


def leptons(events: Columns) -> jrg.Ragged:
    kinds = [particles(events, kind).with_field("flavour", i) for i, kind in enumerate(("Electron", "Muon"))]
    return jrg.concatenate(kinds, axis=1)


def query_1(events: Columns) -> Array:
    """The missing transverse energy (MET) of all events."""
    return events["MET_pt"]


def query_2(events: Columns) -> Array:
    """The pT of all jets."""
    return jrg.ravel(events["Jet_pt"])


def query_3(events: Columns) -> Array:
    """The pT of the jets with |eta| < 1."""
    return jrg.ravel(events["Jet_pt"][abs(events["Jet_eta"]) < 1])


def query_4(events: Columns) -> Array:
    """The MET of events that have two or more jets with pT > 40."""
    return events["MET_pt"][(events["Jet_pt"] > 40).sum(1) >= 2]


def query_5(events: Columns) -> Array:
    """The MET of events that have muons of opposite charge with a mass between 60 and 120."""
    a, b = jrg.combinations(particles(events, "Muon"), 2)
    return events["MET_pt"][((a["charge"] != b["charge"]) & (abs(mass(a["p"] + b["p"]) - 90) < 30)).any(1)]


def query_6(events: Columns) -> tuple[Array, Array]:
    """The pT of the three jets whose mass is nearest 172.5, and their greatest b-tag."""
    jets = particles(events, "Jet")
    a, b, c = jrg.combinations(jets[jets.lengths >= 3], 3)
    p, tags = a["p"] + b["p"] + c["p"], jrg.maximum(jrg.maximum(a["btagCSVV2"], b["btagCSVV2"]), c["btagCSVV2"])
    best = abs(mass(p) - 172.5).argmin(1)
    return jrg.pick(jrg.hypot(p[..., 0], p[..., 1]), best), jrg.pick(tags, best)


def query_7(events: Columns) -> Array:
    """The sum of the pT of the jets with pT > 30 that are not within 0.4 of a lepton with pT > 10."""
    jets = particles(events, "Jet")
    jet, lepton = jrg.cartesian(jets, leptons(events), nested=True)
    apart = jrg.hypot(jet["eta"] - lepton["eta"], (jet["phi"] - lepton["phi"] + np.pi) % (2 * np.pi) - np.pi)
    return jets["pt"].sum(1, where=(jets["pt"] > 30) & ~((apart < 0.4) & (lepton["pt"] > 10)).any(2))


def query_8(events: Columns) -> Array:
    """The transverse mass of the MET and the hardest lepton outside the pair that is most like a Z."""
    x = leptons(events)
    i, j = jrg.argcombinations(x, 2)
    is_z = (x[i]["flavour"] == x[j]["flavour"]) & (x[i]["charge"] != x[j]["charge"])
    best = jrg.where(is_z, abs(mass(x[i]["p"] + x[j]["p"]) - 91.2), np.inf).argmin(1)
    others = x[~jrg.isin(jrg.positions(x), jrg.concatenate([k[jrg.positions(k) == best[:, None]] for k in (i, j)], 1))]
    third = jrg.pick(others, others["pt"].argmax(1), fill_value=0)
    transverse = jnp.sqrt(2 * third["pt"] * events["MET_pt"] * (1 - jnp.cos(third["phi"] - events["MET_phi"])))
    return transverse[(x.lengths >= 3) & is_z.any(1)]


QUERIES = [query_1, query_2, query_3, query_4, query_5, query_6, query_7, query_8]


def main(paths: list[str]) -> None:
    if paths:
        import pyarrow.parquet as pq
    events = jrg.from_arrow(pq.read_table(paths[0])) if paths else generate()
    for query in QUERIES:
        print(query.__doc__)
        for numbers in jax.tree.leaves(query(events)):
            print(f"  {len(numbers)} entries, in ten bins: {np.histogram(numbers)[0]}")


if __name__ == "__main__":
    main(sys.argv[1:])
