"""Seeded random compositions of row functions against a loop over the rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from row_oracle import Case, check

pytestmark = pytest.mark.usefixtures("fusing")


def index(r):
    return jnp.arange(r.shape[0])[:, None]


STAGES = [
    lambda p, r: jnp.tanh(r @ p["w"]),
    lambda p, r: jax.nn.softplus(r) * p["b"],
    lambda p, r: r - r.mean(0) * p["s"],
    lambda p, r: r / (1 + jnp.abs(r).max()),
    lambda p, r: jax.nn.softmax(r, axis=0) + r,
    lambda p, r: jnp.cumsum(r, 0) / (1 + index(r)),
    lambda p, r: r[jnp.argsort(r[:, 0])],
    lambda p, r: r[::-1],
    lambda p, r: r[::2],
    lambda p, r: r[:3] + r[-1],
    lambda p, r: jnp.concatenate([r, p["b"][None]]),
    lambda p, r: jnp.concatenate([r, jnp.diff(r, axis=0)]),
    lambda p, r: jnp.sin(r @ (r.T @ r) / 8),
    lambda p, r: r + jax.nn.softmax(r @ r.T) @ r,
    lambda p, r: r + jnp.cos(r[:, None] - r).mean(1),
    lambda p, r: lax.scan(lambda c, a: (jnp.sin(c + a), c + a), p["b"], r)[1],
]


@pytest.mark.parametrize("seed", range(6))
def test_composition(seed):
    random = np.random.default_rng(seed)
    stages = [STAGES[i] for i in random.choice(len(STAGES), 4)]

    def f(p, r):
        for stage in stages:
            r = stage(p, r)
        return r, r.sum(0)

    check(Case(f, least=1), tuple(random.permutation([0, 0, 1, int(random.integers(2, 9))])), eager=False)
