"""Train a small transformer with a mixture of experts on sentences of different lengths, on many devices.

On all local devices, here four made out of one CPU:

    XLA_FLAGS=--xla_force_host_platform_device_count=4 python examples/data_parallel.py --parallelism expert

Across processes, each with its own `--process-id` from 0 on:

    python examples/data_parallel.py --coordinator 127.0.0.1:12355 --processes 2 --process-id 0

With `--checkpoints FOLDER`, a run that was stopped goes on from its last checkpoint, in the middle of an epoch.

| `--parallelism` | Each device holds |
|---|---|
| `data` | some of the sentences, and all the weights |
| `fsdp` | some of the sentences, and a part of each weight, which is gathered when it is needed |
| `tensor` | all the sentences, and some of the heads and of the hidden features |
| `expert` | some of the sentences, and some of the experts, to which the other devices send their tokens |

The made-up task is to predict the next word of sentences that mostly count upwards.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec as P
from tqdm import tqdm

import jragged as jrg

PARALLELISMS = ("data", "fsdp", "tensor", "expert")
OPTIMISER = optax.adam(3e-3)

Params = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Config:
    """All that is static about a step. `tokens` is the budget of one batch, over all devices."""

    parallelism: str = "data"
    micro_batches: int = 2
    tokens: int = 2048
    max_length: int = 32
    vocabulary: int = 64
    width: int = 32
    heads: int = 4
    head_size: int = 16
    experts: int = 4
    hidden: int = 128


class State(NamedTuple):
    """The arrays that a step updates."""

    params: Params
    moments: optax.OptState


class Progress(NamedTuple):
    """What else a run needs in order to resume. `capacity` is the slots of the experts on one device."""

    step: int
    epoch: int
    batch: int
    capacity: int


def make_data(config: Config, count: int) -> jrg.Ragged:
    """The same sentences in every process. Real data would come from `jrg.open_memmap`."""
    rng = np.random.default_rng(0)
    lengths = np.minimum(1 + rng.geometric(1 / 12, count), config.max_length)
    strides = rng.choice([1, 2, 7], lengths.sum(), p=[0.8, 0.15, 0.05])
    return jrg.from_lengths((np.cumsum(strides) % config.vocabulary).astype(np.int32), lengths)


def make_mesh(config: Config, devices: list[jax.Device]) -> Mesh:
    """The rows are divided along the axis "data", and the features along "model"."""
    shape = (1, len(devices)) if config.parallelism == "tensor" else (len(devices), 1)
    return Mesh(np.reshape(devices, shape), ("data", "model"), axis_types=(AxisType.Auto, AxisType.Auto))


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    attended = config.heads * config.head_size
    return {
        "words": (config.vocabulary, config.width),
        "positions": (config.max_length, config.width),
        "query": (config.width, attended),
        "key": (config.width, attended),
        "value": (config.width, attended),
        "mix": (attended, config.width),
        "router": (config.width, config.experts),
        "up": (config.experts, config.width, config.hidden),
        "down": (config.experts, config.hidden, config.width),
        "logits": (config.width, config.vocabulary),
    }


def weight_spec(config: Config, name: str) -> P:
    """How a weight is sharded. The kinds of parallelism differ only here, in the mesh, and in `run_experts`."""
    if config.parallelism == "fsdp":
        return P(None, "data") if name in ("up", "down") else P("data")
    if config.parallelism == "expert" and name in ("up", "down"):
        return P("data")
    if config.parallelism == "tensor":
        by_columns = dict.fromkeys(["words", "positions", "query", "key", "value", "logits"], P(None, "model"))
        return (by_columns | {"mix": P("model"), "up": P(None, None, "model"), "down": P(None, "model")}).get(name, P())
    return P()


def initial_state(config: Config) -> State:
    shapes = weight_shapes(config)
    keys = jax.random.split(jax.random.key(1), len(shapes))
    params = {
        name: jax.random.normal(key, shape) * shape[-2] ** -0.5
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    return State(params, OPTIMISER.init(params))


def state_shardings(config: Config, mesh: Mesh | AbstractMesh) -> State:
    """Adam's moments are sharded like their weights."""

    def one(path: Any, _: Any) -> NamedSharding:
        name = getattr(path[-1], "key", None)
        return NamedSharding(mesh, P() if name is None else weight_spec(config, name))

    return jax.tree.map_with_path(one, jax.eval_shape(functools.partial(initial_state, config)))


def normalised(x: jrg.Ragged) -> jrg.Ragged:
    return x / jrg.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)


