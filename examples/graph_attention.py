"""A graph attention network (Veličković et al., 2018) that classifies nodes, trained with Optax.

    pip install ".[examples]"
    python examples/graph_attention.py
    python examples/graph_attention.py cora.parquet --seeds 5

The Parquet file has a row for each node, with the columns `neighbors` (a list of row numbers), `words` (a list of
feature ids), `label` (a class from 0) and `split` ("train", "val", "test", or anything else for unused nodes). Without
a file, a small graph is generated.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
from jax import Array
from tqdm import trange

import jragged as jrg

HEADS, WIDTH, DROPOUT = 8, 8, 0.6
SPLITS = ("train", "val", "test")
OPTIMIZER = optax.chain(optax.add_decayed_weights(5e-4), optax.adam(5e-3))

Params = dict[str, Any]


class Graph(NamedTuple):
    neighbors: jrg.Ragged  # Each node's row includes the node itself.
    words: jrg.Ragged
    labels: Array
    masks: dict[str, Array]


def generate(nodes: int = 600, classes: int = 4, vocabulary: int = 200) -> pa.Table:
    """A graph whose edges mostly join nodes of one class, and whose words only hint at it."""
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=nodes)
    edges = np.triu(rng.random((nodes, nodes)) < np.where(labels[:, None] == labels, 0.03, 0.002), 1)
    uses = rng.random((nodes, vocabulary)) < np.where(labels[:, None] == np.arange(vocabulary) % classes, 0.09, 0.04)
    return pa.table(
        {
            "neighbors": [np.flatnonzero(row) for row in edges | edges.T],
            "words": [np.flatnonzero(row) for row in uses],
            "label": labels,
            "split": rng.choice(SPLITS, nodes, p=[0.2, 0.3, 0.5]),
        }
    )


def to_graph(table: pa.Table) -> Graph:
    if missing := {"neighbors", "words", "label", "split"} - set(table.column_names):
        raise ValueError(f"the columns {sorted(missing)} are missing")
    masks = {name: jnp.asarray(table["split"].to_numpy() == name) for name in SPLITS}
    if empty := [name for name, mask in masks.items() if not mask.any()]:
        raise ValueError(f"no node is in the splits {empty}")
    neighbors = jrg.from_arrow(table["neighbors"])
    with_loops = jrg.append(neighbors, jnp.arange(neighbors.nrows))
    return Graph(with_loops, jrg.from_arrow(table["words"]), jnp.asarray(table["label"].to_numpy()), masks)


def initialize(seed: int, graph: Graph) -> Params:
    rng = np.random.default_rng(seed)

    def glorot(*shape: int) -> Array:
        return jnp.asarray(rng.uniform(-1, 1, shape) * np.sqrt(6 / (shape[0] + shape[-1])), jnp.float32)

    def layer(inputs: int, heads: int, width: int) -> Params:
        own, other = (glorot(width, heads, 1)[..., 0].T for _ in range(2))
        return {"w": glorot(inputs, heads, width), "own": own, "other": other, "bias": jnp.zeros((heads, width))}

    vocabulary, classes = int(graph.words.max()) + 1, int(graph.labels.max()) + 1
    return {"first": layer(vocabulary, HEADS, WIDTH), "second": layer(HEADS * WIDTH, 1, classes)}


def dropout(key: Array | None, x: Any) -> Any:
    """Dropout on a dense or a ragged array. With no key there is none."""
    if key is None:
        return x
    if isinstance(x, jrg.Ragged):
        return jrg.random.dropout(key, x, DROPOUT)
    return x * jax.random.bernoulli(key, 1 - DROPOUT, x.shape) / (1 - DROPOUT)


def attend(layer: Params, h: Array, neighbors: jrg.Ragged, keys: Sequence[Array | None]) -> Array:
    """Each node's mean of its neighbours' `h[node, head, :]`, under learned weights."""
    own, other = (jnp.einsum("nhd,hd->nh", h, layer[name]) for name in ("own", "other"))
    scores = own[:, None] + jrg.take(other, neighbors, axis=0)  # (nodes, None, heads)
    weights = dropout(keys[0], jrg.softmax(jrg.maximum(scores, 0.2 * scores), axis=1))
    messages = jrg.take(dropout(keys[1], h), neighbors, axis=0)  # (nodes, None, heads, width)
    return (weights[..., None] * messages).sum(axis=1) + layer["bias"][None]


def predict(params: Params, graph: Graph, key: Array | None = None) -> Array:
    """Each node's logits. A key turns dropout on."""
    keys = [None] * 6 if key is None else list(jax.random.split(key, 6))
    table = params["first"]["w"].reshape(-1, HEADS * WIDTH)
    # The mean of a node's word vectors is its normalised bag of words times the matrix.
    kept = dropout(keys[0], jrg.ones_like(graph.words, dtype=jnp.float32))
    h = jrg.nn.embedding_bag(table, graph.words, weights=kept, mode="mean").reshape(-1, HEADS, WIDTH)
    h = jax.nn.elu(attend(params["first"], h, graph.neighbors, keys[1:3])).reshape(-1, HEADS * WIDTH)
    h = jnp.einsum("ni,ihd->nhd", dropout(keys[3], h), params["second"]["w"])
    return attend(params["second"], h, graph.neighbors, keys[4:6])[:, 0]


