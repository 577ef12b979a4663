"""Donating a result harms no other array, and results that share their rows still need no comparison."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import OPS, ragged, random_rows

import jragged as jrg
from jragged._dispatch import broadcast

ROWS = [[1.0, 2.0, 6.0], [3.0], [4.0, 5.0]]
consume = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree), donate_argnums=0)

DERIVED = {
    "arithmetic": lambda x: x * 2,
    "a method": lambda x: x.cumsum(axis=1),
    "the same dtype": lambda x: x.astype(x.dtype),
    "the same capacity": lambda x: x.with_capacity(x.capacity),
    "every item": lambda x: (x[:], x[...], x[:, :]),
    "with_values": lambda x: (x.with_values(x.values), x.with_values(x.values + 1)),
    "to_device": lambda x: x.to_device(x.device),
    "asarray": lambda x: (jrg.asarray(x), jrg.asarray(x, dtype=int)),
    "builders": lambda x: (jrg.from_offsets(x.values, x.offsets), jrg.from_lengths(x.values, x.lengths)),
    "nesting": lambda x: (jrg.from_lengths(x, [2, 1]), jrg.flatten(jrg.unflatten(x, [3]), axis=1)),
    "records": lambda x: (both := jrg.zip({"a": x, "b": x}), both["a"], both.b, both[["a"]], both.with_field("c", x)),
    "two results": lambda x: (jrg.combinations(x, 2), divmod(x, 2), jrg.top_k(x, 2)),
    "mappers": lambda x: (jrg.map_elements(lambda a: (a, a), x), jrg.vmap(lambda r: (r, r + 1))(x)),
    "checked": lambda x: jrg.checked(lambda x: (x, x + 1))(x)[1],
    "a stack": lambda x: (stack := jrg.stack([x]), stack + 1, jrg.unstack(stack)),
}


def contents(tree):
    return [np.array(leaf).tolist() for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("name", DERIVED)
def test_donating_a_result_or_its_operand_leaves_the_other(name):
    x = jrg.asarray(ROWS) + 0
    expected = contents(DERIVED[name](jrg.asarray(ROWS)))
    assert contents(consume(DERIVED[name](x))) == expected
    assert x.tolist() == ROWS
    derived = DERIVED[name](x)
    jax.jit(lambda x: x[:, :1] * 0, donate_argnums=0)(x)
    assert contents(derived) == expected
    x = jrg.asarray(ROWS) + 0
    assert contents(consume([x, DERIVED[name](x)])[1]) == expected


def test_so_it_is_when_the_op_has_been_compiled(monkeypatch):
    monkeypatch.setattr("jragged._dispatch.eager.run", lambda *_: None)
    x = jrg.asarray(ROWS) + 0
    pairs = jrg.combinations(x, 2)
    monkeypatch.setattr(broadcast, "_equal_offsets", None)
    assert (x * 2 - x).tolist() == ROWS
    assert (pairs[1] - pairs[0]).tolist() == [[1, 5, 4], [], [1]]
    consume([x * 2, x * 2, pairs])
    assert x.tolist() == ROWS


@pytest.mark.thorough
def test_no_op_hands_on_an_array():
    x = ragged(random_rows())
    for op in OPS:
        leaves = jax.tree.leaves([x, op.fn(x)])
        assert len({id(leaf) for leaf in leaves}) == len(leaves), op.name


def test_on_several_devices(cpus):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",), devices=cpus[:2]), jax.P("data"))
    stack = jrg.stack([jrg.asarray(ROWS)] * 2).to_device(sharding)
    consume({"doubled": stack * 2, "same": stack.astype(float), "other": stack.with_values(-stack.values)})
    assert stack.tolist() == [ROWS] * 2


@pytest.mark.both_jax
def test_on_a_cpu_many_offsets_are_not_copied_and_no_chain_of_views_grows():
    x = jrg.from_lengths(jnp.ones(20_000), jnp.ones(20_000, int))
    second = x + 1
    third = second + 1
    assert third.offsets.unsafe_buffer_pointer() == x.offsets.unsafe_buffer_pointer()
    between = weakref.ref(second.offsets)
    del second
    gc.collect()
    assert between() is None


def test_rows_of_one_origin_are_not_compared(monkeypatch):
    x = jrg.asarray([[1.0] * 19, [2.0] * 4])
    doubled = x * 2
    field = jrg.zip({"a": x})["a"]
    monkeypatch.setattr(broadcast, "_equal_offsets", None)
    assert (x + doubled * field.with_values(x.values)).sum() == 19 * 3 + 4 * 10
    assert jax.grad(lambda w: (w * x + doubled).sum())(1.0) == 27
    assert jrg.vmap(jnp.dot)(x, doubled).tolist() == [38, 32]
