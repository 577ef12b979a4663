"""Questions about real data, each one jitted function, against answers computed apart in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jragged as jrg


def read(data, name, column):
    def convert(array):
        if pa.types.is_list(array.type):
            return jrg.from_lengths(convert(array.flatten()), array.value_lengths().to_numpy())
        return array.to_numpy()

    return convert(pq.read_table(data / f"{name}.parquet", columns=[column])[column].combine_chunks())


def particles(data, name, prefix, *extra):
    return jrg.zip({field: read(data, name, f"{prefix}_{field}") for field in ("pt", "eta", "phi", "mass", *extra)})


def momentum(p):
    """`[energy, px, py, pz]` of one particle."""
    spatial = p["pt"] * jnp.stack([jnp.cos(p["phi"]), jnp.sin(p["phi"]), jnp.sinh(p["eta"])])
    return jnp.append(jnp.sqrt(spatial @ spatial + p["mass"] ** 2), spatial)


def system(*members):
    """The mass and transverse momentum of some particles together."""
    total = sum(map(momentum, members))
    return {"mass": jnp.sqrt(jnp.maximum(total[0] ** 2 - total[1:] @ total[1:], 0)), "pt": jnp.hypot(*total[1:3])}


def count(x):
    return x.lengths.sum()


def close(number):
    return pytest.approx(number, rel=1e-5)


def answers(function, *inputs):
    return [answer.item() for answer in jax.jit(function)(*inputs)]


def test_dimuon_masses(data, kernels):
    def question(muons):
        a, b = jrg.combinations(muons, 2, capacity=2500)
        mass = jrg.map_elements(system, a, b)["mass"][a["charge"] != b["charge"]]
        z = mass[(mass > 60) & (mass < 120)]
        return count(a), count(mass), mass.sum(), count(z), (z.lengths > 0).sum(), z.sum()

    muons = particles(data, "cms_dimuon_2012", "Muon", "charge")
    assert answers(question, muons) == [2283, 1263, close(30875.380), 151, 137, close(13144.409)]


def test_central_jets(data, kernels):
    def question(jets):
        central = jets[abs(jets["eta"]) < 1]
        return count(central), central["pt"].sum()

    assert answers(question, particles(data, "cms_ttbar_2015", "Jet")) == [132, close(4630.984)]


def test_missing_energy_of_events_with_two_hard_jets(data, kernels):
    def question(pt, met):
        chosen = (pt > 40).sum(axis=1) >= 2
        return chosen.sum(), met.sum(where=chosen)

    pt, met = (read(data, "cms_ttbar_2015", column) for column in ("Jet_pt", "MET_pt"))
    assert answers(question, pt, met) == [24, close(1431.535)]


def test_the_trijet_nearest_the_top_quark_mass(data, kernels):
    def question(jets):
        trijets = jrg.map_elements(system, *jrg.combinations(jets, 3, capacity=1200))
        _, nearest = jrg.top_k(-abs(trijets["mass"] - 172.5), 1)
        return count(trijets), count(nearest), trijets[nearest]["pt"].sum()

    assert answers(question, particles(data, "cms_ttbar_2015", "Jet")) == [1094, 88, close(4142.990)]


def test_distinct_words_of_each_paper(data, kernels):
    def question(papers):
        return [count(jrg.unique(jrg.flatten(papers, axis=2), axis=1))]

    assert answers(question, read(data, "federalist", "tokens")) == [59292]


def test_attention_over_a_citation_graph(data, kernels):
    def question(neighbors):
        with_loops = jrg.concatenate([neighbors, np.arange(neighbors.nrows)[:, None]], axis=1)
        degree = jrg.take(neighbors.lengths, with_loops, axis=0)
        return count(with_loops), (jrg.softmax(jrg.log(degree), axis=1) * degree).sum()

    assert answers(question, read(data, "cora", "neighbors")) == [13264, close(56146.824)]
