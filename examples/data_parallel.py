"""Train a small attention model on sentences of different lengths, with the rows spread over all devices.

On all local devices, here four made out of one CPU:

    XLA_FLAGS=--xla_force_host_platform_device_count=4 python examples/data_parallel.py

Across processes, each with its own `--process-id` from 0 on:

    python examples/data_parallel.py --coordinator 127.0.0.1:12355 --processes 2 --process-id 0

The made-up task is to tell whether a sentence holds a word from the first twentieth of the vocabulary.
"""

from __future__ import annotations

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jragged as jrg

VOCABULARY, WIDTH, HEADS = 100, 16, 2
LEARNING_RATE = 0.5

Params = dict[str, Array]


def make_data(count: int) -> dict[str, Any]:
    """The same sentences and labels in every process. Real data would come from `jrg.open_memmap`."""
    rng = np.random.default_rng(0)
    sentences = [rng.integers(0, VOCABULARY, length) for length in rng.geometric(1 / 16, count)]
    labels = np.array([(sentence < VOCABULARY // 20).any() for sentence in sentences], np.float32)
    return {"tokens": jrg.asarray(sentences), "label": labels}


def make_params() -> dict[str, np.ndarray]:
    """The same weights in every process."""
    rng = np.random.default_rng(1)
    shapes = {"embedding": (VOCABULARY, WIDTH), "qkv": (3, WIDTH, WIDTH), "out": (WIDTH,), "bias": ()}
    return {name: np.asarray(rng.normal(0, WIDTH**-0.5, shape), np.float32) for name, shape in shapes.items()}


def predict(params: Params, tokens: jrg.Ragged) -> Array:
    """One logit for each sentence of one shard. Nothing here knows about devices."""
    x = jrg.take(params["embedding"], tokens, 0)
    q, k, v = (x.with_values((x @ w).values.reshape(-1, HEADS, WIDTH // HEADS)) for w in params["qkv"])
    mixed = jrg.nn.attention(q, k, v)
    x += x.with_values(mixed.values.reshape(-1, WIDTH))
    return x.max(axis=1) @ params["out"] + params["bias"]


def loss(params: Params, batch: dict[str, Any], is_real_row: Array) -> Array:
    """The mean cross-entropy of the real rows of all shards."""
    logits = jax.vmap(predict, (None, 0))(params, batch["tokens"])
    errors = jax.nn.softplus(logits) - batch["label"] * logits
    return jnp.where(is_real_row, errors, 0).sum() / is_real_row.sum(dtype=jnp.float32)


@jax.jit
@jrg.checked
def step(params: Params, batch: dict[str, Any], is_real_row: Array) -> tuple[Params, Array]:
    """One step of gradient descent. JAX sums the shards' gradients, since the weights are replicated."""
    value, slopes = jax.value_and_grad(loss)(params, batch, is_real_row)
    return jax.tree.map(lambda weight, slope: weight - LEARNING_RATE * slope, params, slopes), value


def train(epochs: int, sentences: int = 1000, batch_size: int = 64) -> list[list[float]]:
    """The loss of every step of every epoch."""
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    params = jax.device_put(make_params(), jax.NamedSharding(mesh, jax.P()))
    data, by_rows = make_data(sentences), jax.NamedSharding(mesh, jax.P("data"))
    history = []
    for epoch in range(epochs):
        losses = []
        for batch, is_real_row in jrg.batches(data, batch_size, key=jax.random.key(epoch), device=by_rows):
            error, (params, value) = step(params, batch, is_real_row)
            error.throw()
            losses.append(float(value))
        history.append(losses)
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens; leave out for one process")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process-id", type=int, default=0)
    args = parser.parse_args()
    if args.coordinator:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )
    history = train(args.epochs)
    if jax.process_index() == 0:
        print(f"{jax.device_count()} devices in {jax.process_count()} processes")
        for epoch, losses in enumerate(history):
            print(f"epoch {epoch}: loss {np.mean(losses):.4f}")


if __name__ == "__main__":
    main()
