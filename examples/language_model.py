"""Fine-tune distilgpt2 on packed text, and generate from prompts of different lengths, with Flax NNX.

    pip install ".[examples]"
    python examples/language_model.py
    python examples/language_model.py book.txt --steps 200 --prompt "It was" --prompt "The captain said that"

The model (350 MB) is downloaded from Hugging Face on first use. The default text is Python's own reference manual.
Training and decoding each compile once, whatever the lengths.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import jragged as jrg

MODEL = "distilbert/distilgpt2"
WORDS, POSITIONS, WIDTH, HEADS, LAYERS, DROPOUT = 50257, 1024, 768, 12, 6, 0.1
END = WORDS - 1
PROMPTS = ["A class", "The value of an expression is", "When a function is called with too many arguments, Python"]

Attend = Callable[[int, jrg.Ragged, jrg.Ragged, jrg.Ragged], jrg.Ragged]
"""The attention of the block with this number, on its queries, keys and values."""


class Block(nnx.Module):
    """The two halves of a block, around its attention. Both are ordinary Flax code for `[tokens, WIDTH]`."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.ln_1, self.ln_2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn = nnx.Dict(c_attn=nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs), c_proj=nnx.Linear(WIDTH, WIDTH, rngs=rngs))
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), c_proj=nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        )

    def before(self, x: Array) -> list[Array]:
        parts = jnp.split(self.attn["c_attn"](self.ln_1(x)), 3, axis=1)
        return [part.reshape(-1, HEADS, WIDTH // HEADS) for part in parts]

    def after(self, dropout: Callable[[Array], Array], x: Array, heads: Array) -> Array:
        x += dropout(self.attn["c_proj"](heads.reshape(x.shape)))
        return x + dropout(self.mlp["c_proj"](nnx.gelu(self.mlp["c_fc"](self.ln_2(x)))))


class GPT2(nnx.Module):
    """The attributes have the names that the published weights use."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.wte, self.wpe = nnx.Embed(WORDS, WIDTH, rngs=rngs), nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.h = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.ln_f = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, ids: jrg.Ragged, positions: jrg.Ragged, attend: Attend, rngs: nnx.Rngs | None = None) -> Any:
        """The last hidden state of each token. With `rngs`, dropout is on."""
        dropout = nnx.Dropout(DROPOUT, deterministic=rngs is None, rngs=rngs)
        x = jrg.map_flat(self.embed, dropout, ids, positions)
        for i, block in enumerate(self.h):
            heads = attend(i, *jrg.map_flat(block.before, x))
            x = jrg.map_flat(block.after, dropout, x, heads)
        return jrg.map_flat(self.ln_f, x)

    def embed(self, dropout: Callable[[Array], Array], ids: Array, positions: Array) -> Array:
        return dropout(self.wte(ids) + self.wpe(positions))

    def logits(self, hidden: Array) -> Array:
        return jnp.einsum("td,wd->tw", hidden, self.wte.embedding[...])


def load_model() -> GPT2:
    file = load_file(hf_hub_download(MODEL, "model.safetensors"))
    model = nnx.eval_shape(lambda: GPT2(nnx.Rngs(0)))
    for (*layer, kind), variable in nnx.to_flat_state(nnx.state(model)):
        name = ".".join(map(str, ["transformer", *layer, "bias" if kind == "bias" else "weight"]))
        variable.set_value(jnp.asarray(file[name]))
    return model


def hidden_states(model: GPT2, ids: jrg.Ragged, rngs: nnx.Rngs | None = None) -> jrg.Ragged:
    """For whole rows, with no cache."""

    def attend(_: int, *qkv: jrg.Ragged) -> jrg.Ragged:
        rate, key = (0.0, None) if rngs is None else (DROPOUT, rngs.dropout())
        return jrg.nn.attention(*qkv, is_causal=True, dropout_rate=rate, key=key)

    return model(ids, jrg.positions(ids), attend, rngs)


# Training


def loss(model: GPT2, batch: jrg.Ragged, key: Array | None) -> Array:
    """The mean surprise at each next token. With a key, dropout is on."""

    def mean_surprise(hidden: Array, following: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.logits(hidden), following).mean()

    hidden = hidden_states(model, batch["id"], None if key is None else nnx.Rngs(key))
    return jrg.map_flat(mean_surprise, hidden, batch["next"])


def training_step(loss: Callable[..., Array], optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    """`step((model, optimizer's state), batch, key)` gives the failed checks, and the new state with the loss."""

    def step(state: Any, batch: Any, key: Array) -> Any:
        model, moments = state
        value, gradient = jax.value_and_grad(loss)(model, batch, key)
        updates, moments = optimizer.update(gradient, moments, model)
        return (optax.apply_updates(model, updates), moments), value

    return jax.jit(jrg.checked(step), donate_argnums=0)


def examples_of(rows: Sequence[list[int]]) -> jrg.Ragged:
    """Each token of each row but the last, with the one that follows it."""
    return jrg.zip({"id": jrg.asarray([row[:-1] for row in rows]), "next": jrg.asarray([row[1:] for row in rows])})


def fine_tune(
    model: GPT2, rows: Sequence[list[int]], key: Array, *, steps: int, capacity: int
) -> tuple[GPT2, list[float]]:
    """The model after `steps` batches of `capacity` tokens, and the loss of each. The given model is used up."""
    optimizer, data, (order, dropout) = optax.adamw(5e-5), examples_of(rows), jax.random.split(key)
    step, state, losses = training_step(loss, optimizer), (model, optimizer.init(model)), []
    epochs = (jrg.batches(data, capacity=capacity, key=jax.random.fold_in(order, i)) for i in itertools.count())
    progress = tqdm(
        itertools.islice(itertools.chain.from_iterable(epochs), steps), total=steps, unit="step", disable=None
    )
    for i, (batch, _) in enumerate(progress):
        error, (state, value) = step(state, batch, jax.random.fold_in(dropout, i))
        error.throw()
        losses.append(float(value))
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    return state[0], losses


# Generating


def sample(keys: Array, logits: Array, top_p: float) -> Array:
    """A token for each row, from the likeliest ones whose probabilities reach `top_p`. With 0 that is the likeliest."""
    if top_p == 0:
        return logits.argmax(axis=1)
    rows = jrg.asarray(logits)
    ranked = jrg.sort(rows, descending=True)
    weights = jrg.softmax(ranked)
    least = jrg.where(jrg.cumsum(weights, axis=1) - weights < top_p, ranked, jnp.inf).min(axis=1, keepdims=True)
    return jrg.random.categorical(keys, jrg.where(rows >= least, rows, -jnp.inf))


def _decode(model: GPT2, caches: Any, ids: jrg.Ragged, is_new: Array, requests: Array, key: Array, top_p: float) -> Any:
    caches = [cache.clear(is_new) for cache in caches]

    def attend(i: int, q: jrg.Ragged, k: jrg.Ragged, v: jrg.Ragged) -> jrg.Ragged:
        caches[i] = caches[i].append(k, v)
        return caches[i].attend(q)

    hidden = model(ids, jrg.positions(ids) + caches[0].lengths[:, None], attend)
    # A key follows from the request and the position, so a text does not depend on which others run beside it.
    keys = jax.vmap(lambda i, n: jax.random.fold_in(jax.random.fold_in(key, i), n))(requests, caches[0].lengths)
    return caches, sample(keys, model.logits(hidden[:, -1:].sum(axis=1)), top_p)


@functools.partial(jax.jit, static_argnames="top_p", donate_argnums=1)
def decoding_step(*operands: Any, top_p: float) -> Any:
    """Empty the rows that are new, feed each row any number of tokens, and draw the one that follows."""
    return jrg.checked(functools.partial(_decode, top_p=top_p))(*operands)


@dataclasses.dataclass
class Request:
    number: int
    tokens: list[int]
    limit: int  # The length at which it ends.
    fed: int = 0  # How many of its tokens are in the cache.


def _shares(running: Sequence[Request | None], capacity: int) -> Iterator[list[int]]:
    """What each row feeds in this step: one token, and as much more of its prompt as there is room for."""
    spare = capacity - sum(request is not None for request in running)
    for request in running:
        tokens = [] if request is None else request.tokens[request.fed : request.fed + 1 + spare]
        spare -= len(tokens[1:])
        yield tokens


def generate(
    model: GPT2, prompts: Sequence[list[int]], counts: Sequence[int], key: Array, *, top_p: float, nrows: int = 16
) -> list[list[int]]:
    """Up to `counts[i]` tokens after prompt `i`. When a row finishes, the next waiting prompt takes its place."""
    requests = [Request(i, [*p], len(p) + n) for i, (p, n) in enumerate(zip(prompts, counts, strict=True))]
    waiting, nrows = collections.deque(r for r in requests if len(r.tokens) < r.limit), min(nrows, len(requests))
    room = sum(sorted(request.limit for request in requests)[-nrows:])
    caches = [jrg.nn.KVCache.empty(nrows, room, HEADS, WIDTH // HEADS) for _ in range(LAYERS)]
    running: list[Request | None] = [None] * nrows
    while waiting or any(running):
        running = [request or (waiting.popleft() if waiting else None) for request in running]
        shares = list(_shares(running, 2 * nrows))
        ids = jrg.asarray(shares, dtype=jnp.int32, capacity=2 * nrows)
        is_new, numbers = (
            jnp.array([not (r and r.fed) for r in running]),
            jnp.array([r.number if r else 0 for r in running]),
        )
        error, (caches, drawn) = decoding_step(model, caches, ids, is_new, numbers, key, top_p=top_p)
        error.throw()
        for row, (request, share, token) in enumerate(zip(running, shares, drawn.tolist(), strict=True)):
            if request is None:
                continue
            request.fed += len(share)
            if request.fed == len(request.tokens):
                request.tokens.append(token)
                if token == END or len(request.tokens) == request.limit:
                    running[row] = None
    return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]


def load_tokenizer() -> Any:
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text, with an empty line after each paragraph")
    parser.add_argument("--steps", type=int, default=20, help="training steps")
    parser.add_argument("--capacity", type=int, default=512, help="tokens in a training batch")
    parser.add_argument("--prompt", action="append", help="a text to continue; may be given many times")
    parser.add_argument("--tokens", type=int, default=32, help="the most tokens to add to each prompt")
    parser.add_argument("--top-p", type=float, default=0.9, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if min(args.steps, args.tokens, args.capacity - 1) < 0 or not 0 <= args.top_p <= 1:
        parser.error("--steps and --tokens must be at least 0, --capacity at least 1, and --top-p between 0 and 1")
    try:
        text = "\n\n".join(topics.values()) if args.file is None else args.file.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.file}: {error}")
    paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()]
    if not paragraphs:
        parser.error(f"{args.file} holds no text")

    tokenizer, size, texts = load_tokenizer(), min(args.capacity, POSITIONS), args.prompt or PROMPTS
    prompts = [found.ids or [END] for found in tokenizer.encode_batch(texts)]
    if max(map(len, prompts)) + args.tokens > POSITIONS:
        parser.error(f"a prompt and its --tokens must fit in the model's {POSITIONS} positions")
    whole = [[*found.ids, END] for found in tokenizer.encode_batch(paragraphs)]
    rows = [row[start : start + size + 1] for row in whole for start in range(0, len(row) - 1, size)]
    training, sampling = jax.random.split(jax.random.key(args.seed))
    model, losses = fine_tune(load_model(), rows, training, steps=args.steps, capacity=args.capacity)
    if losses:
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps.")
    start = time.perf_counter()
    found = generate(model, prompts, [args.tokens] * len(prompts), sampling, top_p=args.top_p)
    print(f"Generated {sum(map(len, found))} tokens in {time.perf_counter() - start:.1f} s, with the compilation.")
    for prompt, tokens in zip(texts, found, strict=True):
        print(f"\n{prompt}{tokenizer.decode([token for token in tokens if token != END])}")


if __name__ == "__main__":
    main()
