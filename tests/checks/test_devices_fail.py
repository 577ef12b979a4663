"""A check that fails on one of several devices never leaves the others waiting in a collective."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from faults import from_compiled_code
from jax import lax
from platforms import as_on

import jragged as jrg

pytestmark = pytest.mark.both_jax

GOOD = [[1.0, 2.0], [3.0, 4.0]]
SHORT = [[1.0, 2.0, 3.0], [4.0]]
NO_SECOND = "index 1 is out of range for a row of length 1"


def seconds(rows):
    return rows[:, 1].sum()


def on_devices(function, last, **options):
    """The sum of `function` over four devices, of which the last has the rows `last`."""
    mesh = jax.make_mesh((2, 2), ("a", "b"))
    members = jrg.stack([jrg.asarray(GOOD)] * 3 + [jrg.asarray(last)])
    stack = members.to_device(jax.NamedSharding(mesh, jax.P(("a", "b"))))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P(("a", "b")), out_specs=jax.P(), **options)
    def total(own):
        return lax.psum(function(jax.tree.map(lambda leaf: leaf[0], own)), ("a", "b"))

    return total(stack).block_until_ready()


IN_THE_BODY = {
    "plain": seconds,
    "grad": lambda rows: jax.grad(lambda v: seconds(rows.with_values(v)) * 3)(rows.values).sum(),
    "jrg.vmap": lambda rows: jrg.vmap(lambda row: row[1])(rows).sum(),
}
DEEPER = {
    "jit": jax.jit(seconds),
    "scan": lambda rows: lax.map(lambda w: w * seconds(rows), jnp.full(2, 0.5)).sum(),
    "a branch that one device takes": lambda rows: lax.cond(
        lax.axis_index(("a", "b")) == 3, lambda: 4 * seconds(rows), lambda: 0 * rows.values[0]
    ),
}


@pytest.mark.parametrize("name", IN_THE_BODY)
def test_every_device_raises(name, kernels):
    with from_compiled_code("of row 1" if name == "jrg.vmap" else NO_SECOND):
        on_devices(IN_THE_BODY[name], SHORT)
    jax.effects_barrier()  # It must not raise the error again.
    assert on_devices(IN_THE_BODY[name], GOOD) == 24


@pytest.mark.thorough
def test_also_on_a_gpu_and_without_varying_axes():
    with as_on("gpu"):
        assert on_devices(seconds, GOOD) == 24
    with from_compiled_code(NO_SECOND):
        on_devices(seconds, SHORT, check_vma=False)


def test_also_for_damaged_offsets(kernels):
    damaged = jax.tree.unflatten(jax.tree.structure(jrg.asarray(GOOD)), [jnp.array([0, 4, 3]), jnp.ones(4)])
    mesh = jax.make_mesh((2,), ("a",))
    members = jax.tree.map(lambda *leaves: jnp.stack(leaves), jrg.asarray(GOOD), damaged)
    stack = jax.device_put(members, jax.NamedSharding(mesh, jax.P("a")))
    each = jax.shard_map(lambda x: lax.psum(x.sum(2).sum(), "a"), mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P())
    for function in (each, lambda x: x.sum(2).sum()):
        with from_compiled_code("the offsets are damaged"):
            jax.jit(function)(stack).block_until_ready()
    jax.effects_barrier()


@pytest.mark.thorough
@pytest.mark.parametrize("name", DEEPER)
def test_where_devices_may_part_the_failure_is_deferred(name, caplog):
    x = jrg.asarray(GOOD)
    assert on_devices(DEEPER[name], GOOD) == 24
    assert np.isnan(on_devices(DEEPER[name], SHORT))
    assert NO_SECOND in caplog.text
    with pytest.raises(IndexError, match=NO_SECOND):
        x.sum()
    assert x.sum() == 10
