"""A ranking model over jagged user features, whose step touches only the table rows that its batch uses.

    pip install ".[examples]"
    python examples/recommender.py --items 1000000

Each user has some tags, a history of items with their ages, and a slate of items on offer, of which they clicked the
first. All three differ in length from user to user. The users are made up: each has a new interest in every session,
so the model does well only if it learns to attend to the recent part of a history.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

import jragged as jrg

DIM, HEADS, AGES, RATE = 32, 2, 16, 0.1
TOPICS, POPULAR = 20, 2000  # The made-up users choose among this many of the items.

Params = dict[str, Array]
Users = dict[str, jrg.Ragged]
IDS = ("tags", "history", "slate")
"""The features that name rows of the table. The first rows are the tags', and the others the items'."""


def make_users(count: int, items: int, seed: int = 0) -> Users:
    rng = np.random.default_rng(seed)
    catalogue = TOPICS + np.random.default_rng(0).choice(items, (TOPICS, POPULAR // TOPICS), replace=False)
    users: dict[str, list[np.ndarray]] = {name: [] for name in (*IDS, "seconds")}
    for _ in range(count):
        topics = rng.integers(TOPICS, size=rng.integers(1, 7))  # One for each session, the latest first.
        session = np.repeat(np.arange(len(topics)), rng.poisson(6, len(topics)))
        users["tags"].append(rng.permutation(topics)[: rng.integers(4)])
        users["history"].append(catalogue[topics[session], rng.integers(catalogue.shape[1], size=len(session))])
        users["seconds"].append((session * 86400 + rng.exponential(300, len(session))).astype(np.float32))
        users["slate"].append(
            np.append(rng.choice(catalogue[topics[0]]), rng.choice(catalogue.ravel(), rng.integers(4, 16)))
        )
    return {name: jrg.asarray(rows) for name, rows in users.items()}


def initial(key: Array, items: int) -> Params:
    shapes = {"table": (TOPICS + items, DIM), "query": (DIM,), "keys": (DIM, DIM), "bias": (HEADS, AGES)}
    keys = jax.random.split(key, len(shapes))
    return {name: 0.1 * jax.random.normal(key, shape) for key, (name, shape) in zip(keys, shapes.items(), strict=True)}


def age_bucket(seconds: Array) -> Array:
    return jnp.minimum(jnp.log1p(seconds).astype(jnp.int32), AGES - 1)


def scores(params: Params, users: Users) -> jrg.Ragged:
    """A score for each item of each slate."""
    profile = jrg.nn.embedding_bag(params["table"], users["tags"], mode="mean")
    history, ages = jrg.take(params["table"], users["history"], axis=0), jrg.map_elements(age_bucket, users["seconds"])

    def time_bias(score: Array, row: Array, head: Array, _: Array, j: Array) -> Array:
        return score + params["bias"][head, ages.values[ages.offsets[row] + j]]

    query = jrg.asarray((profile + params["query"]).reshape(-1, 1, HEADS, DIM // HEADS))
    keys, values = jrg.map_elements(lambda x: ((x @ params["keys"]).reshape(HEADS, -1), x.reshape(HEADS, -1)), history)
    interest = jrg.nn.attention(query, keys, values, score_mod=time_bias).values.reshape(-1, DIM)
    return (jrg.take(params["table"], users["slate"], axis=0) * (profile + interest)[:, None]).sum(axis=-1)


def loss(params: Params, users: Users) -> Array:
    """The cross-entropy of the click within its slate. Rows that only fill a batch have no slate, and add nothing."""
    return -jrg.log_softmax(scores(params, users))[:, :1].mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
@jrg.checked
def step(params: Params, squares: Params, users: Users) -> Any:
    """One step of Adagrad. The model runs on a small table of the batch's distinct ids, so no gradient is larger."""
    ids = jnp.concatenate([users[name].values for name in IDS])
    used, places = jnp.unique(ids, size=len(ids), return_inverse=True, fill_value=len(params["table"]))
    parts = jnp.split(places, np.cumsum([users[name].capacity for name in IDS[:-1]]))
    users = users | {name: users[name].with_values(part) for name, part in zip(IDS, parts, strict=True)}
    value, gradients = jax.value_and_grad(loss)(params | {"table": params["table"].at[used].get(mode="fill")}, users)
    # Ids from spare slots are among the used ones, but get a zero gradient, which changes nothing.
    for name, gradient in gradients.items():
        rows = used if name == "table" else slice(None)
        squares = squares | {name: squares[name].at[rows].add(gradient**2, mode="drop")}
        change = -RATE * gradient / (jnp.sqrt(squares[name][rows]) + 1e-10)
        params = params | {name: params[name].at[rows].add(change, mode="drop")}
    return params, squares, value


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--items", type=int, default=100_000, help="rows of the table")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args(argv)
    if args.items < POPULAR or args.steps < 1:
        parser.error(f"--items must be at least {POPULAR}, and --steps at least 1")

    start, order = jax.random.split(jax.random.key(0))
    params, users = initial(start, args.items), make_users(20_000, args.items)
    squares, fastest = jax.tree.map(jnp.zeros_like, params), np.inf
    epochs = (jrg.batches(users, 256, key=jax.random.fold_in(order, i), filler="empty") for i in itertools.count())
    batches = itertools.islice(itertools.chain.from_iterable(epochs), args.steps)
    for batch, _ in (progress := tqdm(batches, total=args.steps, unit="step", disable=None)):
        began = time.perf_counter()
        error, (params, squares, value) = step(params, squares, batch)
        error.throw()
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
        fastest = min(fastest, time.perf_counter() - began)

    new = make_users(2000, args.items, seed=1)
    hits, chance = (jax.jit(scores)(params, new).argmax(axis=1) == 0).mean(), (1 / new["slate"].lengths).mean()
    print(f"The click ranks first for {hits:.1%} of new users; chance is {chance:.1%}.")
    print(f"The fastest step took {fastest * 1e3:.1f} ms, with a table of {len(params['table']):,} rows.")


if __name__ == "__main__":
    main()
