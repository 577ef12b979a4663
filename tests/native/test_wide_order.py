"""Values of 64 bits are put in order by all their bits, though the kernels first compare only 32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_native import variants

import jragged as jrg

pytestmark = pytest.mark.skipif(jrg.kernels() != "native", reason="the native kernels are not in use here")


def near_ties(rng, shape, kind):
    """Clusters that lie far apart, whose members differ in their last bits or not at all."""
    small = rng.integers(0, 40, shape)
    match kind:
        case "floats":
            return rng.choice([-1e300, -1.0, 3.0, 1e9], shape) * (1 + small * 2.0**-52)
        case "odd floats":
            odd = rng.choice([np.nan, 0.0, -0.0, np.inf, -np.inf], shape)
            return np.where(small < 9, odd, near_ties(rng, shape, "floats"))
        case "times":
            return 1_709_287_200 * 10**9 + rng.integers(0, 4, shape) * 2**45 + small
        case "huge integers":
            return rng.choice([-(2**63), -(2**61) - 20, 2**61 - 20, 2**63 - 40], shape) + small
    return rng.choice(np.array([0, 2**63 - 20, 2**64 - 40], np.uint64), shape) + small.astype(np.uint64)


def ranks_of(row):
    """Integers in the order of `jnp`, in which the zeros tie and NaN is last."""
    return np.unique(row, return_inverse=True)[1].reshape(row.shape)


@pytest.mark.parametrize("item", [(), (5,)], ids=str)
@pytest.mark.parametrize("kind", ["floats", "odd floats", "times", "huge integers", "unsigned"])
def test_values_that_differ_only_in_their_last_bits(kind, item):
    rng = np.random.default_rng(0)
    lengths = rng.permutation([*range(40), *rng.integers(0, 9, 60), 300, 4200])
    values = near_ties(rng, (lengths.sum(), *item), kind)
    rows = np.split(values, np.cumsum(lengths)[:-1])
    up = [np.argsort(ranks_of(row), 0, kind="stable") for row in rows]
    down = [np.argsort(-ranks_of(row), 0, kind="stable") for row in rows]

    def taken(positions):
        return [np.take_along_axis(row, own, 0) for row, own in zip(rows, positions, strict=True)]

    @jax.jit
    def ordered(x):
        sorts = [own(x, 1, descending=flag) for own in (jrg.sort, jrg.argsort) for flag in (False, True)]
        return *sorts, *jrg.top_k(x, 3, axis=1), *jrg.top_k(x, 20, axis=1)

    expected = [taken(up), taken([own[::-1] for own in up]), up, down]
    for k in (3, 20):
        expected += [taken([own[:k] for own in down]), [own[:k] for own in down]]
    with jax.enable_x64():
        x = jrg.from_lengths(jnp.asarray(values), lengths)
        for _ in variants():
            for found, parts in zip(ordered(x), expected, strict=True):
                live = np.asarray(found.values)[: int(found.offsets[-1])]
                assert live.tobytes() == np.concatenate(parts).astype(live.dtype).tobytes()


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("attention", lambda x: jrg.nn.attention(x, x, x)),
        ("matmul", lambda x: x.reshape(8) @ jnp.ones((2, 8, 3))),
        ("bag_sum", lambda x: jrg.nn.embedding_bag(x.values[:, 0], jrg.asarray([[1, 2], [0]]))),
        ("search", lambda x: jrg.searchsorted(x[..., 0, 0], x[..., 0, 1])),
    ],
)
def test_float64_is_native(name, function):
    with jax.enable_x64():
        x = jrg.from_lengths(np.ones((5, 2, 4)), [2, 3])
        assert f'kernel = "{name}"' in jax.jit(function).lower(x).as_text()
