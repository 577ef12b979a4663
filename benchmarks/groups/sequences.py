"""What sequence models need beyond plain attention: dropout, biases, a cache, a recurrence, batches and sampling."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jragged as jrg
from benchmarks.harness import Cell, Contender, close_to, flat, jitted
from benchmarks.workloads import Workload, federalist_lengths, over

HEADS, DIM = 6, 64
ROWS, ROOM = 32, 1024
"""The cache has this many rows, and room for this many tokens in each."""

Bias = Callable[[Array, Array, Array, Array], Array]
"""What is added to a score, from a learned table, the head and the two positions."""
BIASES: dict[str, Bias] = {
    "ALiBi": lambda table, head, i, j: -jnp.exp2(-1.0 - head) * abs(i - j),
    "a relative-position bias": lambda table, head, i, j: table[head, jnp.clip(j - i, -16, 16) + 16],
}


@functools.cache
def _sentences() -> Workload:
    lengths = np.random.default_rng(0).choice(federalist_lengths(), 128, False)
    return over(f"128 sentences, {HEADS} heads of {DIM}", lengths, HEADS, DIM)


def _with_gradient(function: Callable[..., Array]) -> Callable[..., Any]:
    """The gradient in the first two operands, with the result as its own cotangent."""
    return jax.grad(lambda *operands: (function(*operands) ** 2).sum() / 2, (0, 1))


def _attend(bias: Bias | None, values: Array, table: Array, x: jrg.Ragged, **options: Any) -> Array:
    if bias is not None:
        options["score_mod"] = lambda score, _, head, i, j: score + bias(table, head, i, j)
    return jrg.nn.attention(*[x.with_values(values)] * 3, **options).values


def _attend_padded(bias: Bias, x: Array, table: Array, lengths: Array) -> Array:
    added = bias(table, *jnp.ix_(jnp.arange(HEADS), *[jnp.arange(x.shape[1])] * 2))[None]
    return jax.nn.dot_product_attention(x, x, x, added, query_seq_lengths=lengths, key_value_seq_lengths=lengths)


def _table() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((HEADS, 33), np.float32)


def _dropout(backward: bool) -> Cell:
    w = _sentences()

    def prepare(rate: float, **options: Any) -> Callable[[], Any]:
        def function(values: Array, table: Array, x: jrg.Ragged, key: Array) -> Array:
            return _attend(None, values, table, x, dropout_rate=rate, key=key)

        operands = w.values, _table(), w.x, jax.random.key(0)
        return jitted(_with_gradient(function) if backward else function, *operands, **options)

    contenders = [
        Contender("jragged", lambda: prepare(0.1), "ours"),
        Contender("jragged without dropout", lambda: prepare(0.0), read=None),
    ]
    check = close_to(prepare(0.1, kernels="xla")(), 1e-3, 1e-3)  # Every kernel set drops the same weights.
    return Cell("attention with dropout" + ", and gradient" * backward, w.name, contenders, check, 1 / 1.5)


def _biased(name: str, backward: bool) -> Cell:
    w, passes = _sentences(), _with_gradient if backward else lambda function: function
    mine, theirs = (passes(functools.partial(attend, BIASES[name])) for attend in (_attend, _attend_padded))

    def unpad(result: Any) -> np.ndarray:
        padded, *others = jax.tree.leaves(result)
        return flat((np.asarray(padded)[w.mask], others))

    padded = Contender("padded JAX", lambda: jitted(theirs, w.padded, _table(), w.lengths.astype(np.int32)), read=unpad)
    ours = Contender("jragged", lambda: jitted(mine, w.values, _table(), w.x), "ours")
    check = close_to(unpad(padded.prepare()()), 1e-3, 1e-2)
    return Cell(f"attention with {name}" + ", and gradient" * backward, w.name, [ours, padded], check, 3)


def _in_place(step: Callable[..., Any], cache: Any, *operands: Any) -> Callable[[], Any]:
    """A call of `step` on a donated cache, which then gets its old lengths back so that it never fills up."""
    floats, integers = eqx.partition(cache, eqx.is_inexact_array)
    compiled = jax.jit(lambda floats, *others: step(eqx.combine(floats, others[0]), *others[1:]), donate_argnums=0)
    leaves, tree = jax.tree.flatten(floats)
    operands = jax.device_put(operands)

    def call() -> Any:
        cache, result = compiled(jax.tree.unflatten(tree, leaves), integers, *operands)
        leaves[:] = [leaf for leaf in jax.tree.leaves(cache) if leaf.dtype == jnp.float32]
        return result

    return call


def append_dense(cache: Any, k: Array, v: Array) -> Any:
    """A dense cache is keys and values, `[rows, heads, room, dim]`, and lengths. Each row gets one token."""
    keys, values, lengths = cache
    place = jnp.arange(len(lengths)), slice(None), lengths
    return keys.at[place].set(k), values.at[place].set(v), lengths + 1


def attend_dense(cache: Any, q: Array) -> Array:
    keys, values, lengths = cache
    scores = jnp.einsum("rhd,rhtd->rht", q * q.shape[-1] ** -0.5, keys)
    weights = jax.nn.softmax(scores, where=jnp.arange(keys.shape[2]) < lengths[:, None, None])
    return jnp.einsum("rht,rhtd->rhd", weights, values)


def _cache(held: int, attends: bool) -> Cell:
    w = over(f"{ROWS} rows that hold {held:,} of {ROOM:,} tokens", np.full(ROWS, held), HEADS, DIM)
    new = np.random.default_rng(1).standard_normal((ROWS, HEADS, DIM), np.float32)

    def mine(cache: jrg.nn.KVCache, x: jrg.Ragged) -> Any:
        cache = cache.append(x, x)
        return cache, cache.attend(x) if attends else cache.lengths

    def theirs(cache: Any, x: Array) -> Any:
        cache = append_dense(cache, x, x)
        return cache, attend_dense(cache, x) if attends else cache[2]

    def ragged() -> Callable[[], Any]:
        cache = jrg.nn.KVCache.empty(ROWS, ROWS * ROOM, HEADS, DIM).append(w.x, w.x)
        return _in_place(mine, cache, jrg.asarray(new[:, None]))

    def dense() -> Callable[[], Any]:
        padded = np.pad(w.padded.swapaxes(1, 2), ((0, 0), (0, 0), (0, ROOM - held), (0, 0)))
        return _in_place(theirs, (jnp.array(padded), jnp.array(padded), jnp.full(ROWS, held)), new)

    contenders = [Contender("jragged", ragged, "ours"), Contender("dense JAX", dense)]
    op, target = ("append and attend", 1.0) if attends else ("append", 0.5)
    return Cell(f"cache: {op}", w.name, contenders, close_to(dense()()), target)


def _recurrence(backward: bool) -> Cell:
    lengths = np.clip(np.random.default_rng(0).gamma(4, 10, 256), 1, 100).astype(int)
    w, cell = (
        over("256 rows with 60% padding, 128 features", lengths, 128),
        eqx.nn.GRUCell(128, 128, key=jax.random.key(0)),
    )

    def plain(cell: Any, row: Array) -> Array:
        return lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(128), row)[0]

    def masked(cell: Any, row: Array, mask: Array) -> Array:
        return lax.scan(lambda h, x: (jnp.where(x[1], cell(x[0], h), h), None), jnp.zeros(128), (row, mask))[0]

    def prepare(encode: Callable[..., Array], *data: Any) -> Callable[[], Any]:
        return jitted(jax.grad(lambda *a: (encode(*a) ** 2).mean()) if backward else encode, cell, *data)

    bounded = jrg.vmap(plain, (None, 0), max_length=int(lengths.max()))
    padded = Contender("padded JAX", lambda: prepare(jax.vmap(masked, (None, 0, 0)), w.padded, w.mask))
    contenders = [
        Contender("jragged", lambda: prepare(jrg.vmap(plain, (None, 0)), w.x), "ours"),
        Contender("jragged, with max_length", lambda: prepare(bounded, w.x), "reference"),
        padded,
    ]
    return Cell("GRU" + ", and gradient" * backward, w.name, contenders, close_to(padded.prepare()(), 1e-3, 1e-5))


def _neighbours() -> Cell:
    rng, key = np.random.default_rng(0), jax.random.key(0)
    large, seeds = over("", rng.poisson(10, 10**6)).x, rng.integers(10**4, size=256)

    def sample(key: Array, graph: jrg.Ragged, seeds: Array) -> jrg.Ragged:
        return jrg.random.choice(key, jrg.take(graph, seeds, axis=0, capacity=4096), 5, replace=False)

    small = Contender("jragged on a hundredth of the graph", lambda: jitted(sample, key, large[: 10**4], seeds))
    contenders = [Contender("jragged", lambda: jitted(sample, key, large, seeds), "ours"), small]
    return Cell("sample neighbours", "256 seeds among 10 million edges", contenders, close_to(small.prepare()()), 0.5)


def cells() -> Iterator[Cell]:
    for backward in (False, True):
        yield _dropout(backward)
        yield from (_biased(name, backward) for name in BIASES)
        yield _recurrence(backward)
    yield from (_cache(held, attends) for attends in (False, True) for held in (10, 100, 1000))
    yield _neighbours()


def _seconds_to_compile(function: Callable[..., Any], *operands: Any) -> float:
    times = []
    for _ in range(3):
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(function).lower(*operands).compile()
        times.append(time.perf_counter() - start)
    return min(times)


def notes() -> Iterator[str]:
    w = _sentences()
    for name, bias in BIASES.items():
        ours = _seconds_to_compile(_with_gradient(functools.partial(_attend, bias)), w.values, _table(), w.x)
        theirs = _seconds_to_compile(
            _with_gradient(functools.partial(_attend_padded, bias)), w.padded, _table(), w.lengths.astype(np.int32)
        )
        yield f"The gradient of attention with {name} compiles in {ours:.2f} s, and padded JAX's in {theirs:.2f} s."
    lengths = np.random.default_rng(0).integers(60, 301, 20_000)
    rows = over("", lengths).x
    totals = [int(batch.lengths.sum()) for batch, _ in jrg.batches(rows, capacity=8192, key=jax.random.key(0))]
    yield f"Batches of 8,192 slots from 20,000 shuffled rows of 60 to 300 are {np.mean(totals) / 8192:.1%} real items."