def loss_on(split: str, logits: Array, graph: Graph) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, graph.labels).mean(where=graph.masks[split])


@jax.jit
@jrg.checked
def step(params: Params, state: Any, graph: Graph, key: Array) -> tuple[Any, ...]:
    """One epoch, then the validation loss and each split's accuracy."""
    key, noise = jax.random.split(key)
    gradients = jax.grad(lambda params: loss_on("train", predict(params, graph, noise), graph))(params)
    updates, state = OPTIMIZER.update(gradients, state, params)
    params = optax.apply_updates(params, updates)
    logits = predict(params, graph)
    accuracy = {name: (logits.argmax(1) == graph.labels).mean(where=mask) for name, mask in graph.masks.items()}
    return params, state, key, loss_on("val", logits, graph), accuracy


def train(graph: Graph, seed: int, *, epochs: int, patience: int) -> tuple[int, dict[str, float]]:
    """The epoch with the least validation loss, and the accuracies there."""
    params, key = initialize(seed, graph), jax.random.key(seed)
    state = OPTIMIZER.init(params)
    least, best, result = np.inf, 0, {}
    with trange(1, epochs + 1, desc=f"seed {seed}", unit="epoch", leave=False, disable=None) as progress:
        for epoch in progress:
            error, (params, state, key, loss, accuracy) = step(params, state, graph, key)
            error.throw()
            if float(loss) < least:
                least, best, result = float(loss), epoch, {name: float(share) for name, share in accuracy.items()}
                progress.set_postfix(validation=f"{result['val']:.1%}", refresh=False)
            elif epoch - best >= patience:
                break
    return best, result


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", help="a Parquet file of nodes")
    parser.add_argument("--seeds", type=int, default=1, help="how many times to train")
    parser.add_argument("--epochs", type=int, default=1000, help="the most epochs a seed")
    parser.add_argument("--patience", type=int, default=100, help="stop after so many epochs with no lower val loss")
    args = parser.parse_args(argv)
    if min(args.seeds, args.epochs, args.patience) < 1:
        parser.error("--seeds, --epochs and --patience must be at least 1")
    try:
        graph = to_graph(generate() if args.file is None else pq.read_table(args.file))
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"cannot use {args.file}: {error}")

    degrees = np.asarray(graph.neighbors.lengths) - 1
    print(f"{len(degrees):,} nodes with {degrees.min()} to {degrees.max()} neighbours, {degrees.mean():.1f} on average")
    scores = []
    for seed in range(args.seeds):
        epoch, accuracy = train(graph, seed, epochs=args.epochs, patience=args.patience)
        print(f"seed {seed}: best at epoch {epoch}, validation {accuracy['val']:.1%}, test {accuracy['test']:.1%}")
        scores.append(accuracy["test"])
    print(f"test accuracy: {np.mean(scores):.1%}" + (f" ± {100 * np.std(scores):.1f}" if args.seeds > 1 else ""))


if __name__ == "__main__":
    main()
