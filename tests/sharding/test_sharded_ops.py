"""Every op that works inside rows, and its gradient, on a stack that four devices share."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from op_table import LENGTHS, assert_same, ragged, random_rows
from sharded_ops import LAYERS, ONE_KEY, TABLE, shared_operands, with_gradient

import jragged as jrg

CALLS = {**TABLE, **LAYERS, **ONE_KEY}
MODES = ["auto", "explicit", "shard_map"]
COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-\w+|reduce-scatter|send|recv)[-a-z]*\(")
# LLVM's passes take most of the time, and come after the HLO is final.
QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


@functools.cache
def whole_stack():
    members = [LENGTHS, (0,) * 6, (6, 6, 2, 0, 1, 5), (1,) * 6]
    return jrg.stack([ragged(random_rows(lengths, seed=i)) for i, lengths in enumerate(members)])


def together(names, gradients=True):
    def one(name, x, shared):
        with jax.named_scope(name):
            return with_gradient(CALLS[name], 2)(x, shared) if gradients else (CALLS[name](x, 2, shared),)

    def function(x, shared):
        return {name: one(name, x, shared) for name in names}

    return function


@functools.cache
def expected():
    with jrg.options(checks=False):
        return jax.jit(together(CALLS), compiler_options=QUICK)(whole_stack(), shared_operands())


def spread(mode, cpus, function):
    """`function` for a sharded stack and replicated operands, and that stack."""
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto if mode == "auto" else AxisType.Explicit,), devices=cpus)
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    return function, whole_stack().to_device(jax.NamedSharding(mesh, jax.P("data")))


def is_split(tree):
    return all(leaf.sharding.shard_shape(leaf.shape) == (1, *leaf.shape[1:]) for leaf in jax.tree.leaves(tree))


def check(results):
    for name, (result, *slope) in results.items():
        assert_same([result, *slope], expected()[name][: 1 + len(slope)], name, 1e-4)
        assert is_split(result), name
        # JAX replicates a gradient that is a constant zero.
        assert is_split(slope) or not np.asarray(slope[0].values).any(), name


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.thorough
def test_results_are_equal_stay_sharded_and_need_no_collective(mode, kernels, cpus):
    names = [name for name in CALLS if mode != "shard_map" or name not in ONE_KEY]
    # The XLA kernels compile slowly. Both sets share the derivative rules, and these lower as on an Auto mesh.
    if kernels == "xla" and mode != "auto":
        names = names[mode == "explicit" :: 2]
    function, stack = spread(mode, cpus, together(names, gradients=kernels == "native" or mode == "auto"))
    with jrg.options(checks=False):
        program = jax.jit(function).lower(stack, shared_operands()).compile(QUICK)
    text = program.as_text()
    assert [line for line in text.splitlines() if COLLECTIVE.search(line)] == []
    assert ("jragged_kernel" in text) == (kernels == "native")
    check(program(stack, shared_operands()))


def test_the_pattern_finds_a_collective(cpus):
    total, stack = spread("auto", cpus, jax.jit(jrg.sum))
    assert COLLECTIVE.search(total.lower(stack).compile().as_text())
    assert float(total(stack)) == pytest.approx(float(jrg.sum(whole_stack())))


@pytest.mark.parametrize("mode", MODES)
def test_checks_pass_and_fail_on_a_sharded_stack(mode, kernels, cpus):
    function, stack = spread(mode, cpus, lambda x, column: x[:, :, column])
    function = jax.jit(function, compiler_options=QUICK)
    filled, _ = jrg.shard(jrg.asarray(np.arange(48.0).reshape(24, 2)), stack.device)
    assert np.ravel(function(filled, 1)).tolist() == list(range(1, 48, 2))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of range for a row of length 2"):
        jax.block_until_ready(function(filled, 2))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_eager_calls(mode, cpus):
    _, stack = spread(mode, cpus, None)
    for name in ("subtract_row_mean", "at_set", "map_elements", "dropout_one_key", "vmap_center"):
        result = CALLS[name](stack, 2, shared_operands())
        assert_same(result, expected()[name][0], name)
        assert is_split(result), name
    with pytest.raises(IndexError, match="out of range"):
        stack[:, :, 0]
    assert is_split(stack.with_capacity(24).with_capacity(20))
    pairs, _ = jrg.combinations(stack, 2)
    assert (pairs.capacity, is_split(pairs)) == (41, True)


def member_losses(x, w):
    names = ["matmul", "embedding_bag", "take_weights", "map_elements_closure", "vmap_pooled", "vmap_scan"]
    results = [CALLS[name](x, 2, {"w": w}) for name in names]
    return sum((result**2).sum(tuple(range(1, result.ndim))) for result in results)


def weight_slope(losses, stack):
    with jrg.options(checks=False):
        return jax.jit(jax.grad(lambda w, x: losses(x, w).sum()), compiler_options=QUICK)(shared_operands()["w"], stack)


def test_gradients_of_shared_weights_add_up_over_devices(cpus):
    wanted = weight_slope(member_losses, whole_stack())
    assert np.isfinite(wanted).all()
    for mode in MODES:
        np.testing.assert_allclose(weight_slope(*spread(mode, cpus, member_losses)), wanted, 1e-4, err_msg=mode)
