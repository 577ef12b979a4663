"""`randomness=` and `axis_name=`: what the rows share, and what they compute together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from row_oracle import assert_close, quick_jit

import jragged as jrg

pytestmark = pytest.mark.both_jax

X = jrg.asarray([[1.0, 2.0], [], [4.0], [3.0, 5.0]], capacity=8)
KEY = jax.random.key(0)
MAPPERS = {"vmap": lambda f, x, **options: jrg.vmap(f, **options)(x), "map_elements": jrg.map_elements}


def noise(x, key=KEY):
    return 0 * x + jax.random.normal(key, x.shape)


def in_a_loop(x):
    def step(key, _):
        key, own = jax.random.split(key)
        return key, noise(x, own)

    return lax.scan(step, jax.random.PRNGKey(0), length=1)[1][0]


@jax.custom_vjp
def straight_through(x, key):
    return noise(x, key)


straight_through.defvjp(lambda x, key: (noise(x, key), None), lambda _, g: (g, None))

DRAWS = {
    "plain": noise,
    "jit": jax.jit(lambda x: noise(x, jax.random.key(3))),
    "remat": jax.checkpoint(lambda x: noise(x, jax.random.PRNGKey(3))),
    "scan": in_a_loop,
    "cond": lambda x: lax.cond(x.sum() > -1, noise, jnp.negative, x),
    "custom_vjp": lambda x: straight_through(x, KEY),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("mapper", MAPPERS)
def test_a_shared_key(mapper, name):
    run, f = MAPPERS[mapper], DRAWS[name]
    with pytest.raises(TypeError, match=rf'jragged.{mapper}: f draws .*test_across_rows.py.*"different".*"same"'):
        run(f, X)
    assert len(np.unique(run(f, X, randomness="different").ravel())) == 5
    assert len(np.unique(run(f, X, randomness="same").ravel())) == (2 if mapper == "vmap" else 1)


def test_different_folds_in_the_number_of_the_row():
    stack = jrg.stack([X, X])
    found = quick_jit(jrg.vmap(lambda r: noise(r[r > 0]), randomness="different"))(stack).tolist()
    for number, row in enumerate(row for member in found for row in member):
        assert_close(row, jax.random.normal(jax.random.fold_in(KEY, number), (len(row),)))
    assert len(np.unique(jrg.map_elements(noise, stack, randomness="different").ravel())) == 10
    by_length = jrg.vmap(lambda r: noise(r) / len(r), randomness="different", max_length=2, fill_value=0)(X)
    assert_close(by_length[3], np.divide(found[0][3], 2))


def test_keys_that_depend_on_the_row_need_no_option():
    keys = jax.random.split(KEY, 4)
    assert_close(jrg.vmap(noise)(X, keys)[3], jax.random.normal(keys[3], (2,)))
    jrg.map_elements(lambda x: noise(x, jax.random.fold_in(KEY, x.astype(int))), X)
    with pytest.raises(TypeError, match="every row shares"):
        jrg.vmap(lambda r: jax.vmap(jax.random.normal)(jax.random.split(KEY, r.shape[0])))(X)


def test_what_randomness_cannot_do():
    def f(r):
        return lax.fori_loop(0, 2, lambda i, r: noise(r, jax.random.key(i)), r)

    with pytest.raises(TypeError, match="Make the key before that"):
        jrg.vmap(f, randomness="different")(X)
    with pytest.raises(ValueError, match="randomness must be"):
        jrg.vmap(f, randomness=True)


def collectives(r):
    total = r.sum() if r.shape[0] > 1 else -r.sum()
    mean = jax.jit(lambda total: lax.pmean(total, "rows"))(total)
    return lax.psum(total, "rows"), mean, lax.pmax(total, "rows"), lax.pmin(total, "rows"), lax.axis_index("rows")


@pytest.mark.parametrize("wrap", [lambda f: f, quick_jit], ids=["eager", "jit"])
@pytest.mark.usefixtures("fusing")
def test_collectives_cover_the_rows_of_every_case(wrap):
    found = wrap(jrg.vmap(collectives, axis_name="rows"))(X)
    assert [column[3] for column in found] == [7, 1.75, 8, -4, 3]
    found = wrap(jrg.vmap(collectives, axis_name="rows", min_length=2, fill_value=0))(jrg.stack([X, 2 * X]))
    assert [column[1, 3] for column in found] == [33, 8.25, 16, 3, 7]


@pytest.mark.usefixtures("fusing")
def test_the_gradient_of_a_mean_over_the_rows():
    def centred(r):
        return ((r - lax.pmean(r.mean(), "rows")) ** 3).sum()

    def dense(values):
        rows = values[:2], values[2:3], values[3:5]
        return sum(((row - sum(own.mean() for own in rows) / 3) ** 3).sum() for row in rows)

    mapped = jrg.vmap(centred, axis_name="rows", fill_value=0)
    found = quick_jit(jax.grad(lambda values: mapped(X.with_values(values)).sum()))(X.values)
    assert_close(found, jax.grad(dense)(X.values))


def test_the_rows_and_the_devices_together(cpus):
    def on_each_device(stack):
        return jrg.vmap(lambda r: lax.psum(jax.nn.relu(r * 2).sum() / 2, ("rows", "d")), axis_name="rows")(stack)

    mesh = jax.sharding.Mesh(cpus[:2], "d")
    sharded = jax.shard_map(on_each_device, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    assert np.unique(jax.jit(sharded)(jrg.stack([X, 2 * X]))).tolist() == [45]


@pytest.mark.parametrize(
    ("f", "text"),
    [
        (lambda r: lax.psum(r, "rows"), "Reduce that axis first"),
        (lambda r: lax.all_gather(r.sum(), "rows"), "only psum, pmean"),
        (lambda r: lax.psum(r.sum(), "rows") if r.size else 0.0, "the same reductions"),
        (lambda r: lax.scan(lambda c, x: (lax.psum(x, "rows"), c), 0.0, r), "inside a scan along the row"),
    ],
)
def test_what_collectives_cannot_do(f, text):
    with pytest.raises(NotImplementedError, match=text):
        jrg.vmap(f, axis_name="rows")(X)
