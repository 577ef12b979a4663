"""`all_to_all`, against lists."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

pytestmark = pytest.mark.both_jax

DEVICES, GROUP = 4, 2
SKEWED = np.array([[0, 0, 9, 3, 0, 0, 0, 0]] * DEVICES)


@pytest.fixture(scope="module")
def mesh(cpus):
    return jax.make_mesh((DEVICES,), ("d",), devices=cpus)


def numbered(mesh, lengths):
    """A stack with these lengths, distinct values, and NaN in its spare slots."""
    values = np.arange(DEVICES * 24, dtype=np.float32).reshape(DEVICES, 24)
    values[np.arange(24) >= lengths.sum(1, keepdims=True)] = np.nan
    stack = jrg.stack([jrg.from_lengths(*pair) for pair in zip(values, lengths, strict=True)])
    return stack.to_device(jax.NamedSharding(mesh, jax.P("d")))


def exchanged(members):
    return [[row for rows in members for row in rows[GROUP * j : GROUP * (j + 1)]] for j in range(DEVICES)]


def on_devices(mesh, function, spec=jax.P("d")):  # noqa: B008
    return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)


def test_groups_go_to_their_devices_and_come_back(mesh, kernels):
    def there_and_back(local):
        [rows] = jrg.unstack(local)
        there = jrg.all_to_all(rows, "d", capacity=48)
        return jrg.stack([there]), jrg.stack([jrg.all_to_all(there, "d", capacity=24)])

    function = jax.jit(on_devices(mesh, there_and_back))
    for lengths in [SKEWED, 0 * SKEWED, *np.random.default_rng(0).integers(0, 4, (10, *SKEWED.shape))]:
        x = numbered(mesh, lengths)
        there, back = function(x)
        assert (there.tolist(), back.tolist()) == (exchanged(x.tolist()), x.tolist())


def test_records_with_inner_rows_over_two_axes(cpus):
    rng = np.random.default_rng(1)
    members = [
        [[{"odd": bool(n % 2), "list": list(range(n))} for n in rng.integers(0, 4, length)] for length in lengths]
        for lengths in rng.integers(0, 3, SKEWED.shape)
    ]
    mesh, spec = jax.make_mesh((2, 2), ("a", "b"), devices=cpus), jax.P(("a", "b"))
    stack = jrg.stack([jrg.asarray(rows) for rows in members]).to_device(jax.NamedSharding(mesh, spec))
    send = on_devices(mesh, lambda x: jrg.all_to_all(x, ("a", "b"), capacity=(16, 48)), spec)
    assert jax.jit(send)(stack).tolist() == exchanged(members)


def test_derivatives_follow_the_items(mesh):
    x = numbered(mesh, SKEWED + np.eye(*SKEWED.shape, dtype=int))

    def scaled(local):
        there = jrg.all_to_all(local, "d", capacity=64) * (1.0 + jax.lax.axis_index("d"))
        return (there**2).sum()[None] / 2

    def loss(values):
        return on_devices(mesh, scaled)(x.with_values(values)).sum()

    slope = jax.jit(jax.grad(loss))(x.values)
    wanted = [[[item * (1 + i // GROUP) ** 2 for item in row] for i, row in enumerate(rows)] for rows in x.tolist()]
    assert x.with_values(slope).tolist() == wanted
    assert np.isfinite(slope).all()
    tangent = jax.jit(lambda values: jax.jvp(loss, [values], [jnp.ones_like(values)])[1])(x.values)
    assert float(tangent) == np.asarray(slope).sum()


def test_an_overflow_on_one_device_fails_on_all(mesh, kernels):
    x = numbered(mesh, SKEWED)

    def send(local):
        return jax.lax.psum(jrg.all_to_all(local, "d").sum(), "d")[None]

    def has_failed(local):
        return jrg.checked(lambda local: jrg.all_to_all(local, "d"))(local)[0].failed[None]

    assert jax.jit(on_devices(mesh, has_failed))(x).tolist() == [True] * DEVICES
    error, _ = jax.jit(jrg.checked(on_devices(mesh, send)))(x)
    assert error.needed_capacity == 48
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"receives 48 items.*capacity=48 or more"):
        jax.block_until_ready(jax.jit(on_devices(mesh, send))(x))


def test_bad_calls(mesh):
    x = numbered(mesh, SKEWED)
    with pytest.raises(ValueError, match="there is none around this call"):
        jrg.all_to_all(x, "d")
    with pytest.raises(ValueError, match="7 rows, which do not fall into equal groups for 4 devices"):
        jax.jit(on_devices(mesh, lambda local: jrg.all_to_all(jrg.unstack(local)[0][:7], "d")))(x)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_for_accelerators(mesh, platform):
    send = jrg.checked(on_devices(mesh, lambda local: jrg.all_to_all(local, "d")))
    text = jax.jit(send).trace(numbered(mesh, SKEWED)).lower(lowering_platforms=(platform,)).as_text()
    assert "all_to_all" in text
    assert "callback" not in text
