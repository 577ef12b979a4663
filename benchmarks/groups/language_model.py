"""A whole language model, distilgpt2, trained and decoded on packed tokens and padded.

Both run the same layers, loss and optimiser, with dropout. Each padded batch is only as wide as its own longest
sentence, at the price of a compilation for every width. In decoding, both replace a finished row with a waiting prompt,
and the dense cache is only as wide as the longest request. Tokenizing is not timed.
"""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow.parquet as pq
from flax import nnx
from jax import Array

import jragged as jrg
from benchmarks.groups.sequences import append_dense, attend_dense
from benchmarks.harness import Cell, Contender, close_to
from benchmarks.workloads import DATA, federalist_lengths
from examples import language_model as lm

BATCHES, BATCH_SIZE, CAPACITY_STEP = 2, 16, 64
REQUESTS, ROWS = 32, 16

Rows = list[list[int]]


def _sentences(count: int) -> tuple[str, Rows]:
    """Shuffled Federalist sentences, or random tokens in rows like them if the data is absent."""
    rng, path = np.random.default_rng(0), DATA / "federalist.parquet"
    if not path.exists():
        return "made-up", [rng.integers(lm.END, size=n + 1).tolist() for n in federalist_lengths()[:count]]
    sentences = pq.read_table(path, columns=["sentences"])["sentences"].combine_chunks().flatten()
    chosen = sentences.take(rng.permutation(len(sentences))[:count]).tolist()
    return "Federalist", [[*found.ids, lm.END] for found in lm.load_tokenizer().encode_batch(chosen)]


def _hidden(model: lm.GPT2, ids: Array, positions: Array, attend: Callable[..., Array], dropout: Any) -> Array:
    # Tokens stay in one flat axis, so that every linear layer is a single large product.
    x = dropout(model.wte(ids.ravel()) + model.wpe(positions.ravel()))
    for i, block in enumerate(model.h):
        x = block.after(dropout, x, attend(i, *block.before(x)))
    return model.ln_f(x)


def _causal(shape: tuple[int, ...], dropout: Any, *qkv: Array) -> Array:
    q, k, v = (x.reshape(*shape, lm.HEADS, -1).swapaxes(1, 2) for x in qkv)
    scores = jnp.where(jnp.tri(shape[1], dtype=bool), (q * q.shape[-1] ** -0.5) @ k.swapaxes(2, 3), -1e30)
    return (dropout(jax.nn.softmax(scores)) @ v).swapaxes(1, 2)


def _padded_loss(model: lm.GPT2, batch: tuple[Array, Array, Array], key: Array | None) -> Array:
    ids, following, mask = batch
    dropout = nnx.Dropout(lm.DROPOUT, deterministic=key is None, rngs=None if key is None else nnx.Rngs(key))
    hidden = _hidden(model, ids, jnp.indices(ids.shape)[1], lambda _, *qkv: _causal(ids.shape, dropout, *qkv), dropout)
    surprise = optax.softmax_cross_entropy_with_integer_labels(model.logits(hidden), following.ravel())
    return surprise.mean(where=mask.ravel())


