"""Ops, layers and mappers on a (data, model) mesh, with sharded items and weights: values, gradients and traffic.

Each test takes a seeded sample of the calls. Set JRAGGED_ALL_CALLS=1 to cross all of them.
"""

import contextlib
import functools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mesh_cases import (
    ACROSS_FEATURES,
    ACROSS_MEMBERS,
    CALLS,
    LAYERS,
    TABLE,
    by_hand,
    make_mesh,
    movers,
    placed,
    weights,
    whole_stack,
    with_gradients,
)
from op_table import assert_same

import jragged as jrg
from jragged._core.jax_internals import retyping

P = jax.P


@functools.cache
def expected(name):
    return jax.jit(with_gradients([name]))(whole_stack(), weights())[name]


def run(mode, kind, names, cpus):
    """Compare the results and gradients with those of one device. Gives the calls that moved data, and the results."""
    mesh = make_mesh(mode, cpus)
    function = with_gradients(names, by_hand) if mode == "shard_map" else with_gradients(names)
    operands = placed(mesh, kind)
    with jax.set_mesh(mesh) if mode in ("set_mesh", "shard_map") else contextlib.nullcontext():
        program = jax.jit(jrg.checked(function)).lower(*operands).compile()
    error, results = program(*operands)
    error.throw()
    for name in names:
        assert_same(results[name], expected(name), name, 1e-3)
    return set(movers(program.as_text())), {name: results[name][0] for name in names}


def cross(mode, kind, names, cpus):
    moved, results = run(mode, kind, names, cpus)
    if kind != "fsdp":
        assert moved <= ACROSS_FEATURES | ACROSS_MEMBERS
    for name in set(names) - ACROSS_MEMBERS:
        values = jax.tree.leaves(results[name])[-1]
        assert values.sharding.spec[0] == "data", name
        if kind == "features":
            assert values.sharding.spec[-1] == "model", name


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["items", "replicated", "fsdp", "features"])
@pytest.mark.parametrize("mode", ["auto", "explicit", "set_mesh", "shard_map"])
def test_a_sample_of_the_calls(mode, kind, kernels, cpus):
    if (mode, kind) == ("shard_map", "fsdp"):
        kind = "replicated"  # There the caller gathers the weights, so this is another sample of those.
    names = sorted(TABLE if kind == "items" else LAYERS)
    if mode == "shard_map":
        names = [name for name in names if name not in ACROSS_FEATURES]
    if not os.environ.get("JRAGGED_ALL_CALLS"):
        names = random.Random(f"{mode} {kind} {kernels}").sample(names, 3 if kind == "items" else 1)
    cross(mode, kind, names, cpus)


@pytest.mark.both_jax
@pytest.mark.parametrize(
    ("mode", "kind", "names"),
    [
        ("explicit", "features", ["matmul_sum", "map_elements_mlp", "members"]),
        ("auto", "features", ["attention", "experts"]),
        ("set_mesh", "items", ["sort", "nanmax"]),
    ],
)
def test_work_along_sharded_items_gathers_nothing(mode, kind, names, cpus):
    cross(mode, kind, names, cpus)


def test_the_pattern_finds_a_gather(cpus):
    assert movers(
        jax.jit(with_gradients(["matmul"])).lower(*placed(make_mesh("auto", cpus), "fsdp")).compile().as_text()
    )


@pytest.mark.both_jax
@pytest.mark.parametrize("mode", ["explicit", "set_mesh"])
def test_eager_calls_have_the_types_of_dense_arrays(mode, cpus):
    mesh = make_mesh(mode, cpus)
    x, shared = placed(mesh, "features")
    with jax.set_mesh(mesh) if mode == "set_mesh" else contextlib.nullcontext():
        wide = x @ shared["w"]
        narrow = wide @ jax.device_put(weights()["w"], jax.NamedSharding(mesh, P("model")))
        plain = (jrg.asarray([np.ones((2, 4), np.float32)]) @ shared["w"]).sum(axis=1)
        assert_same(CALLS["map_elements_mlp"](x, shared), expected("map_elements_mlp")[0])
        with pytest.raises(IndexError, match="out of range"):
            wide[:, :, 0]
    assert (wide.values.sharding.spec, narrow.values.sharding.spec) == (P("data", None, "model"), P("data", None, None))
    assert plain.sharding.spec == P(None, "model")
    assert_same(narrow, whole_stack() @ (weights()["w"] @ weights()["w"]), tolerance=1e-4)


def test_a_sharding_of_the_slots_is_refused_and_one_of_the_items_is_advised(cpus):
    mesh = make_mesh("explicit", cpus)
    x = jrg.asarray([np.ones((4, 2), np.float32)])
    with pytest.raises(ValueError, match="cut through rows"):
        x.with_values(jax.device_put(x.values, jax.NamedSharding(mesh, P("model")))).sum(axis=1)
    with pytest.raises(ValueError, match=r"splits an item axis.*with_values"):
        x.to_device(jax.NamedSharding(mesh, P(None, "model")))


@jax.custom_vjp
def _halved_slope(x):
    return jnp.sin(x)


_halved_slope.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda slope, cotangent: (slope * cotangent / 2,))


@pytest.mark.both_jax
def test_a_jaxpr_with_auto_types_keeps_its_loops_and_derivatives(cpus):
    def f(x):
        x = jax.reshard(jax.checkpoint(jax.nn.relu)(x), P())
        x = jax.lax.scan(lambda carry, _: (_halved_slope(carry), None), x, length=2)[0]
        return jax.lax.cond(x[0] > 0, jnp.sum, jnp.max, x)

    x = np.linspace(-1, 1, 4, dtype=np.float32)
    with jax.set_mesh(make_mesh("explicit", cpus)):
        sharded = jax.device_put(x, P("model"))
        wanted = jax.jit(jax.grad(f))(sharded)
        retyped = retyping.with_auto_types(jax.make_jaxpr(f)(sharded))
    assert retyping.with_auto_types(retyped) is retyped
    with jax.set_mesh(make_mesh("auto", cpus)):
        found = jax.jit(jax.grad(lambda x: jax.core.eval_jaxpr(retyped.jaxpr, retyped.consts, x)[0]))(x)
    np.testing.assert_allclose(found, np.asarray(wanted), 1e-6)
