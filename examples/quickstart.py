"""Embed and pool real sentences under jit, take a gradient, and compare with the same model padded.

    python examples/quickstart.py [text file]

The default text is Python's own reference manual, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jragged as jrg

DIM = 64
PADDED_LIMIT = 2 * 10**9  # Bytes of temporaries beyond which the padded model is not run.

Params = dict[str, Array]


def ragged_loss(params: Params, ids: jrg.Ragged) -> Array:
    """Pool each sentence's word vectors under learned weights, and ask it to resemble the next sentence."""
    vectors = jrg.take(params["table"], ids, axis=0)  # (sentences, None, DIM)
    weights = jrg.softmax(vectors @ params["query"], axis=1)  # (sentences, None)
    pooled = (weights[..., None] * vectors).sum(axis=1)  # (sentences, DIM)
    return jnp.square(jnp.diff(pooled, axis=0)).sum()


def padded_loss(params: Params, ids: Array, mask: Array) -> Array:
    """The same, with every sentence padded to the longest."""
    vectors = params["table"][ids]
    weights = jax.nn.softmax(vectors @ params["query"], axis=1, where=mask)
    pooled = jnp.einsum("sw,swd->sd", weights, vectors)
    return jnp.square(jnp.diff(pooled, axis=0)).sum()


def tokenize(text: str) -> tuple[list[list[int]], int]:
    """The word ids of each sentence, and the number of distinct words."""
    vocabulary: dict[str, int] = {}
    sentences = (re.findall(r"\w+", part) for part in re.split(r"[.!?]\s|\n\s*\n", text.lower()))
    rows = [[vocabulary.setdefault(word, len(vocabulary)) for word in words] for words in sentences if words]
    return rows, len(vocabulary)


class Measurement(NamedTuple):
    result: Any
    seconds: float
    temporaries: int


def measure(loss: Callable[..., Array], *args: Any, limit: float = np.inf) -> Measurement:
    """Compile the loss with its gradient, and time the best of five calls unless it needs over `limit` bytes."""
    program = jax.jit(jax.value_and_grad(loss)).lower(*args).compile()
    temporaries = getattr(program.memory_analysis(), "temp_size_in_bytes", 0)
    result, best = None, np.inf
    for _ in range(5 if temporaries <= limit else 0):
        start = time.perf_counter()
        result = jax.block_until_ready(program(*args))
        best = min(best, time.perf_counter() - start)
    return Measurement(result, best, temporaries)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="a text file to use instead of Python's manual")
    args = parser.parse_args(argv)
    try:
        text = args.file.read_text(encoding="utf-8", errors="replace") if args.file else "\n\n".join(topics.values())
    except OSError as error:
        parser.error(f"cannot read {args.file}: {error.strerror}")
    rows, vocabulary = tokenize(text)
    if len(rows) < 2:
        parser.error(f"{args.file} holds fewer than two sentences")

    ids = jrg.asarray(rows)
    longest = max(map(len, rows))
    rng = np.random.default_rng(0)
    shapes = {"table": (vocabulary, DIM), "query": (DIM,)}
    params = {name: jnp.asarray(rng.normal(0, 0.3, shape), jnp.float32) for name, shape in shapes.items()}
    print(f"{ids.nrows:,} sentences, {ids.capacity:,} words, the longest sentence {longest:,}:\n{ids}\n")
    print(f"Loss and gradient on {ids.device}, with the {jrg.kernels()} kernels:")

    ragged = measure(ragged_loss, params, ids)
    shells = [jax.ShapeDtypeStruct((ids.nrows, longest), dtype) for dtype in (ids.dtype, bool)]
    padded = measure(padded_loss, params, *shells, limit=-1)
    if padded.temporaries <= PADDED_LIMIT:
        padded = measure(padded_loss, params, jrg.to_padded(ids), jrg.padding_mask(ids))
    print(f"{'':12}{'slots':>12}{'time':>12}{'temporaries':>14}{'loss':>12}")
    for name, slots, found in (("jragged", ids.capacity, ragged), ("padded JAX", ids.nrows * longest, padded)):
        took, loss = (f"{found.seconds * 1e3:.1f} ms", f"{found.result[0]:.2f}") if found.result else ("not run", "")
        print(f"{name:12}{slots:12,}{took:>12}{found.temporaries / 1e6:11,.1f} MB{loss:>12}")
    if padded.result:
        pairs = zip(jax.tree.leaves(ragged.result[1]), jax.tree.leaves(padded.result[1]), strict=True)
        gap = max(np.abs(np.subtract(a, b)).max() / max(np.abs(b).max(), 1) for a, b in pairs)
        print(f"\nThe gradients differ by {gap:.0e} of their size.")


if __name__ == "__main__":
    main()
