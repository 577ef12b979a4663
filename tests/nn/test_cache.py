"""`nn.KVCache` against lists of keys and values."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_checks import close, normal
from platforms import as_on

import jragged as jrg
from jragged.nn import KVCache
from jragged.nn._evictions import Layout

NROWS, CAPACITY, ITEM = 3, 24, (2, 4)


def tokens(seed, lengths, item=ITEM):
    return jrg.from_lengths(normal(seed, (9, *item), sum(lengths)), np.asarray(lengths, np.int32))


def rows(x):
    return np.split(np.asarray(x.values), np.asarray(x.offsets))[1:-1]


def causal(q, k, v):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k) / 2) * np.tri(len(q), len(k), len(k) - len(q))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def test_a_random_history_matches_lists_and_compiles_once(kernels):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, ancestors, finished, q, k, v):
        cache = cache.take(ancestors).clear(finished).append(k, v)
        return cache, cache.attend(q)

    random, nothing = np.random.default_rng(0), np.zeros((0, 2, *ITEM))
    cache, held, fullest = KVCache.empty(NROWS, CAPACITY, *ITEM), [nothing] * NROWS, 0
    for seed in range(0, 180, 3):
        ancestors, lengths = random.integers(NROWS, size=NROWS), random.integers(4, size=NROWS)
        if sum(len(held[i]) for i in ancestors) > CAPACITY:
            ancestors = np.arange(NROWS)
        finished = np.array([len(held[i]) + n > CAPACITY // NROWS for i, n in zip(ancestors, lengths, strict=True)])
        q, k, v = tokens(seed, lengths, (4, 4)), tokens(seed + 1, lengths), tokens(seed + 2, lengths)
        held = [nothing if done else held[i] for i, done in zip(ancestors, finished, strict=True)]
        held = [np.concatenate([old, np.stack(new, 1)]) for old, *new in zip(held, rows(k), rows(v), strict=True)]
        cache, found = step(cache, ancestors, finished, q, k, v)
        assert cache.lengths.tolist() == [len(row) for row in held]
        close(rows(found), [causal(own, row[:, 0], row[:, 1]) for own, row in zip(rows(q), held, strict=True)])
        fullest = max(fullest, sum(map(len, held)))
    assert fullest >= CAPACITY - 1
    assert step._cache_size() == 1


def test_nan_reaches_neither_another_row_nor_one_that_reuses_its_slots(kernels):
    bad, good = tokens(0, [7, 0, 0]) * np.nan, tokens(1, [0, 2, 0])
    cache = KVCache.empty(NROWS, 9, *ITEM).append(bad, bad).append(good, good)
    close(rows(cache.attend(good))[1], causal(*[rows(good)[1]] * 3))
    again = tokens(2, [0, 0, 3])
    cache = cache.clear([True, False, False]).append(again, again)
    close(rows(cache.attend(again))[2], causal(*[rows(again)[2]] * 3))


def test_gradients_and_options_are_those_of_attention():
    old, new = tokens(0, [3, 0, 4]), tokens(1, [2, 1, 1])
    options = {"local_window_size": 2, "dropout_rate": 0.2, "key": jax.random.key(0)}
    forks = np.array([2, 2, 0])

    def cached(a, b):
        a, b = old.with_values(a), new.with_values(b)
        cache = KVCache.empty(NROWS, CAPACITY, *ITEM).append(a, -a).take(forks).append(b, -b)
        return (cache.attend(b, **options) ** 2).sum()

    def plain(a, b):
        b = new.with_values(b)
        k = jrg.concatenate([jrg.take(old.with_values(a), forks, 0, capacity=12), b], axis=1)
        return (jrg.nn.attention(b, k, -k, is_causal=True, align="end", **options) ** 2).sum()

    close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(old.values, new.values) for f in (cached, plain)))


def test_bfloat16(kernels):
    x = tokens(0, [3, 0, 4]).astype(jnp.bfloat16)
    found = KVCache.empty(NROWS, CAPACITY, *ITEM, dtype=jnp.bfloat16).append(x, x).attend(x)
    assert found.dtype == jnp.bfloat16
    close(rows(found), rows(jrg.nn.attention(x, x, x, is_causal=True)), 2**-7)


def test_a_donated_cache_is_written_in_place():
    cache, x = KVCache.empty(NROWS, 4096, 8, 64), tokens(0, [1, 1, 1], (8, 64))
    step = jax.jit(lambda cache, x: (cache := cache.append(x, x), cache.attend(x)), donate_argnums=0)
    assert step.lower(cache, x).compile().memory_analysis().temp_size_in_bytes < 4096 * 8 * 64


def test_running_out_of_room_is_a_failed_check_and_loses_nothing():
    x, text = tokens(0, [3, 0, 4]), "holds 7 tokens and cannot take 7 more, since its capacity is 13"
    cache = KVCache.empty(NROWS, 13, *ITEM).append(x, x)
    with pytest.raises(ValueError, match=text):
        cache.append(x, x)
    error, after = jax.jit(jrg.checked(KVCache.append))(cache, -x, -x)
    assert text in error.get()
    assert after.attend(x).tolist() == cache.attend(x).tolist()
    with as_on("tpu"):
        assert np.isnan(jax.jit(lambda cache, x: cache.append(x, x).attend(x).sum())(cache, x))
    with pytest.raises(ValueError, match="capacity is 13"):
        cache.take([2, 2, 2, 2])


def test_it_follows_its_device_and_pickles(cpus):
    x = tokens(0, [3, 0, 4])
    cache = KVCache.empty(NROWS, CAPACITY, *ITEM, device=cpus[1]).append(x, x).take([0, 1, 2]).clear([False] * 3)
    assert {leaf.device for leaf in jax.tree.leaves(cache)} == {cpus[1]} == {cache.attend(x).device}
    assert b"_cache" not in pickle.dumps(cache)
    assert pickle.loads(pickle.dumps(cache)).attend(x).tolist() == cache.attend(x).tolist()
    assert repr(cache) == "<jragged.nn.KVCache of 3 rows in float32[24, 2, 4]>"


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda c, x: c.append(x.values, x), TypeError, "k must be a Ragged"),
        (lambda c, x: c.append(x, x[:2]), ValueError, r"v has shape \(2, None, 2, 4\), but the cache takes \(3,"),
        (lambda c, x: c.append(x, x[::-1]), ValueError, "different row lengths"),
        (lambda c, x: c.attend(x[:2]), ValueError, "got the shapes"),
        (lambda c, x: c.take([3]), IndexError, "out of range"),
        (lambda c, x: c.take(0), ValueError, "a vector of row numbers"),
        (lambda c, x: c.take([True, False, True]), TypeError, "integers"),
        (lambda c, x: c.clear([0, 1, 2]), ValueError, "one boolean for each of the 3 rows"),
        (lambda c, x: jax.tree.map(lambda a: a[None], c).attend(x), ValueError, "a stack of caches"),
        (lambda c, x: KVCache.empty(1, 1, 1, 1, dtype=int), TypeError, "dtype must be a float"),
    ],
)
@pytest.mark.both_jax
def test_bad_calls(call, error, text):
    with pytest.raises(error, match=text):
        call(KVCache.empty(NROWS, CAPACITY, *ITEM), tokens(0, [3, 0, 4]))


@pytest.mark.parametrize(("dtype", "window"), [(jnp.float32, None), (jnp.float32, 70), (jnp.bfloat16, None)])
def test_one_new_token_after_rows_of_any_length(kernels, dtype, window):
    lengths = np.array([1, 17, 64, 65, 9000])
    k, v = (jrg.from_lengths(normal(i, (lengths.sum(), *ITEM), lengths.sum()), lengths).astype(dtype) for i in (0, 1))
    q = tokens(2, [1] * 5, (6, 4)).astype(dtype)
    found = KVCache.empty(5, 9200, *ITEM, dtype=dtype).append(k, v).attend(q, local_window_size=window)
    seen = slice(None if window is None else -window - 1, None)
    for result, *operands in zip(*(rows(x.astype(float)) for x in (found, q, k, v)), strict=True):
        expected = causal(*(x[seen].astype(np.float64) for x in operands))
        np.testing.assert_allclose(result, expected, atol=2e-2 if dtype == jnp.bfloat16 else 1e-5)


def alibi(score, row, head, query, key):
    return score + 0.1 * jnp.sin(1.0 * query * key)


def test_truncating_and_evicting_match_lists_and_compile_once():
    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, ancestors, rejected, keep, x):
        cache = cache.take(ancestors)
        cache = cache.truncate(jnp.maximum(cache.lengths - rejected, 0)).evict(keep).append(x, x)
        return cache, cache.attend(x, score_mod=alibi)

    random = np.random.default_rng(0)
    cache = KVCache.empty(NROWS, CAPACITY, *ITEM)
    history = [(np.zeros((0, *ITEM)), 0)] * NROWS
    for seed in range(40):
        ancestors, rejected, keep, added = (random.integers(n, size=NROWS) for n in (NROWS, 2, 6, 4))
        x = tokens(seed, added)
        cache, found = step(cache, ancestors, rejected, keep, x)
        history = [history[i] for i in ancestors]
        for row, new in enumerate(rows(x)):
            seen, first = history[row]
            seen = seen[: max(len(seen) - rejected[row], first)]
            first = max(first, len(seen) - keep[row])
            seen = np.concatenate([seen, new])
            history[row] = seen, first
            queries = np.arange(len(seen) - len(new), len(seen))[:, None]
            keys = np.arange(first, len(seen))
            scores = np.einsum("qhd,khd->hqk", new, seen[first:]) / 2 + 0.1 * np.sin(queries * keys)
            weights = np.exp(scores) * (keys <= queries)
            close(rows(found)[row], np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), seen[first:]))
        assert cache.positions.tolist() == [len(seen) for seen, _ in history]
        assert cache.lengths.tolist() == [len(seen) - first for seen, first in history]
    assert max(cache.positions) > CAPACITY
    assert step._cache_size() == 1
    assert pickle.loads(pickle.dumps(cache)).positions.tolist() == cache.positions.tolist()
    assert cache.clear([True, False, True]).positions.tolist() == [0, cache.positions[1], 0]


@pytest.mark.parametrize("capacity", [6, 2**12, 2**20 + 1])
def test_counts_of_evicted_tokens_leave_the_free_slots_whole(capacity):
    layout = Layout.of(3, capacity)
    counts = jnp.array([2**31 - 1, 0, 123_456_789])
    slots = jnp.arange(capacity)[::-1]
    free = layout.packed(slots, counts)
    assert layout.counts(free).tolist() == counts.tolist()
    assert jnp.array_equal(layout.slots(free), slots)


def test_bad_counts_are_refused():
    x = tokens(0, [1, 0, 1])
    cache = KVCache.empty(NROWS, 2, *ITEM).append(x, x)
    with pytest.raises(ValueError, match="row 1 cannot keep -1 tokens"):
        cache.truncate([1, -1, 0])
    with pytest.raises(ValueError, match="one for each of the 3 rows"):
        cache.evict([1, 2])
    with pytest.raises(OverflowError, match="give the cache more slots"):
        cache.evict(0)


@pytest.mark.thorough
def test_donating_a_derived_cache_leaves_the_first_and_a_step_can_be_exported():
    x = tokens(0, [3, 0, 4])
    cache = KVCache.empty(NROWS, CAPACITY, *ITEM).append(x, x)
    step = jax.jit(lambda cache: cache.evict(3).append(x, x), donate_argnums=0)
    step(cache.truncate(1))
    step(cache.append(x, x))
    assert np.isfinite(cache.attend(x).sum())
    with jrg.options(kernels="xla"):
        exported = jax.export.export(jax.jit(lambda cache: cache.take([2, 1, 0]).evict(3).append(x, x).attend(x)))
        assert exported(cache).in_avals