def _packed(rows: Rows) -> jrg.Ragged:
    return jrg.asarray(x := lm.examples_of(rows), capacity=-(-x.capacity // CAPACITY_STEP) * CAPACITY_STEP)


def _padded(rows: Rows) -> tuple[Array, Array, Array]:
    examples = lm.examples_of(rows)
    return jrg.to_padded(examples["id"]), jrg.to_padded(examples["next"]), jrg.padding_mask(examples["id"])


def _train(loss: Callable[..., Array], arrange: Callable[[Rows], Any], batches: list[Rows]) -> Callable[[], Any]:
    """A pass over the batches. It gives the loss before any training and without dropout, which all must agree on."""
    model, optimizer, arrays = lm.load_model(), optax.adamw(5e-5), [arrange(rows) for rows in batches]
    step, initial = lm.training_step(loss, optimizer), jax.jit(loss)(model, arrays[0], None).block_until_ready()
    state = [(model, optimizer.init(model))]

    def call() -> Array:
        for i, batch in enumerate(arrays):
            error, (state[0], value) = step(state[0], batch, jax.random.key(i))
            error.throw()
            assert np.isfinite(value)
        return initial

    return call


@functools.partial(jax.jit, donate_argnums=1)
def _prefill(model: lm.GPT2, caches: Any, row: Array, ids: Array, length: Array) -> Any:
    def attend(i: int, q: Array, k: Array, v: Array) -> Array:
        keys, values, lengths = caches[i]
        written = (old.at[row, :, : len(ids)].set(new.swapaxes(0, 1)) for old, new in ((keys, k), (values, v)))
        caches[i] = *written, lengths.at[row].set(length)
        return _causal((1, len(ids)), lambda x: x, q, k, v)

    _hidden(model, ids, jnp.arange(len(ids)), attend, lambda x: x)
    return caches


@functools.partial(jax.jit, donate_argnums=1)
def _decode(model: lm.GPT2, caches: Any, ids: Array) -> Any:
    def attend(i: int, q: Array, k: Array, v: Array) -> Array:
        caches[i] = append_dense(caches[i], k, v)
        return attend_dense(caches[i], q)

    return caches, model.logits(_hidden(model, ids, caches[0][2], attend, lambda x: x)).argmax(axis=1)


def _generate_dense(model: lm.GPT2, prompts: Rows, counts: list[int]) -> Rows:
    """Each prompt but its last token is read in one call, padded to a multiple of 16, when its row falls free."""
    room = max(len(prompt) + count for prompt, count in zip(prompts, counts, strict=True))
    shape = ROWS, lm.HEADS, room, lm.WIDTH // lm.HEADS
    caches = [(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros(ROWS, jnp.int32)) for _ in range(lm.LAYERS)]
    waiting, ids = collections.deque(range(len(prompts))), [0] * ROWS
    running: dict[int, int] = {}
    found: Rows = [[] for _ in prompts]
    while waiting or running:
        for row in [row for row in range(ROWS) if row not in running][: len(waiting)]:
            running[row] = waiting.popleft()
            *prefix, ids[row] = prompts[running[row]]
            padded = np.pad(np.array(prefix, np.int32), (0, 16 - (len(prefix) - 1) % 16 - 1))[:room]
            caches = _prefill(model, caches, row, padded, len(prefix))
        caches, drawn = _decode(model, caches, np.array(ids, np.int32))
        ids = drawn.tolist()
        for row, request in list(running.items()):
            found[request].append(ids[row])
            if ids[row] == lm.END or len(found[request]) == counts[request]:
                del running[row]
    return found


def cells() -> Iterator[Cell]:
    try:
        model, (source, rows) = lm.load_model(), _sentences(max(BATCHES * BATCH_SIZE, REQUESTS))
    except OSError as error:
        print(f"Leaving out language_model: the model cannot be downloaded. {error}", file=sys.stderr)
        return
    batches = [rows[i * BATCH_SIZE : (i + 1) * BATCH_SIZE] for i in range(BATCHES)]
    contenders = [
        Contender("jragged", lambda: _train(lm.loss, _packed, batches), "ours"),
        Contender("padded JAX", lambda: _train(_padded_loss, _padded, batches)),
    ]
    tokens = sum(len(row) - 1 for batch in batches for row in batch)
    workload = f"{tokens:,} tokens, in {BATCHES} shuffled batches of {BATCH_SIZE} {source} sentences"
    yield Cell("train", workload, contenders, close_to(_padded_loss(model, _padded(batches[0]), None)), target=2)

    prompts, counts = [row[:-1] for row in rows[:REQUESTS]], np.random.default_rng(0).integers(8, 64, REQUESTS).tolist()
    expected, key = _generate_dense(model, prompts, counts), jax.random.key(0)
    contenders = [
        Contender("jragged", lambda: lambda: lm.generate(model, prompts, counts, key, top_p=0, nrows=ROWS), "ours"),
        Contender("padded JAX", lambda: lambda: _generate_dense(model, prompts, counts)),
    ]
    workload = f"{sum(map(len, expected)):,} greedy tokens after {REQUESTS} {source} sentences, {ROWS} at a time"
    yield Cell("decode", workload, contenders, close_to(expected, 0, 0))
