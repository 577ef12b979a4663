"""Layers of Flax and Equinox keep their state under every mapper, and fail under one that cannot serve them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

pytestmark = pytest.mark.both_jax

KEY = jax.random.key(0)
LENGTHS = [3, 0, 1, 5]
ITEMS = np.random.default_rng(0).normal(2, 3, (9, 4)).astype(np.float32)
X = jrg.from_lengths(np.concatenate([ITEMS, np.full((7, 4), np.nan, np.float32)]), LENGTHS)
ROWS = np.split(ITEMS, np.cumsum(LENGTHS)[:-1])
MAPPERS = {
    "map_elements": jrg.map_elements,
    "vmap": lambda f, x, **options: jrg.vmap(f, **options)(x),
    "map_flat": jrg.map_flat,
}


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
            return ((jrg.map_flat(layer, model, x) if x is not ITEMS else model(x)) ** 3).sum()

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


@pytest.mark.parametrize(("mapper", "advice"), [("map_elements", "map_flat"), ("vmap", "axis_name=")])
def test_statistics_of_one_row_or_element_are_refused(nn, nnx, mapper, advice):
    run, layer = MAPPERS[mapper], nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=f"jragged.{mapper}: f updates the Flax BatchStat 'mean'.*{advice}"):
        run(layer, X)
    assert not layer.mean[...].any()
    model = linen(nn, lambda _, x: run(nn.BatchNorm(use_running_average=False), x))
    with pytest.raises(TypeError, match=f"batch_stats/BatchNorm_0/mean.*{advice}"):
        model.apply(model.init(KEY, X), X, mutable=["batch_stats"])


def noisy(nnx):
    class Module(nnx.Module):
        def __init__(self):
            self.rngs, self.calls = nnx.Rngs(noise=0), nnx.Variable(jnp.zeros((), int))

        def __call__(self, x):
            self.calls[...] += 1
            return 0 * x + jax.random.normal(self.rngs.noise(), x.shape)

        def twice_for_short_rows(self, x):
            return self(x) + (jax.random.normal(self.rngs.noise()) if x.shape[0] < 2 else 0)

    return Module()


@pytest.mark.parametrize("mapper", ["map_elements", "vmap"])
@pytest.mark.parametrize("form", ["f", "method", "argument", "partial", "jit"])
def test_an_nnx_module_has_streams_for_each_row_and_they_advance(nnx, mapper, form):
    model, run = noisy(nnx), MAPPERS[mapper]

    def apply(model, x):
        return model(x)

    def as_argument():
        return jrg.vmap(apply, (None, 0))(model, X) if mapper == "vmap" else jrg.map_elements(apply, model, X)

    call = {
        "f": lambda: run(model, X),
        "method": lambda: run(model.__call__, X),
        "argument": as_argument,
        "partial": lambda: run(functools.partial(apply, model), X),
        "jit": lambda: nnx.jit(run)(model, X),
    }[form]
    assert len(np.unique([items(call()), items(call())])) == 2 * ITEMS.size
    assert (model.calls[...], model.rngs.noise.count[...]) == (2, 2)


def test_a_counter_advances_by_the_most_that_any_row_draws(nnx):
    model = noisy(nnx)
    jrg.vmap(model.twice_for_short_rows)(X)
    assert (model.calls[...], model.rngs.noise.count[...]) == (1, 2)


def test_a_variable_that_depends_on_a_question_about_the_length_is_refused(nnx):
    def f(counter, row):
        if row.shape[0] < 2:
            counter[...] += 1
        return row

    counter = nnx.Variable(jnp.zeros(()))
    with pytest.raises(ValueError, match="another value at the length of row 1"):
        jrg.vmap(f, (None, 0))(counter, X)
    jrg.vmap(f, (None, 0), min_length=2, fill_value=0)(counter, X)
    assert counter[...] == 0


def test_mapped_streams_advance_except_in_skipped_rows(nnx):
    rngs, layer = nnx.Rngs(dropout=jax.random.split(KEY, 4)), nnx.Dropout(0.5)
    jrg.vmap(lambda row, rngs: layer(row, rngs=rngs), fill_value=0)(X, rngs)
    assert rngs.dropout.count[...].tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("mapper", MAPPERS)
def test_a_module_that_f_closes_over_cannot_change(nnx, mapper):
    model = noisy(nnx)
    with pytest.raises(pytest.importorskip("flax.errors").TraceContextError, match="pass it: as f itself"):
        MAPPERS[mapper](lambda x: model(x), X)
    assert model.calls[...] == 0


@pytest.mark.parametrize("mapper", MAPPERS)
def test_a_variable_that_would_hold_items_keeps_its_value(nnx, mapper):
    variable = nnx.Cache(jnp.zeros(()))

    def f(variable, x):
        variable.set_value(x * 2)
        return x

    with pytest.raises(TypeError, match="updates the Flax Cache"):
        MAPPERS[mapper](functools.partial(f, variable), X)
    assert float(variable[...]) == 0


def test_a_convolution_beside_batch_norm_and_dropout_in_nnx(nnx):
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Conv(4, 2, 3, rngs=rngs), nnx.BatchNorm(2, axis_name="rows", rngs=rngs))

    rows = [ITEMS[:4], ITEMS[:0], ITEMS[4:8]]
    ours, theirs = make(), make()
    found = nnx.jit(lambda model, x: jrg.vmap(model, axis_name="rows", fill_value=0)(x))(ours, jrg.asarray(rows))
    dense = nnx.vmap(lambda model, row: model(row), in_axes=(None, 0), axis_name="rows")(
        theirs, ITEMS[:8].reshape(2, 4, 4)
    )
    assert_close((found.values, nnx.state(ours)), (dense.reshape(8, 2), nnx.state(theirs)))
    jrg.vmap(ours, axis_name="rows", fill_value=0)(jrg.asarray([ITEMS[:0]], capacity=2))
    assert_close(nnx.state(ours), nnx.state(theirs))


@pytest.mark.parametrize("lift", ["plain", "remat"])
def test_a_convolution_beside_batch_norm_and_dropout_in_linen(nn, lift):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, row):
            row = nn.BatchNorm(use_running_average=False, axis_name="rows")(nn.Conv(2, (3,))(row))
            return row, nn.Dropout(0.5, deterministic=False)(jnp.ones((row.shape[0], 32)))

    def mapped(_, x):
        block = (nn.remat(Block) if lift == "remat" else Block)(name="block")
        return jrg.vmap(block, axis_name="rows", randomness="different", fill_value=0)(x)

    model, x = linen(nn, mapped), jrg.asarray([ITEMS[:4], ITEMS[:0], ITEMS[4:8]])
    variables, options = model.init(KEY, x), {"rngs": {"dropout": jax.random.PRNGKey(1)}, "mutable": ["batch_stats"]}
    (found, masks), state = jax.jit(lambda x: model.apply(variables, x, **options))(x)
    inner = {name: own["block"] for name, own in variables.items()}
    pure = jax.vmap(lambda row: Block().apply(inner, row, **options), out_axes=(0, None), axis_name="rows")
    (dense, _), dense_state = pure(ITEMS[:8].reshape(2, 4, 4))
    assert_close((found.values, state["batch_stats"]["block"]), (dense.reshape(8, 2), dense_state["batch_stats"]))
    assert len(np.unique(masks.values, axis=0)) == 8


def test_linen_layers_from_setup_and_a_pure_model_inside_f(nn):
    class Model(nn.Module):
        def setup(self):
            self.embed, self.out = nn.Embed(5, 4), nn.Dense(2)

        def encode(self, ids):
            return self.out(self.embed(ids))

        def __call__(self, ids):
            return jrg.vmap(self.encode)(ids) if isinstance(ids, jrg.Ragged) else self.encode(ids)

    ids = jrg.asarray([[1, 2], [], [4]])
    params = Model().init(KEY, ids)
    assert_close(params, Model().init(KEY, ids.values))
    for found in (Model().apply(params, ids), jrg.vmap(lambda row: Model().apply(params, row))(ids)):
        assert_close(found.values, Model().apply(params, ids.values))


def test_a_shared_key_for_a_pure_dropout(eqx):
    layer = eqx.nn.Dropout(0.5)
    for mapper in ("map_elements", "vmap"):
        with pytest.raises(TypeError, match='randomness="different"'):
            MAPPERS[mapper](lambda x: layer(x, key=KEY), X)
    found = jrg.vmap(lambda row: layer(row, key=KEY), randomness="same")(X)
    assert_close(items(found), np.concatenate([layer(row, key=KEY) for row in ROWS]))
    assert_close(items(jrg.map_flat(lambda x: layer(x, key=KEY), X)), layer(ITEMS, key=KEY))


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
            jrg.map_flat(layer, X)
    within_items = nnx.Conv(1, 2, 3, rngs=rngs)
    assert_close(items(jrg.map_flat(within_items, X[..., None])), within_items(ITEMS[..., None]))
