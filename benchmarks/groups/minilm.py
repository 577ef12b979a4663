"""A whole model, all-MiniLM-L6-v2, on packed tokens and padded.

Both run the same functions of one token. Each padded batch is only as wide as its own longest sentence, at the price
of a compilation for every width, while packed batches round their capacity up as a user would. Tokenizing is not timed.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
from jax import Array

import jragged as jrg
from benchmarks.harness import Cell, Contender, close_to
from benchmarks.workloads import DATA, federalist_lengths
from examples import sentence_embeddings as minilm

BATCHES, BATCH_SIZE, CAPACITY_STEP = 8, 32, 128

Batch = list[list[int]]


def _batches() -> tuple[str, list[Batch]]:
    """Shuffled Federalist sentences, or random tokens in rows like them if the data is absent."""
    rng, count, path = np.random.default_rng(0), BATCHES * BATCH_SIZE, DATA / "federalist.parquet"
    if path.exists():
        sentences = pq.read_table(path, columns=["sentences"])["sentences"].combine_chunks().flatten()
        source, rows = "Federalist", minilm.tokenize(sentences.take(rng.permutation(len(sentences))[:count]).tolist())
    else:
        source, rows = "made-up", [rng.integers(1000, 30_000, n + 2).tolist() for n in federalist_lengths()[:count]]
    return source, [rows[start : start + BATCH_SIZE] for start in range(0, count, BATCH_SIZE)]


def _library_attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
    return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None])


def _plain_attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
    q, k, v = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
    logits = jnp.where(mask[:, None, None], q @ k.swapaxes(2, 3), -1e30)
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    return ((weights @ v) / weights.sum(-1, keepdims=True)).swapaxes(1, 2)


@functools.partial(jax.jit, static_argnums=0)
def _encode_padded(attend: Callable[..., Array], params: minilm.Params, ids: Array, mask: Array) -> Array:
    # Tokens stay in one flat axis, so that every linear layer is a single large product.
    x = (params["words"][ids] + params["positions"][None, : ids.shape[1]]).reshape(ids.size, -1)
    x = jax.vmap(functools.partial(minilm.layer_norm, params["norm"]))(x)
    for layer in params["layers"]:
        qkv = jax.vmap(functools.partial(minilm.before_attention, layer))(x)
        heads = attend(*(part.reshape(*ids.shape, minilm.HEADS, -1) for part in qkv), mask)
        x = jax.vmap(functools.partial(minilm.after_attention, layer))(x, heads.reshape(x.shape))
    pooled = x.reshape(*ids.shape, -1).mean(axis=1, where=mask[..., None])
    return pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True)


def _packed(params: minilm.Params, batches: list[Batch]) -> Callable[[], Any]:
    arrays = [jrg.asarray(b, capacity=-(-sum(map(len, b)) // CAPACITY_STEP) * CAPACITY_STEP) for b in batches]
    return lambda: [minilm.encode(params, ids) for ids in arrays]


def _padded(attend: Callable[..., Array], params: minilm.Params, batches: list[Batch]) -> Callable[[], Any]:
    arrays = [(jrg.to_padded(x), jrg.padding_mask(x)) for x in map(jrg.asarray, batches)]
    return lambda: [_encode_padded(attend, params, ids, mask) for ids, mask in arrays]


def cells() -> Iterator[Cell]:
    try:
        params = minilm.load_params()
    except OSError as error:
        print(f"Leaving out minilm: the model cannot be downloaded. {error}", file=sys.stderr)
        return
    source, batches = _batches()
    plain = functools.partial(_padded, _plain_attention, params, batches)
    expected = functools.cache(lambda: close_to(plain()(), rtol=0, atol=1e-4))
    contenders = [
        Contender("jragged", functools.partial(_packed, params, batches), "ours"),
        Contender("padded JAX", functools.partial(_padded, _library_attention, params, batches)),
        Contender("padded JAX, own attention", plain),
    ]
    workload = f"{BATCHES} shuffled batches of {BATCH_SIZE} {source} sentences"
    yield Cell("embed", workload, contenders, lambda found: expected()(found), target=2)
