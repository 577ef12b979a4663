"""Particle decoding under a grammar, in one `lax.scan` that compiles once and stays on its device.

The model is a table of letter pairs and the grammar a trie, both built from text that Python ships. Every state of the
trie allows a different number of letters, and every particle's history ends at a different step, so both are ragged.

    python examples/constrained_decode.py --particles 256 --device 0
"""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import re
from collections.abc import Sequence
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jragged as jrg

END = 0
"""The token that ends a word. Letters are their ASCII codes."""

Particles = tuple[Array, Array, jrg.Ragged]
"""Each particle's state in the grammar, its last token and its history."""


def build_grammar(words: Sequence[str]) -> jrg.Ragged:
    """A trie, as a row of `{"token", "state"}` edges for each state. It starts in state 0 and loops in 1 once done."""
    edges: list[dict[int, int]] = [{}, {END: 1}]
    for word in words:
        state = 0
        for token in word.encode():
            if token not in edges[state]:
                edges[state][token] = len(edges)
                edges.append({})
            state = edges[state][token]
        edges[state][END] = 1
    return jrg.asarray([[{"token": token, "state": state} for token, state in row.items()] for row in edges])


def build_model(words: Sequence[str]) -> np.ndarray:
    """The log-probability of each token after each token."""
    counts = np.full((128, 128), 0.1, np.float32)
    for word in words:
        for pair in itertools.pairwise([END, *word.encode(), END]):
            counts[pair] += 1
    return np.log(counts / counts.sum(1, keepdims=True))


@functools.partial(jax.jit, static_argnames=("particles", "steps", "branching"))
def decode(key: Array, model: Array, grammar: jrg.Ragged, *, particles: int, steps: int, branching: int) -> jrg.Ragged:
    """Draw words from the model, given that the grammar accepts them. No state has more than `branching` edges."""

    def step(carry: Particles, key: Array) -> tuple[Particles, None]:
        state, last, history = carry
        token_key, ancestor_key = jax.random.split(key)

        allowed = jrg.take(grammar, state, axis=0, capacity=particles * branching)
        logits = jrg.take(model.ravel(), last[:, None] * len(model) + allowed["token"], axis=0)
        position = jrg.random.categorical(token_key, logits)
        edge = jrg.take_along_axis(allowed, position[:, None], axis=1)
        token, next_state = edge["token"][:, 0], edge["state"][:, 0]
        history = jrg.append(history, token, where=token != END)

        # A particle weighs as much as the probability that the grammar left it. A finished one loses nothing.
        weight = jnp.where(state == 1, 0, logits.logsumexp(axis=1))
        ancestor = jax.random.choice(ancestor_key, particles, (particles,), p=jax.nn.softmax(weight))
        return (next_state[ancestor], token[ancestor], history[ancestor]), None

    zeros = jnp.zeros(particles, jnp.int32)
    empty = jrg.from_lengths(jnp.zeros(particles * steps, jnp.int32), zeros)
    (_, _, history), _ = lax.scan(step, (zeros, zeros, empty), jax.random.split(key, steps))
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description="Sample words under a grammar.")
    parser.add_argument("--particles", type=int, default=256)
    parser.add_argument("--device", type=int, default=0, help="a position in jax.devices()")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    text = re.findall(r"\b[a-z]{4,12}\b", " ".join(topics.values()))
    words = sorted(set(text))
    grammar = build_grammar(words)
    inputs = jax.device_put((jax.random.key(args.seed), build_model(text), grammar), jax.devices()[args.device])
    sizes = {"particles": args.particles, "steps": max(map(len, words)) + 1, "branching": int(grammar.lengths.max())}
    with jax.transfer_guard("disallow"):
        history = decode(*inputs, **sizes)

    print(f"{args.particles} particles, {len(words)} allowed words, decoded on {history.device}")
    for word, count in collections.Counter(bytes(row).decode() for row in history.tolist()).most_common(10):
        print(f"{count:5}  {word}")


if __name__ == "__main__":
    main()
