"""`align`, `score_mod` and dropout, against dense attention on one row at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_checks import close, normal, offsets_of
from platforms import as_on

import jragged as jrg

Q_LENGTHS, K_LENGTHS, HEADS, DIM = [5, 0, 70, 3, 2], [5, 4, 200, 1, 0], 4, 8
Q_SLOTS, K_SLOTS = 84, 215
KEY = jax.random.key(3)
Q = jrg.from_lengths(normal(0, (Q_SLOTS, HEADS, DIM), sum(Q_LENGTHS)), Q_LENGTHS)
K, V = (jrg.from_lengths(normal(seed, (K_SLOTS, 2, DIM), sum(K_LENGTHS)), K_LENGTHS) for seed in (1, 2))


def dense(q, k, v, *, shift=False, window=(10**6, 10**6), score_mod=None, factors=1.0):
    """On flat buffers, with one mask over all rows. `factors` is `[heads, query slot, key position]`."""
    q, k, v = q[: sum(Q_LENGTHS)], *(jnp.repeat(x[: sum(K_LENGTHS)], 2, axis=1) for x in (k, v))
    q_rows, k_rows = (np.repeat(np.arange(5), lengths) for lengths in (Q_LENGTHS, K_LENGTHS))
    i = np.arange(len(q)) - offsets_of(Q_LENGTHS)[q_rows] + shift * np.subtract(K_LENGTHS, Q_LENGTHS)[q_rows]
    j = np.arange(len(k)) - offsets_of(K_LENGTHS)[k_rows]
    scores = jnp.einsum("qhd,khd->hqk", q, k) / DIM**0.5
    if score_mod:
        grid = np.broadcast_arrays(q_rows[:, None], np.arange(HEADS)[:, None, None], i[:, None], j)
        scores = jax.vmap(score_mod)(scores.ravel(), *(axis.ravel() for axis in grid)).reshape(scores.shape)
    ahead = j - i[:, None]
    visible = ((q_rows[:, None] == k_rows) & (-window[0] <= ahead) & (ahead <= window[1]))[None] & (scores > -np.inf)
    weights = jax.nn.softmax(jnp.where(visible, scores, -1e30)) * visible
    return jnp.einsum("hqk,khd->qhd", weights * (factors[..., j] if np.ndim(factors) else factors), v)


def packed(q, k, v, **options):
    return jrg.nn.attention(Q.with_values(q), K.with_values(k), K.with_values(v), **options).values[: sum(Q_LENGTHS)]


def with_gradients(f, *extra):
    def loss(*operands):
        result = f(*operands)
        return jnp.sin(result).sum(), result

    return jax.jit(jax.grad(loss, range(3 + len(extra)), has_aux=True))(Q.values, K.values, V.values, *extra)


def test_new_tokens_follow_their_prefix():
    q, k = jrg.asarray(jnp.zeros((1, 2, 1, 1))), jrg.asarray(jnp.zeros((1, 4, 1, 1)))
    v = k.with_values(jnp.arange(4.0).reshape(4, 1, 1))
    assert jrg.nn.attention(q, k, v, is_causal=True, align="end").values.ravel().tolist() == [1, 1.5]


def test_a_window_aligned_to_the_end(kernels):
    found = with_gradients(functools.partial(packed, local_window_size=(40, 1), align="end"))
    close(found, with_gradients(functools.partial(dense, shift=True, window=(40, 1))))


@pytest.mark.parametrize("options", [{"local_window_size": (9, 0)}, {"is_causal": True, "max_length": 200}], ids=str)
def test_alignment_in_the_form_for_accelerators(options):
    with as_on("gpu"):
        found = jax.jit(functools.partial(packed, align="end", **options))(Q.values, K.values, V.values)
    close(found, dense(Q.values, K.values, V.values, shift=True, window=options.get("local_window_size", (999, 0))))


def biased(table, slopes):
    def score_mod(score, row, head, i, j):
        score = 5 * jnp.tanh(score / 5) + table[head, jnp.clip(i - j, -3, 3) + 3] - jax.nn.relu(slopes[row]) * j / 99
        return jnp.where((j == 2) | (row == 3), -jnp.inf, score)

    return score_mod


def test_score_mod_and_the_gradients_of_what_it_closes_over():
    extra = normal(3, (HEADS, 7)), normal(4, (5,))
    found = with_gradients(lambda q, k, v, *xs: packed(q, k, v, score_mod=biased(*xs), align="end"), *extra)
    close(found, with_gradients(lambda q, k, v, *xs: dense(q, k, v, score_mod=biased(*xs), shift=True), *extra))


def test_score_mod_in_forward_mode_and_to_second_order():
    arrays = Q.values, K.values, V.values, normal(3, (HEADS, 7)), normal(4, (5,))

    def derivatives(attend):
        def loss(q, k, v, *xs):
            return jnp.sin(attend(q, k, v, score_mod=biased(*xs))).sum()

        return jax.jit(lambda *xs: jax.jvp(jax.value_and_grad(loss, (3, 4)), xs, xs)[1])(*arrays)

    close(derivatives(packed), derivatives(dense), 1e-3)


def test_score_mod_is_never_asked_about_a_spare_slot():
    x, times = jrg.from_lengths(normal(0, (8, 1, 2), 5), [3, 2]), jrg.from_lengths(normal(1, (8,), 5), [3, 2])

    def loss(w):
        def score_mod(score, row, head, i, j):
            return score + w * (times.values[times.offsets[row] + i] - times.values[times.offsets[row] + j])

        return jrg.nn.attention(x, x, x, score_mod=score_mod).sum()

    close(jax.jit(jax.grad(loss))(0.5), (loss(0.51) - loss(0.49)) / 0.02, 1e-3)


def test_score_mod_under_shard_map(cpus):
    x = jrg.asarray([normal(n, (n, 2, 4)) for n in (3, 1, 4, 2)])
    mesh = jax.sharding.Mesh(cpus[:2], "data")
    stack, _ = jrg.shard(x, jax.NamedSharding(mesh, jax.P("data")))

    def loss(slopes, x):
        found = jrg.nn.attention(x, x, x, score_mod=lambda s, _, h, i, j: s - jnp.exp(slopes)[h] * abs(i - j))
        return (found**2).sum()

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def sharded(slopes, x):
        return jax.lax.psum(loss(slopes, x), "data")

    slopes = np.array([-1, 0.2], np.float32)
    close(jax.jit(jax.grad(sharded))(slopes, stack), jax.jit(jax.grad(loss))(slopes, x))


def factors_of(key, rate, q=Q, k=K):
    """What dropout multiplies each weight by, read off from equal scores and one-hot values."""
    v = k.with_values(jax.nn.one_hot(jrg.positions(k).values, 200)[:, None] * np.ones((1, 2, 1), np.float32))
    found = jrg.nn.attention(jrg.zeros_like(q), jrg.zeros_like(k), v, dropout_rate=rate, key=key)
    return np.moveaxis(np.asarray(jrg.flatten(found * k.lengths[:, None, None, None], axis=1)), 0, 1)


@pytest.fixture(scope="module")
def factors():
    return factors_of(KEY, 0.25)


def test_dropout_has_one_mask_in_every_kernel_set_and_derivative(kernels, factors):
    layer, oracle = functools.partial(packed, dropout_rate=0.25, key=KEY), functools.partial(dense, factors=factors)
    close(with_gradients(layer), with_gradients(oracle))
    arrays = Q.values, K.values, V.values
    close(*(jax.jit(lambda *xs, f=f: jax.jvp(f, xs, xs)[1])(*arrays) for f in (layer, oracle)))


def test_dropout_drops_at_its_rate_and_independently(factors):
    block = factors[:, 5:75]
    assert set(np.round(block, 4).ravel()) == {0, np.float32(1.3333)}
    kept = (block > 0) - 0.75
    assert abs(kept.mean()) < 0.006
    for axis in range(3):
        for step in (1, 2, 3):
            assert abs((kept * np.roll(kept, step, axis)).mean() / 0.1875) < 0.015


def test_dropout_bits_follow_neither_the_capacity_nor_the_other_rows(factors):
    close(factors_of(KEY, jnp.float32(0.25), Q.with_capacity(99), K.with_capacity(300)), factors)
    keys = jax.random.split(KEY, 5)
    close(factors_of(keys[2:], 0.5, Q[2:], K[2:]), factors_of(keys, 0.5)[:, 5:])
    assert not factors_of(KEY, 1.0).any()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"align": "right"}, ValueError, "align must be 'start' or 'end'"),
        ({"dropout_rate": 0.1}, TypeError, "with a dropout_rate, key must be a PRNG key"),
        ({"dropout_rate": 1.5, "key": KEY}, ValueError, "between 0 and 1"),
        ({"dropout_rate": 0.5, "key": jax.random.split(KEY, 2)}, ValueError, r"keys of shape \(2,\)"),
        ({"score_mod": np.ones(3)}, TypeError, "score_mod must be a function"),
        ({"score_mod": lambda s, row, head, i, j: j <= i}, TypeError, "To mask, return jnp.where"),
        ({"score_mod": lambda s, *_: s * jnp.ones(2)}, TypeError, "must return one float"),
        ({"score_mod": lambda s, row, head, i, j: s + Q[row, i, 0, 0]}, TypeError, r"write x.values\[x.offsets"),
    ],
)
def test_bad_options(options, error, text):
    with pytest.raises(error, match=text):
        jrg.nn.attention(Q, K, V, **options)