def attend(config: Config, params: Params, x: jrg.Ragged) -> jrg.Ragged:
    q, k, v = ((x @ params[name]).reshape(config.heads, -1) for name in ("query", "key", "value"))
    return jrg.nn.attention(q, k, v, is_causal=True, max_length=config.max_length).reshape(-1) @ params["mix"]


def feed_forward(routed: jrg.Ragged, up: Array, down: Array) -> jrg.Ragged:
    """Each row holds the tokens of one expert, and is multiplied by that expert's matrices."""
    return jrg.maximum(routed @ up, 0) @ down


def run_experts(config: Config, capacity: int, params: Params, routed: jrg.Ragged) -> jrg.Ragged:
    """`feed_forward` for a stack, on the devices that hold the experts."""
    if config.parallelism != "expert":
        return feed_forward(routed, params["up"], params["down"])

    @functools.partial(jax.shard_map, in_specs=P("data"), out_specs=P("data"))
    def on_each_device(local: jrg.Ragged, up: Array, down: Array) -> jrg.Ragged:
        [rows] = jrg.unstack(local)
        arrived = jrg.all_to_all(rows, "data", capacity=capacity)
        # There is now a row for each sender and expert. Those of one expert are put together, and then apart again.
        order = np.arange(config.experts).reshape(-1, len(up)).T.ravel()
        together = jrg.take(arrived, order, axis=0)
        by_expert = jrg.from_lengths(together.values, together.lengths.reshape(len(up), -1).sum(axis=1))
        results = together.with_values(feed_forward(by_expert, up, down).values)
        return jrg.stack([jrg.all_to_all(jrg.take(results, np.argsort(order), axis=0), "data", capacity=rows.capacity)])

    return on_each_device(routed, params["up"], params["down"])


def mixture(config: Config, capacity: int, params: Params, x: jrg.Ragged) -> jrg.Ragged:
    """Each token goes to the expert that the router scores highest. No token is dropped."""
    scores = jrg.softmax(x @ params["router"], axis=-1)

    def route(x: jrg.Ragged, choices: jrg.Ragged) -> jrg.Ragged:
        slots = jnp.arange(x.capacity)
        experts = jnp.where(slots < x.offsets[-1], choices.values, config.experts)  # Spare slots go to none.
        return jrg.from_segment_ids({"token": x.values, "slot": slots}, experts, config.experts)

    def restore(x: jrg.Ragged, slots: jrg.Ragged, results: jrg.Ragged) -> jrg.Ragged:
        targets = jnp.where(jnp.arange(x.capacity) < slots.offsets[-1], slots.values, x.capacity)
        return x.with_values(jnp.zeros_like(x.values).at[targets].add(results.values, mode="drop"))

    routed = jax.vmap(route)(x, scores.argmax(axis=-1))
    results = run_experts(config, capacity, params, routed["token"])
    return jax.vmap(restore)(x, routed["slot"], results) * scores.max(axis=-1, keepdims=True)


def total_loss(config: Config, capacity: int, params: Params, sentences: jrg.Ragged) -> Array:
    """The summed cross-entropy of a stack of sentences. Filler rows are empty, and add nothing."""
    given, wanted = sentences[:, :, :-1], sentences[:, :, 1:]
    x = jrg.take(params["words"], given, axis=0) + jrg.take(params["positions"], jrg.positions(given, -1), axis=0)
    x += attend(config, params, normalised(x))
    x += mixture(config, capacity, params, normalised(x))
    logits = normalised(x) @ params["logits"]
    is_wanted = wanted[..., None] == jnp.arange(config.vocabulary)
    return (logits.logsumexp(axis=-1) - jrg.where(is_wanted, logits, 0).sum(axis=-1)).sum()


def share(config: Config, slots: int, count: int) -> int:
    """A capacity that is always enough when `jrg.shard` cuts so many slots into `count` members."""
    return slots if count == 1 else slots // count + config.max_length


def gradients(config: Config, capacity: int, params: Params, batch: jrg.Ragged) -> tuple[Array, Params]:
    """The mean loss of a word and its gradient, added up over micro-batches. Each device cuts its own shard."""
    slots = share(config, batch.capacity, config.micro_batches)
    cut = jax.vmap(lambda rows: jrg.shard(rows, config.micro_batches, capacity=slots)[0], out_axes=1)

    def add(totals: Any, micro_batch: jrg.Ragged) -> tuple[Any, None]:
        own = jax.value_and_grad(functools.partial(total_loss, config, capacity))(params, micro_batch)
        return jax.tree.map(jnp.add, totals, own), None

    totals, _ = jax.lax.scan(add, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)), cut(batch))
    words = jnp.maximum(batch.lengths - 1, 0).sum()
    return jax.tree.map(lambda total: total / words, totals)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def step(config: Config, capacity: int, state: State, batch: jrg.Ragged) -> tuple[jrg.CheckResult, State, Array]:
    """One step of Adam. After a failed check the state stays as it was."""
    error, (loss, slopes) = jrg.checked(functools.partial(gradients, config, capacity))(state.params, batch)
    updates, moments = OPTIMISER.update(slopes, state.moments)
    updated = State(optax.apply_updates(state.params, updates), moments)
    state = jax.tree.map(functools.partial(jnp.where, error.failed), state, updated)
    shardings = state_shardings(config, jax.sharding.get_abstract_mesh())
    return error, jax.lax.with_sharding_constraint(state, shardings), loss


