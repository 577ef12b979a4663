"""Ops on a (data, model) mesh, whose items and weights are sharded too.

Each is `call(x, shared)` for a stack `x` of shape `(members, rows, None, FEATURES)`, with the weights in `shared`.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from op_table import LENGTHS, MAX_LENGTH, OPS, ragged, random_rows

import jragged as jrg

FEATURES, HEADS = 4, 2
P = jax.P

WEIGHTS = {
    "replicated": {"w": P(), "table": P(), "bias": P(), "experts": P(), "slopes": P()},
    "fsdp": {"w": P("data"), "table": P("data"), "bias": P(), "experts": P("data"), "slopes": P()},
    "features": {
        "w": P(None, "model"),
        "table": P(None, "model"),
        "bias": P("model"),
        "experts": P(None, None, "model"),
        "slopes": P(),
    },
}
"""The sharding of each weight, for each kind of parallelism."""


def weights():
    rng = np.random.default_rng(0)
    square = (FEATURES, FEATURES)
    shapes = {"w": square, "table": (MAX_LENGTH, FEATURES), "bias": (FEATURES,), "experts": (len(LENGTHS), *square)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in (shapes | {"slopes": (1,)}).items()}


@functools.cache
def whole_stack():
    members = [LENGTHS, (6, 6, 2, 0, 1, 5)]
    return jrg.stack([ragged(random_rows(lengths, (FEATURES,), seed=i)) for i, lengths in enumerate(members)])


def _attention(x, shared, **options):
    heads = (x @ shared["w"]).reshape(-1, FEATURES // HEADS)
    return jrg.nn.attention(heads, heads, heads, is_causal=True, **options).reshape(-1)


def _ids(x):
    return jrg.positions(x, 2)


def _mlp(shared):
    return lambda items: jax.nn.relu(items @ shared["w"]) * shared["bias"][(None,) * (items.ndim - 1)]


def _row(shared):
    def f(row):
        hidden = _mlp(shared)(row)
        return jnp.cumsum(hidden - hidden.sum(0, keepdims=True), 0)

    return f


TABLE = {op.name: lambda x, shared, op=op: op.fn(x, 2) for op in OPS if op.inside_rows and op.items}
"""These get items that are sharded over the model axis."""

LAYERS = {
    "matmul": lambda x, shared: x @ shared["w"],
    "matmul_sum": lambda x, shared: (x @ shared["w"]).sum(axis=2),
    "matmul_softmax": lambda x, shared: jrg.softmax(x @ shared["w"] + shared["bias"], axis=2),
    "experts": lambda x, shared: x @ shared["experts"],
    "take": lambda x, shared: jrg.take(shared["table"], _ids(x), 0),
    "bag_mean": lambda x, shared: jrg.nn.embedding_bag(shared["table"], _ids(x), mode="mean"),
    "bag_weights": lambda x, shared: jrg.nn.embedding_bag(shared["table"], _ids(x), weights=x[..., 0]),
    "bag_max": lambda x, shared: jrg.nn.embedding_bag(shared["table"], _ids(x), mode="max"),
    "attention": _attention,
    "attention_bounded": functools.partial(_attention, max_length=MAX_LENGTH),
    "attention_biased": lambda x, shared: _attention(
        x, shared, score_mod=lambda s, r, h, i, j: s - jax.nn.relu(shared["slopes"][0] ** 2 * abs(i - j))
    ),
    "map_elements_mlp": lambda x, shared: jrg.map_elements(_mlp(shared), x),
    "vmap": lambda x, shared: jrg.vmap(_row(shared))(x),
    "vmap_pooled": lambda x, shared: jrg.vmap(lambda row: _mlp(shared)(row).sum(0))(x),
    "map_flat": lambda x, shared: jrg.map_flat(_mlp(shared), x),
    "members": lambda x, shared: jax.vmap(lambda rows: rows.sum() * rows.max(axis=1, initial=0))(x @ shared["w"]),
}
"""These get whole items, and their results are sharded like the columns of the weights."""

CALLS = TABLE | LAYERS

MOVES = re.compile(r" (all-gather|all-to-all|collective-\w+)[-a-z]*\(")
"""The collectives that move data, and are no sum."""


ACROSS_FEATURES = {"isin", "members", *(name for name in TABLE if name.startswith("unique"))}
"""These relate an item's features to one another, so the devices that hold them must exchange them."""

ACROSS_MEMBERS = {"map_flat"}


def by_hand(call):
    """`call` under `shard_map`, with the specs that its operands and results have on an Explicit mesh."""

    def specs(tree):
        return jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, tree)

    def mapped(x, shared):
        results = jax.make_jaxpr(call, return_shape=True)(x, shared)
        out_specs = jax.tree.structure(results[1]).unflatten(aval.sharding.spec for aval in results[0].out_avals)
        return jax.shard_map(call, in_specs=specs((x, shared)), out_specs=out_specs)(x, shared)

    return mapped


def with_gradients(names, wrap=lambda call: call):
    """A function that gives, for each name, the result and the gradients of half its sum of squares."""

    def one(name, x, shared):
        def floats(values, shared):
            result = wrap(CALLS[name])(x.with_values(values), shared)
            return [leaf for leaf in jax.tree.leaves(result) if leaf.dtype == np.float32], result

        with jax.named_scope(f"case:{name}:"):
            found, pullback, result = jax.vjp(floats, x.values, shared, has_aux=True)
            by_values, by_weights = pullback([jnp.where(jnp.isfinite(leaf), leaf, 0) for leaf in found])
        return result, by_values, by_weights if name in LAYERS else {}

    return lambda x, shared: {name: one(name, x, shared) for name in names}


def make_mesh(mode, devices):
    kind = AxisType.Auto if mode == "auto" else AxisType.Explicit
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=devices)


def placed(mesh, kind):
    """The stack and the weights on `mesh`. The kind "items" shards the items of the stack, and not the weights."""
    x = whole_stack().to_device(jax.NamedSharding(mesh, P("data")))
    if kind == "items":
        x = x.with_values(jax.device_put(x.values, jax.NamedSharding(mesh, P("data", None, "model"))))
    specs = WEIGHTS.get(kind, WEIGHTS["replicated"])
    return x, {name: jax.device_put(w, jax.NamedSharding(mesh, specs[name])) for name, w in weights().items()}


def movers(text):
    """The names of the calls for which a compiled program moves data between devices."""
    lines = [line for line in text.splitlines() if MOVES.search(line)]
    return sorted({name for line in lines for name in re.findall(r"case:(\S+?):[)/]", line) or ["unnamed"]})
