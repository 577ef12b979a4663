"""Eager calls on a CPU give the compiled program's results, and compile nothing for a new size."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from op_table import OPS, ragged, random_rows

import jragged as jrg
from jragged._dispatch import compiling

pytestmark = [
    pytest.mark.newest_jax,
    pytest.mark.skipif(jrg.kernels() != "native", reason="the host calls the native kernels"),
]

# The first loops, the second maps a kernel, and the table's line for the third calls a jitted function.
COMPILED = ("associative_scan", "windows", "frombuffer")
TABLE = jnp.arange(12.0).reshape(3, 4)


@contextlib.contextmanager
def compilations():
    names = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def sample(nrows, capacity, dtype=np.float32):
    """Sizes that are large enough to be symbols, with few enough items for the table's fixed capacities."""
    lengths = np.random.default_rng(nrows).permutation([3, 6, 1, 4, 2, 2] + [0] * (nrows - 6))
    return ragged(random_rows(tuple(lengths), dtype=dtype), capacity, dtype)


def described(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(jax.typeof(leaf), leaf.sharding, leaf.committed) for leaf in leaves]


def as_compiled(monkeypatch, function):
    with monkeypatch.context() as patch:
        patch.setattr(compiling.eager, "run", lambda *_: None)
        return function()


@pytest.mark.parametrize("op", OPS, ids=str)
def test_a_schedule_serves_other_sizes_and_agrees_with_the_compiled_program(op, monkeypatch):
    op.fn(sample(40, 50))
    x = sample(31, 23)
    with compilations() as names:
        result = op.fn(x)
    assert names == [] or op.name.startswith(COMPILED)
    expected = as_compiled(monkeypatch, lambda: op.fn(x))
    assert described(result) == described(expected)
    for found, wanted in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=3e-7, atol=1e-7)


@pytest.mark.parametrize(("nrows", "capacity"), [(20, 19), (20, 20), (20, 21), (20, 22), (17, 18), (16, 18), (6, 18)])
def test_sizes_that_meet(nrows, capacity):
    x = sample(nrows, capacity)
    rows = [np.float32(row) for row in x.tolist()]
    assert (x - np.arange(nrows, dtype=np.float32)[:, None]).tolist() == [[*row - i] for i, row in enumerate(rows)]
    assert x[x > 0][::-1].tolist() == [[*row[row > 0]] for row in rows[::-1]]


def test_numbers_at_the_edges_are_those_of_xla(monkeypatch):
    floats = jrg.asarray([[np.nan, np.inf, -np.inf, 1e-40, -0.0, 1e-30, 3e9, -3e9, 2.5], []])
    ints = jrg.asarray([[-(2**31), 2**31 - 1, -7, 0, 7], []])

    def results():
        from_floats = [floats * 1e-10, floats > 0, floats.astype(int), floats / 0, jrg.sign(floats), round(floats, 0)]
        return [*from_floats, ints // 0, ints // -1, ints % 3, ints + ints, abs(ints), ints << 33, ints.astype(float)]

    for found, wanted in zip(results(), as_compiled(monkeypatch, results), strict=True):
        np.testing.assert_array_equal(found.values, wanted.values)
    assert np.float32(1e-30) * np.float32(1e-10) > 0, "NumPy's subnormal numbers are back"


FUNCTIONS = [
    lambda v: jnp.pad(v, (2, 1))[::-2],
    lambda v: lax.pad(v, 7.0, [(-1, 2, 0)]) + lax.pad(v, 7.0, [(2, -1, 0)]),
    lambda v: TABLE[jnp.int32(v * 3)],
    lambda v: TABLE.at[:, jnp.int32(v * 3)].get(mode="fill", fill_value=9),
    lambda v: TABLE[jnp.int32(v[:2]), jnp.int32(v[2:])],
    lambda v: lax.dynamic_slice(TABLE, jnp.int32(v[:2] * 2), (2, 3)),
    lambda v: v.at[1].set(5).at[2].max(0).at[0].apply(jnp.sin),
    lambda v: v * TABLE.at[jnp.array([1, 7, -1])].apply(jnp.negative).at[jnp.array([0, 9])].set(TABLE[1:]).max(0),
    lambda v: jnp.stack(jnp.split(v, 2), 1).T.reshape(4, order="F") * jnp.argmax(v),
    lambda v: lax.select_n(jnp.int32(abs(v[0])) % 3, v, -v, v * v),
    lambda v: jnp.sort(jnp.int32(v * 5)).cumsum() // 3 + jnp.int8(v * 200) % 7,
    lambda v: jnp.clip(v, -0.5, 0.5) ** 3 + jnp.round(v, 1) + jax.nn.gelu(v),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_users_function(function):
    values = np.random.default_rng(0).normal(0, 2, (30, 4)).astype(np.float32)
    with jax.numpy_rank_promotion("allow"):
        found = jrg.map_elements(function, jrg.from_lengths(values, [10, 20])).values
        np.testing.assert_allclose(found, jax.jit(jax.vmap(function))(values), 1e-6, 1e-6)


def test_settings_are_followed():
    x = jrg.asarray([[1, 2], [3]])
    assert (x + 0.5).dtype == np.float32
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        x + x.astype(float)
    with jax.default_device(jax.devices()[2]):
        assert jrg.arange([2, 1]).device == jax.devices()[2]
    with pytest.raises(OverflowError):
        x + 2**40


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda w: jax.vmap(f)(w[None])[0]])
def test_an_array_that_a_traced_function_closes_over(transform):
    x = jrg.asarray([[0.0, 0.0], [0.0]])
    assert transform(lambda w: w * float(jrg.cosh(x).sum()))(jnp.float32(1)) == 3


def test_a_result_shares_no_memory_that_can_be_donated():
    x = jrg.from_lengths(jnp.arange(4096.0), [4096])
    jax.jit(lambda values: values + 1, donate_argnums=0)(jrg.flatten(x[:, :2048], axis=None))
    assert x.values[:2].tolist() == [0, 1]


def test_a_call_that_is_repeated_is_compiled_once():
    x = sample(77, 88)
    with compilations() as names:
        for _ in range(300):
            x.sum(axis=1)
    assert len(names) == 1


def test_looking_at_rows_compiles_nothing():
    records = jrg.zip({"a": sample(333, 444), "b": jrg.chunk(sample(333, 444), 1)})
    with compilations() as names:
        for x in (records, records.a, records.b):
            assert len([*x, x[5], x[np.int64(-1)], x[jax.device_put(np.int32(2))], repr(x), x._repr_html_()]) == 338
    assert names == []
