"""`map_flat` gives what its function gives on the real items, laid end to end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from platforms import as_on, text_for

import jragged as jrg

pytestmark = pytest.mark.both_jax

KEY = jax.random.key(0)
LENGTHS = [3, 0, 1, 5]
ITEMS = np.random.default_rng(0).normal(2, 3, (9, 2)).astype(np.float32)
X = jrg.from_lengths(np.concatenate([ITEMS, np.full((7, 2), np.nan, np.float32)]), LENGTHS)


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (7 * g * x,))

FUNCTIONS = {
    "standardise": lambda x: (x - x.mean(0, keepdims=True)) / x.std(0, keepdims=True),
    "softmax": lambda x: jax.nn.softmax(x, axis=0),
    "whiten": lambda x: x @ jnp.linalg.inv(x.T @ x / x.shape[0]),
    "dropout": lambda x: x * jax.random.bernoulli(KEY, 0.5, x.shape),
    "cumsum": lambda x: jnp.cumsum(x, 0)[::-1],
    "cond": lambda x: jax.lax.cond(x.max() > 0, jnp.sin, jnp.cos, x),
    "custom_jvp": lambda x: jax.nn.relu(x - jnp.median(x)),
    "custom_vjp": lambda x: cube(x / 5) + cube(x.mean() / 5) + jax.nn.relu(jnp.ones(())),
    "remat": jax.checkpoint(lambda x: jnp.tanh(x / x.max())),
    "vmap": jax.vmap(lambda item: item / jnp.linalg.norm(item)),
}


def items(x):
    return np.asarray(jrg.flatten(x, axis=1))


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), found, expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    f = FUNCTIONS[name]
    found = jrg.map_flat(f, X)
    assert found.lengths.tolist() == LENGTHS
    assert_close(items(found), f(ITEMS))
    slope = jax.jit(jax.grad(lambda values: jrg.sin(jrg.map_flat(f, X.with_values(values))).sum()))(X.values)
    assert_close(slope, np.pad(jax.grad(lambda x: jnp.sin(f(x)).sum())(ITEMS), ((0, 7), (0, 0))))


@pytest.mark.parametrize("f", [jax.nn.relu, cube])
def test_a_custom_rule_on_a_weight_alone(f):
    slope = jax.grad(lambda w: jrg.map_flat(lambda x: x * f(w), X).sum())(2.0)
    assert_close(slope, ITEMS.sum() * jax.grad(f)(2.0))


def test_records_several_arguments_and_results_with_no_items():
    def f(record, weights):
        mean = jnp.average(record["a"], 0, weights)
        return {"centred": record["a"] - mean[None], "b": record["b"]}, mean, record["a"].shape[0]

    weights = abs(X[..., 0])
    record, mean, total = jrg.map_flat(f, jrg.zip({"a": X, "b": X > 0}), weights)
    expected = np.average(ITEMS, 0, abs(ITEMS[:, 0]))
    assert_close(
        (items(record["centred"]), items(record["b"]), mean, total), (ITEMS - expected, ITEMS > 0, expected, 9)
    )


def test_nested_rows_give_their_innermost_items():
    x = jrg.asarray([[[1.0, 2.0], []], [], [[6.0]]], ragged_rank=2)
    assert jrg.map_flat(lambda v: v - v.mean(), x).tolist() == [[[-2.0, -1.0], []], [], [[3.0]]]


def test_a_sharded_stack_is_one_batch(cpus):
    stack, _ = jrg.shard(X, jax.NamedSharding(jax.sharding.Mesh(cpus[:2], "data"), jax.P("data")))
    for run in (jrg.map_flat, jax.jit(jrg.map_flat, static_argnums=0)):
        found, mean = run(lambda x: (x - x.mean(), x.mean()), stack)
        assert_close(mean, ITEMS.mean())
        assert jrg.allclose(found, stack - ITEMS.mean(), atol=1e-5)


def test_under_jax_vmap_each_member_is_a_batch():
    stack = jrg.stack([jrg.asarray(rows, capacity=4) for rows in ([[1.0], [3.0]], [[], [1.0, 2.0, 6.0]])])
    assert jax.vmap(lambda x: jrg.map_flat(jnp.mean, x))(stack).tolist() == [2, 3]


@pytest.mark.parametrize("capacity", [0, 3])
def test_a_batch_with_no_items(capacity):
    x = jrg.from_lengths(jnp.full(capacity, jnp.nan), [0, 0])
    found, total = jrg.map_flat(lambda v: (v * 2, v.sum()), x)
    assert (found.tolist(), float(total)) == ([[], []], 0)


def test_on_accelerators():
    def step(x):
        return jrg.map_flat(FUNCTIONS["standardise"], x)

    assert "stablehlo.while" not in text_for("tpu", jax.jit(jrg.checked(step)).trace(X))
    with as_on("gpu"):
        assert_close(items(jax.jit(step)(X)), FUNCTIONS["standardise"](ITEMS))


@pytest.mark.parametrize(
    ("f", "error", "text"),
    [
        (lambda x: x if x.shape[0] > 3 else -x, TypeError, r"asks a question about the number of items.*test_map_flat"),
        (lambda x: x / len(x), TypeError, r"Write x.shape\[0\]"),
        (lambda x: x.T, ValueError, "one entry for each item on its first axis"),
        (lambda x: x @ x.T, TypeError, "relates items to one another"),
        (lambda x: jnp.fft.fft(x, axis=0), NotImplementedError, "primitive 'fft' at .*test_map_flat"),
    ],
)
def test_refusals(f, error, text):
    with pytest.raises(error, match=f"jragged.map_flat: .*{text}"):
        jrg.map_flat(f, X)


def test_arguments_must_have_the_same_rows():
    with pytest.raises(ValueError, match=r"jragged\.map_flat"):
        jrg.map_flat(jnp.add, X, X[::-1])
