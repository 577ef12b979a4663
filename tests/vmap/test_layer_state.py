"""Layers of Flax and Equinox keep their state under every mapper, and fail under one that cannot serve them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

KEY = jax.random.key(0)
LENGTHS = [3, 0, 1, 5]
ITEMS = np.random.default_rng(0).normal(2, 3, (9, 4)).astype(np.float32)
X = jrg.from_lengths(np.concatenate([ITEMS, np.full((7, 4), np.nan, np.float32)]), LENGTHS)
ROWS = np.split(ITEMS, np.cumsum(LENGTHS)[:-1])
MAPPERS = {"map_elements": jrg.map_elements, "vmap": lambda f, x: jrg.vmap(f)(x), "map_flat": jrg.map_flat}


@pytest.fixture(autouse=True)
def _default_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def nn():
    return pytest.importorskip("flax.linen", exc_type=ImportError)


@pytest.fixture
def eqx():
    return pytest.importorskip("equinox", exc_type=ImportError)


def items(x):
    return np.asarray(x.values)[:9]


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), found, expected)


def linen(nn, body):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return body(self, x)

    return Model()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("mapper", MAPPERS)
def test_linen_init_and_apply(nn, mapper, wrap):
    def layers(x):
        return nn.LayerNorm()(nn.gelu(nn.Dense(3)(x)))

    ragged, dense = linen(nn, lambda _, x: MAPPERS[mapper](layers, x)), linen(nn, lambda _, x: layers(x))
    params = wrap(ragged.init)(KEY, X)
    assert_close(params, dense.init(KEY, ITEMS))
    found = wrap(jax.grad(lambda params: (ragged.apply(params, X) ** 3).sum()))(params)
    assert_close(found, jax.grad(lambda params: (dense.apply(params, ITEMS) ** 3).sum())(params))


@pytest.mark.parametrize("kind", ["rnn", "attention", "conv"])
def test_linen_layers_of_a_row(nn, kind):
    def make():
        if kind == "rnn":
            return nn.RNN(nn.GRUCell(3))
        return nn.MultiHeadDotProductAttention(2) if kind == "attention" else nn.Conv(3, (3,))

    ragged, dense = linen(nn, lambda _, x: jrg.vmap(make())(x)), linen(nn, lambda _, x: make()(x))
    params = jax.jit(ragged.init)(KEY, X)
    assert_close(params, jax.jit(dense.init)(KEY, ITEMS))
    expected = [jax.jit(dense.apply)(params, row) for row in ROWS if len(row)]
    assert_close(items(ragged.apply(params, X)), np.concatenate(expected))


def test_a_linen_layer_cannot_be_made_anew_in_each_trace(nn):
    def f(row, layer=None):
        return (layer or nn.Dense(3))(row if row.shape[0] > 1 else -row)

    with pytest.raises(TypeError, match="Make the layer before"):
        linen(nn, lambda _, x: jrg.vmap(f)(x)).init(KEY, X)
    params = linen(nn, lambda _, x: jrg.vmap(f, (0, None))(x, nn.Dense(3))).init(KEY, X)
    assert list(params["params"]) == ["Dense_0"]


def test_linen_state_under_map_flat(nn):
    def layers(x):
        return nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(use_running_average=False)(x))

    ragged, dense = linen(nn, lambda _, x: jrg.map_flat(layers, x)), linen(nn, lambda _, x: layers(x))
    variables, options = ragged.init(KEY, X), {"rngs": {"dropout": KEY}, "mutable": ["batch_stats"]}
    expected = dense.apply(variables, ITEMS, **options)
    for found, state in (
        jax.jit(lambda x: ragged.apply(variables, x, **options))(X),
        jrg.map_flat(lambda x: dense.apply(variables, x, **options), X),
    ):
        assert_close((items(found), state), expected)


def block(nnx):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(4, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


@pytest.mark.parametrize("form", ["eager", "jit", "jit inside"])
def test_nnx_state_under_map_flat(nnx, form):
    def step(model, x):
        def loss(model):
            layer = nnx.jit(lambda model, x: model(x)) if form == "jit inside" else lambda model, x: model(x)
            return ((jrg.map_flat(lambda x: layer(model, x), x) if x is not ITEMS else model(x)) ** 3).sum()

        return nnx.value_and_grad(loss)(model)

    ours, theirs = block(nnx), block(nnx)
    for _ in range(2):
        assert_close((nnx.jit(step) if form == "jit" else step)(ours, X), step(theirs, ITEMS))
    state = nnx.Not(nnx.RngKey)
    assert_close(nnx.state(ours, state), nnx.state(theirs, state))


@pytest.mark.parametrize("is_jitted", [False, True])
def test_nnx_rnn(nnx, is_jitted):
    model = nnx.RNN(nnx.GRUCell(4, 3, rngs=nnx.Rngs(0)))
    run = (nnx.jit if is_jitted else lambda f: f)(lambda model, x: jrg.vmap(model)(x))
    assert_close(items(run(model, X)), np.concatenate([model(row) for row in ROWS if len(row)]))


def test_nnx_dropout_with_a_key_a_row(nnx):
    layer, keys = nnx.Dropout(0.5), jax.random.split(KEY, 4)
    found = jrg.vmap(lambda row, key: layer(row, rngs=nnx.Rngs(key)))(X, keys)
    expected = [layer(row, rngs=nnx.Rngs(key)) for row, key in zip(ROWS, keys, strict=True)]
    assert_close(items(found), np.concatenate(expected))


@pytest.mark.parametrize("mapper", MAPPERS)
def test_nnx_in_evaluation(nnx, mapper):
    model = block(nnx)
    model.eval()
    assert_close(items(MAPPERS[mapper](model, X)), model(ITEMS))


@pytest.mark.parametrize("mapper", ["map_elements", "vmap"])
def test_layers_of_the_batch_refuse_other_mappers(nn, nnx, mapper):
    run, model = MAPPERS[mapper], block(nnx)
    for layer, problem in [
        (model.layers[2], "Flax's Dropout draws"),
        (nnx.BatchNorm(4, rngs=nnx.Rngs(0)), "statistics"),
    ]:
        with pytest.raises(TypeError, match=f"jragged.{mapper}: .*{problem}.*map_flat"):
            run(layer, X)
    for make in (lambda: nn.Dropout(0.5, deterministic=False), lambda: nn.BatchNorm(use_running_average=False)):
        with pytest.raises(TypeError, match="map_flat"):
            linen(nn, lambda _, x, make=make: run(make(), x)).init(KEY, X)
    assert_close(items(jrg.map_flat(block(nnx), X)), block(nnx)(ITEMS))


@pytest.mark.parametrize("mapper", MAPPERS)
def test_a_variable_that_would_hold_items_keeps_its_value(nnx, mapper):
    variable = nnx.Cache(jnp.zeros(()))

    def f(x):
        variable.set_value(x * 2)
        return x

    with pytest.raises(TypeError, match="updates a Flax Cache"):
        MAPPERS[mapper](f, X)
    assert float(variable[...]) == 0


def test_a_shared_key_for_a_pure_dropout(eqx):
    layer = eqx.nn.Dropout(0.5)
    with pytest.raises(TypeError, match="Equinox's Dropout draws its mask"):
        jrg.map_elements(lambda x: layer(x, key=jax.random.key(1)), X)
    with pytest.warns(UserWarning, match="every row shares") as caught:
        found = jrg.vmap(lambda row: layer(row, key=KEY))(X)
    assert caught[0].filename == __file__
    assert_close(items(found), np.concatenate([layer(row, key=KEY) for row in ROWS]))
    assert_close(items(jrg.map_flat(lambda x: layer(x, key=KEY), X)), layer(ITEMS, key=KEY))
    # One mask for all is what dropout on the weights means.
    assert_close(
        items(jrg.map_elements(lambda x: x * layer(jnp.ones(4), key=KEY), X)), ITEMS * layer(jnp.ones(4), key=KEY)
    )


def test_equinox_batch_norm(eqx):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, axis_name="items", mode="batch")
    run = jax.vmap(layer, (0, None), (0, None), axis_name="items")
    with pytest.raises(NotImplementedError, match=r"at .*test_layer_state.*given x.T\[None\]"):
        jrg.map_flat(lambda x: run(x, state), X)

    def normalised(x):
        y, after = run(x.T[None], state)
        return y[0].T, after

    found, after = jrg.map_flat(normalised, X)
    expected, expected_state = run(ITEMS, state)
    assert_close((items(found), jax.tree.leaves(after)), (expected, jax.tree.leaves(expected_state)))


def test_layers_of_a_row_refuse_map_flat(nn, nnx, eqx):
    rngs, convolution = nnx.Rngs(0), eqx.nn.Conv1d(4, 2, 3, padding=1, key=KEY)
    for layer in (
        nnx.RNN(nnx.GRUCell(4, 3, rngs=rngs)),
        nnx.Conv(4, 2, 3, rngs=rngs),
        nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs),
        lambda x: nn.avg_pool(x, (3,), padding="SAME"),
        lambda x: convolution(x.T).T,
    ):
        with pytest.raises(TypeError, match=r"relates items to one another at .*test_layer_state.*jragged\.vmap"):
            jrg.map_flat(lambda x, layer=layer: layer(x), X)
    within_items = nnx.Conv(1, 2, 3, rngs=rngs)
    assert_close(items(jrg.map_flat(within_items, X[..., None])), within_items(ITEMS[..., None]))