def sharded(config: Config, mesh: Mesh, batch: jrg.Ragged, is_real_row: Array) -> jrg.Ragged:
    """Every process reads the whole batch, so a batch has the same rows on any number of devices."""
    count = mesh.shape["data"]
    nrows = min(2 * math.ceil(batch.nrows / count), batch.nrows)  # Twice the mean is ample for shuffled rows.
    capacity = share(config, batch.capacity, count)
    real = batch[: np.count_nonzero(np.asarray(is_real_row))]
    return jrg.shard(real, NamedSharding(mesh, P("data")), capacity=capacity, nrows=nrows)[0]


def save(manager: ocp.CheckpointManager, state: State, now: Progress) -> None:
    """Orbax writes in the background, and only every few steps."""
    parts = ocp.args.Composite(state=ocp.args.StandardSave(state), progress=ocp.args.JsonSave(now._asdict()))
    manager.save(now.step, args=parts)


def restored(manager: ocp.CheckpointManager, state: State) -> tuple[State, Progress]:
    """The last checkpoint, sharded like `state`."""
    parts = ocp.args.Composite(state=ocp.args.StandardRestore(state), progress=ocp.args.JsonRestore())
    found = manager.restore(manager.latest_step(), args=parts)
    return found["state"], Progress(**found["progress"])


def train(
    config: Config,
    devices: list[jax.Device],
    *,
    epochs: int,
    sentences: int = 4000,
    capacity: int | None = None,
    checkpoints: Path | None = None,
    save_every: int = 10,
) -> Iterator[tuple[Progress, float]]:
    """The progress and the loss after each step."""
    mesh, data = make_mesh(config, devices), make_data(config, sentences)
    state = jax.jit(functools.partial(initial_state, config), out_shardings=state_shardings(config, mesh))()
    if capacity is None:  # The experts start with room for evenly routed tokens.
        capacity = config.tokens // (mesh.shape["data"] * config.micro_batches)
    now = Progress(step=0, epoch=0, batch=0, capacity=capacity)
    with contextlib.ExitStack() as stack:
        manager = None
        if checkpoints is not None:
            options = ocp.CheckpointManagerOptions(save_interval_steps=save_every, max_to_keep=2)
            manager = stack.enter_context(ocp.CheckpointManager(checkpoints.resolve(), options=options))
            if manager.latest_step() is not None:
                state, now = restored(manager, state)

        while now.epoch < epochs:
            for pair in jrg.batches(data, capacity=config.tokens, key=jax.random.key(now.epoch), start=now.batch):
                batch = sharded(config, mesh, *pair)
                while True:
                    with jax.set_mesh(mesh):
                        error, state, loss = step(config, now.capacity, state, batch)
                    if error.needed_capacity is None:
                        break
                    # The update was skipped. Leave some slack, since each new capacity is a new compilation.
                    now = now._replace(capacity=math.ceil(1.5 * error.needed_capacity))
                error.throw()
                now = now._replace(step=now.step + 1, batch=now.batch + 1)
                if manager is not None:
                    save(manager, state, now)
                yield now, float(loss)
            now = now._replace(epoch=now.epoch + 1, batch=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parallelism", choices=PARALLELISMS, default="data")
    parser.add_argument("--micro-batches", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="where to save, and to resume from")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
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
    count = jax.device_count()
    if count not in (1, 2, 4) and args.parallelism != "data":
        parser.error(f"this small model can be divided among 1, 2 or 4 devices, but there are {count}. Enlarge Config.")
    config = Config(parallelism=args.parallelism, micro_batches=args.micro_batches)
    steps = train(config, jax.devices(), epochs=args.epochs, checkpoints=args.checkpoints, save_every=args.save_every)
    with tqdm(desc=f"{count} devices", unit="step", disable=jax.process_index() != 0) as bar:
        for now, loss in steps:
            bar.set_postfix(epoch=now.epoch, loss=f"{loss:.4f}", capacity=now.capacity, refresh=False)
            bar.update(now.step - bar.n)


if __name__ == "__main__":
    main()
