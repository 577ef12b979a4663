"""Sentence embeddings from all-MiniLM-L6-v2, on packed tokens with no padding.

    pip install ".[examples]"
    python examples/sentence_embeddings.py
    python examples/sentence_embeddings.py sentences.txt --query "Who commands the army?" --output embeddings.npy

The model (90 MB) is downloaded from Hugging Face on first use. Batches are filled to a budget of tokens rather than
of sentences, so one compiled program serves every batch and hardly a slot is spare.
"""

from __future__ import annotations

import argparse
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file
from tokenizers import Tokenizer, Truncation
from tqdm import tqdm

import jragged as jrg

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, EPSILON = 6, 12, 1e-12
SENTENCES = [
    "A dog chases a ball across the park.",
    "The central bank raised interest rates again, citing a third quarter of stubborn inflation.",
    "Simmer the onions slowly until they are soft and golden.",
    "It rained.",
    "Two puppies are playing fetch on the lawn while their owner reads on a bench.",
    "Borrowing has become more expensive.",
]

Params = dict[str, Any]
Affine = tuple[Array, Array]


def load_params() -> Params:
    """The weights, with matrices as `[inputs, outputs]`."""
    file = load_file(hf_hub_download(MODEL, "model.safetensors"))
    parts = {
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "merge": "attention.output.dense",
        "merge_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "down_norm": "output.LayerNorm",
    }

    def affine(name: str) -> Affine:
        return jnp.asarray(file[f"{name}.weight"].T), jnp.asarray(file[f"{name}.bias"])

    words, places, kinds = (file[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type"))
    return {
        "words": jnp.asarray(words),
        "positions": jnp.asarray(places + kinds[0]),  # A lone sentence has token type 0 throughout.
        "norm": affine("embeddings.LayerNorm"),
        "layers": [{key: affine(f"encoder.layer.{i}.{name}") for key, name in parts.items()} for i in range(LAYERS)],
    }


def tokenize(sentences: Sequence[str]) -> list[list[int]]:
    """Each sentence's token ids, cut at the length that the model was published for."""
    limit = json.loads(Path(hf_hub_download(MODEL, "sentence_bert_config.json")).read_text())["max_seq_length"]
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    # The tokenizer's own file asks for padding to 128 tokens.
    return [found.ids for found in tokenizer.encode_batch(list(sentences), padding=None, truncation=Truncation(limit))]


# The next four functions are plain JAX for one token.


def linear(affine: Affine, x: Array) -> Array:
    return x @ affine[0] + affine[1]


def layer_norm(affine: Affine, x: Array) -> Array:
    centered = x - x.mean()
    return centered * jax.lax.rsqrt(jnp.square(centered).mean() + EPSILON) * affine[0] + affine[1]


def before_attention(layer: Params, x: Array) -> tuple[Array, ...]:
    return tuple(linear(layer[name], x).reshape(HEADS, -1) for name in ("query", "key", "value"))


def after_attention(layer: Params, x: Array, heads: Array) -> Array:
    x = layer_norm(layer["merge_norm"], x + linear(layer["merge"], heads.ravel()))
    hidden = jax.nn.gelu(linear(layer["up"], x), approximate=False)
    return layer_norm(layer["down_norm"], x + linear(layer["down"], hidden))


@jax.jit
def encode(params: Params, ids: jrg.Ragged) -> Array:
    """A vector of length 1 for each row of token ids."""
    x = jrg.take(params["words"], ids, axis=0) + jrg.take(params["positions"], jrg.positions(ids), axis=0)
    x = jrg.map_elements(functools.partial(layer_norm, params["norm"]), x)
    for layer in params["layers"]:
        q, k, v = jrg.map_elements(functools.partial(before_attention, layer), x)
        x = jrg.map_elements(functools.partial(after_attention, layer), x, jrg.nn.attention(q, k, v))
    pooled = x.mean(axis=1, fill_value=1.0)
    return pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True)


def pack(rows: Sequence[list[int]], capacity: int, nrows: int) -> Iterator[list[list[int]]]:
    """Consecutive rows, as many at a time as fit in `capacity` tokens and `nrows` rows."""
    batch: list[list[int]] = []
    used = 0
    for row in rows:
        if batch and (used + len(row) > capacity or len(batch) == nrows):
            yield batch
            batch, used = [], 0
        batch.append(row)
        used += len(row)
    if batch:
        yield batch


def embed(params: Params, rows: Sequence[list[int]], *, capacity: int = 2048) -> np.ndarray:
    """The embedding of each row of token ids, in order."""
    capacity = min(capacity, sum(map(len, rows)))
    nrows = min(len(rows), capacity // min(map(len, rows)))
    results = []
    for batch in tqdm(list(pack(rows, capacity, nrows)), unit="batch", disable=None, delay=1):
        # Empty rows take no slots, and give every batch one shape.
        ids = jrg.asarray(batch + [[]] * (nrows - len(batch)), capacity=capacity)
        results.append(np.asarray(encode(params, ids))[: len(batch)])
    return np.concatenate(results)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text with one sentence a line")
    parser.add_argument("--query", default="Animals at play", help="list the sentences nearest to this one")
    parser.add_argument("--output", type=Path, help="write the embeddings to this .npy file")
    args = parser.parse_args(argv)
    try:
        lines = SENTENCES if args.file is None else args.file.read_text(encoding="utf-8").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.file}: {error}")
    sentences = [line for line in lines if line.strip()]
    if not sentences:
        parser.error(f"{args.file} holds no sentences")

    rows = tokenize([*sentences, args.query])
    found = embed(load_params(), rows)
    vectors, scores = found[:-1], found[:-1] @ found[-1]
    print(f"Embedded {len(sentences):,} sentences, {sum(map(len, rows[:-1])):,} tokens. Nearest to {args.query!r}:")
    for i in np.argsort(-scores)[:5]:
        print(f"{scores[i]:6.3f}  {sentences[i]}")
    if args.output:
        np.save(args.output, vectors)


if __name__ == "__main__":
    main()
