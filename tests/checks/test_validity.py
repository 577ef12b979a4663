"""Offsets that JAX has treated as data are refused at first use, and valid ones are read at most once."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import OPS, ragged, random_rows

import jragged as jrg
from jragged._array import validity

ROWS = [[1.0, 2.0, 3.0], [4.0], [5.0, 6.0]]
REFUSED = {"expected_exception": (TypeError, ValueError), "match": r"jragged\..*damaged.*astype.*with_values"}


def with_offsets(x, offsets):
    return jax.tree.unflatten(jax.tree.structure(x), [offsets, *jax.tree.leaves(x)[1:]])


def with_inner(x, change):
    """`x` in an outer row, with `change` made to the inner level alone."""
    leaves, tree = jax.tree.flatten(jrg.unflatten(x, [len(x)]))
    return tree.unflatten([leaves[0], *jax.tree.leaves(change(x))])


def doubled(x):
    return jax.tree.map(lambda leaf: leaf * 2, x)


def cast(x):
    return jax.tree.map(lambda leaf: leaf.astype(jnp.int8), x)


STATIC = {
    "cast": cast,
    "int16": lambda x: with_offsets(x, x.offsets.astype(jnp.int16)),
    "uint32": lambda x: with_offsets(x, x.offsets.astype(jnp.uint32)),
    "tangent": lambda x: jax.jvp(lambda a: a * x, (2.0,), (1.0,))[1],
    "gradient": lambda x: jax.grad(jrg.sum, allow_int=True)(x),
    "out_axes": lambda x: jax.vmap(lambda a: a * x, out_axes=-1)(jnp.ones(2)),
    "jacfwd of a vector": lambda x: jax.jacfwd(lambda a: a.sum() * x)(jnp.ones(2)),
    "empty": lambda x: jax.tree.map(lambda leaf: leaf[:0], x),
    "inner cast": lambda x: with_inner(x, cast),
}
CONTENTS = {
    "doubled": doubled,
    "shifted": lambda x: jax.tree.map(lambda leaf: leaf + 1, x),
    "cut": lambda x: jax.tree.map(lambda leaf: leaf[:4], x),
    "falling": lambda x: with_offsets(x, jnp.array([0, 4, 3, 6])),
    "on the host": lambda x: doubled(jax.device_get(x)),
    "jacfwd": lambda x: jax.jacfwd(lambda a: a * x)(2.0),
    "jitted jacfwd": lambda x: jax.jit(jax.jacfwd(lambda a: a * x))(2.0),
    "jacfwd, shaped like a stack": lambda x: jax.jacfwd(lambda a: a.sum() * jrg.asarray([[1, 2], [3]]))(jnp.ones(2)),
    "jacrev": lambda x: jax.jacrev(lambda x: x.sum(1), allow_int=True)(x),
    "inner doubled": lambda x: with_inner(x, doubled),
    "one member": lambda x: jax.tree.map(lambda a, b: jnp.stack([a, b]), x, doubled(x)),
    "one field": lambda x: jax.tree.unflatten(
        jax.tree.structure(jrg.zip({"a": jrg.unflatten(x, [3])})), [jnp.array([0, 3]), x.offsets * 2, x.values]
    ),
}
DAMAGE = STATIC | CONTENTS


@pytest.fixture(scope="module")
def x():
    return jrg.asarray(ROWS)


def exits(path):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    return [
        lambda x: x.tolist(),
        lambda x: jrg.save(path, {"x": x}),
        lambda x: jrg.shard(x, sharding),
        lambda x: jrg.testing.assert_allclose(x, ROWS),
        lambda x: jrg.testing.assert_allclose(jrg.asarray(ROWS), x),
        pickle.dumps,
    ]


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_refused_by_every_way_in_and_out(x, name, tmp_path):
    bad, path = DAMAGE[name](x), tmp_path / "x.safetensors"
    jrg.save(path, x)
    uses = [
        lambda bad: bad.sum(),
        lambda bad: bad.lengths,
        lambda bad: bad[0],
        lambda bad: list(bad),
        lambda bad: x + bad,
        lambda bad: x[bad],
        lambda bad: x.at[:].set(bad),
        lambda bad: bad.astype(int),
        lambda bad: bad.with_values(x.values),
        lambda bad: bad.with_capacity(9),
        lambda bad: bad.to_device(jax.devices()[0]),
        lambda bad: jrg.asarray(bad),
        lambda bad: jrg.asarray([bad]),
        lambda bad: jrg.from_lengths(bad, [1]),
        lambda bad: jrg.batches(bad, 2),
        lambda bad: jrg.vmap(jnp.sum)(bad),
        lambda bad: jax.jit(lambda: bad.sum())(),
        *exits(path),
    ]
    for use in uses:
        with pytest.raises(**REFUSED):
            use(bad)
    assert jrg.load(path).tolist() == ROWS
    for shown in (repr(bad), bad._repr_html_()):
        assert "damaged" in shown and "5.0" not in shown


@pytest.mark.parametrize(
    ("module", "export"), [("pyarrow", jrg.to_arrow), ("awkward", jrg.to_awkward), ("torch", jrg.to_torch)]
)
def test_exports_refuse_damage(x, module, export):
    pytest.importorskip(module, exc_type=ImportError)
    with jrg.options(checks=False), pytest.raises(**REFUSED):
        export(doubled(x))


@pytest.mark.parametrize("damage", [cast, doubled])
def test_every_op_refuses_damage(damage):
    bad = damage(ragged(random_rows()))
    for op in (op for op in OPS if op.name != "from_offsets"):  # That one is given only the two buffers.
        with pytest.raises(**REFUSED):
            op.fn(bad)


@pytest.mark.parametrize("name", STATIC)
def test_a_wrong_dtype_or_shape_is_seen_while_tracing_and_with_checks_off(x, name):
    with jrg.options(checks=False), pytest.raises(**REFUSED):
        jax.eval_shape(lambda x: STATIC[name](x).sum(), x)


def test_with_checks_off_ops_read_nothing_but_nothing_damaged_leaves(x, tmp_path):
    with jrg.options(checks=False):
        result = doubled(x) + 1
        for leave in exits(tmp_path / "x.safetensors"):
            with pytest.raises(**REFUSED):
                leave(result)
    with pytest.raises(**REFUSED):
        result.sum()


def test_the_advice_works(x):
    assert x.astype(jnp.bfloat16).sum(1).tolist() == [6, 4, 11]
    assert x.with_values(jax.tree.map(lambda leaf: leaf * 2, x.values)).sum(1).tolist() == [12, 8, 22]
    assert x.with_values(jax.jacfwd(lambda a: (a * x).values)(2.0)).tolist() == ROWS


def test_the_values_of_derivatives_can_still_be_read(x):
    assert x.with_values(CONTENTS["jacfwd"](x).values).tolist() == ROWS
    assert x.with_values(STATIC["tangent"](x).values).tolist() == ROWS
    gradient = STATIC["gradient"](x)
    assert jax.jvp(jrg.sum, (x,), (gradient,))[1] == 6
    stack = jrg.stack([x, x])
    gradients = jax.vmap(jax.grad(jrg.sum, allow_int=True))(stack)

    def slope(tangent):
        return jax.jvp(lambda stack: stack.sum(axis=-1).sum(), (stack,), (tangent,))[1]

    assert gradients.offsets.dtype == jax.dtypes.float0
    assert slope(gradients) == jax.jit(slope)(gradients) == 12
    assert jax.vmap(lambda x, t: jax.jvp(jrg.sum, (x,), (t,))[1])(stack, gradients).tolist() == [6, 6]


def test_numpy_int64_offsets_work(x):
    assert with_offsets(x, np.array([0, 3, 4, 6])).sum(1).tolist() == [6, 4, 11]


def test_only_what_jax_rebuilt_is_read_and_only_once(monkeypatch):
    def chain(x):
        y = (x + 1)[x > 1]
        return jrg.zip({"a": y.with_values(y.values)})["a"].sum(1)

    chain(jrg.asarray(ROWS))
    reads, read = [], validity._on_host
    monkeypatch.setattr(validity, "_on_host", lambda offsets: reads.append(offsets) or read(offsets))
    chain(x := jrg.asarray(ROWS))
    assert not reads
    chain(jax.tree.map(lambda leaf: leaf, x))
    assert len(reads) == 1


def test_offsets_on_the_host_are_read_again_since_they_can_change(x):
    on_host = jax.tree.map(np.array, x)
    assert on_host.sum() == 21
    on_host.offsets[1] = 9
    with pytest.raises(**REFUSED):
        on_host.sum()


def test_a_damaged_array_can_be_copied(x):
    assert copy.deepcopy(cast(x)).offsets.dtype == copy.copy(cast(x)).offsets.dtype == jnp.int8


def test_iteration_does_not_read_all_the_offsets_for_each_row(x, monkeypatch):
    reads, read = [], validity._on_host
    monkeypatch.setattr(validity, "_on_host", lambda offsets: reads.append(offsets) or read(offsets))
    assert [row.tolist() for row in jax.tree.map(lambda leaf: leaf, x)] == ROWS
    assert len(reads) == 1


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
def test_an_optimiser_is_refused_before_it_moves_items(optimiser):
    optax = pytest.importorskip("optax")
    x = jrg.asarray([[1.0, -2.0, 3.0], [], [4.0, 5.0]])
    transform = getattr(optax, optimiser)(0.1)

    def step(x, gradient):
        updates, _ = transform.update(gradient, transform.init(x))
        return optax.apply_updates(x, updates)

    for function in (step, jax.jit(step)):
        with pytest.raises(TypeError, match=r"move items.*x\.values"):
            function(x, x.with_values(jnp.ones(5)))
    assert x.with_values(step(x.values, jnp.ones(5))).lengths.tolist() == [3, 0, 2]


@pytest.mark.parametrize("change", [lambda a: a.astype(jnp.bfloat16), lambda a: np.array(a) / 2, lambda a: a * 1j])
def test_offsets_cannot_become_floats(x, change):
    for rows in (x, jrg.stack([x, x]), jrg.unflatten(x, [3])):
        with pytest.raises(TypeError, match=r"move items.*x\.values"):
            jax.tree.map(change, rows)


def test_leaves_may_still_be_descriptions_and_summaries(x):
    for describe in (
        np.shape,
        jnp.linalg.norm,
        lambda leaf: jnp.mean(leaf, keepdims=True),
        lambda leaf: leaf.sharding,
        lambda leaf: None,
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.bfloat16),
        lambda leaf: np.zeros(leaf.shape, jax.dtypes.float0),
    ):
        assert isinstance(jax.tree.map(describe, x), jrg.Ragged)
