"""What must run on a sharded stack: the in-row ops of the table, random draws, layers and `jrg.vmap`.

Each is `call(x, axis, shared)`, where `axis` is the ragged axis of `x` and `shared` holds a key and weights.
"""

import jax
import jax.numpy as jnp
import numpy as np
from op_table import MAX_LENGTH, OPS, ROOM

import jragged as jrg


def shared_operands():
    return {"key": jax.random.key(0), "w": np.linspace(-1, 1, MAX_LENGTH * 2, dtype=np.float32).reshape(-1, 2)}


def _vectors(x, shared):
    return x[..., None] * shared["w"][1]


def _attention(x, axis, shared):
    heads = _vectors(x, shared)[..., None, :]
    return jrg.nn.attention(heads, heads, heads, is_causal=True)


def _attention_options(x, axis, shared):
    heads = _vectors(x, shared)[..., None, :]
    options = {"dropout_rate": 0.3, "key": _row_keys(x, axis, shared), "align": "end"}
    return jrg.nn.attention(
        heads, heads, heads, score_mod=lambda s, r, h, i, j: s + shared["w"][abs(i - j), 0], **options
    )


def _row_keys(x, axis, shared):
    fold = jax.random.fold_in
    for _ in range(axis):
        fold = jax.vmap(fold, (None, 0))
    return fold(shared["key"], x.lengths)


def _matrix_a_row(x, axis, shared):
    return _vectors(x, shared) @ (x.lengths.astype(x.dtype)[..., None, None] * jnp.ones((1,) * axis + (2, 2)))


def _vmap(f, **options):
    return lambda x, axis, shared: jrg.vmap(lambda row: f(row, shared["w"]), **options)(x)


def _pooled(row, w):
    hidden = jnp.tanh(row[:, None] * w[:1])
    return jax.nn.softmax(hidden @ w[1]) @ hidden


def _recurrent(row, w):
    return jax.lax.scan(lambda h, v: (jnp.tanh(h * w[0, 0] + v),) * 2, row.sum(), row)[1]


def _bag(mode):
    return lambda x, axis, shared: jrg.nn.embedding_bag(shared["w"], jrg.positions(x, axis), mode=mode)


TABLE = {op.name: lambda x, axis, shared, op=op: op.fn(x, axis) for op in OPS if op.inside_rows}

LAYERS = {
    "attention": _attention,
    "attention_options": _attention_options,
    "matmul": lambda x, axis, shared: _vectors(x, shared) @ shared["w"].T,
    "matmul_a_row": _matrix_a_row,
    "embedding_bag": _bag("mean"),
    "embedding_bag_max": _bag("max"),
    "take_weights": lambda x, axis, shared: jrg.take(shared["w"], jrg.positions(x, axis), 0),
    "map_elements_closure": lambda x, axis, shared: jrg.map_elements(lambda v: jnp.tanh(v * shared["w"][0]), x),
    "at_column": lambda x, axis, shared: jrg.append(x, 1.0, axis, capacity=ROOM).at[..., -1].set(x.sum(axis)),
    "to_padded": lambda x, axis, shared: jrg.to_padded(x, max_length=MAX_LENGTH),
    "segment_ids": lambda x, axis, shared: jrg.segment_ids(x),
    "records": lambda x, axis, shared: jrg.zip({"a": x, "b": x > 0})[x < 1]["a"],
    "vmap_center": _vmap(lambda row, w: jnp.sort(row - row.mean())[::-1] * w[2, 0]),
    "vmap_ends": _vmap(lambda row, w: row[-1] - row[0] * w[2, 1], fill_value=0),
    "vmap_pooled": _vmap(_pooled),
    "vmap_pairs": _vmap(lambda row, w: jnp.exp(-((row[:, None] - row[None]) ** 2) * w[3, 0]).sum(1)),
    "vmap_scan": _vmap(_recurrent),
    "uniform": lambda x, axis, shared: jrg.random.uniform(_row_keys(x, axis, shared), x),
    "normal": lambda x, axis, shared: jrg.random.normal(_row_keys(x, axis, shared), x),
    "randint": lambda x, axis, shared: jrg.random.randint(_row_keys(x, axis, shared), x, 0, 9),
    "bernoulli": lambda x, axis, shared: jrg.random.bernoulli(_row_keys(x, axis, shared), x),
    "dropout": lambda x, axis, shared: jrg.random.dropout(_row_keys(x, axis, shared), x, 0.5),
    "permutation": lambda x, axis, shared: jrg.random.permutation(_row_keys(x, axis, shared), x),
    "choice": lambda x, axis, shared: jrg.random.choice(_row_keys(x, axis, shared), x, 2, p=abs(x)),
    "choice_distinct": lambda x, axis, shared: jrg.random.choice(_row_keys(x, axis, shared), x, 2, replace=False),
    "categorical": lambda x, axis, shared: jrg.random.categorical(_row_keys(x, axis, shared), x),
}

ONE_KEY = {
    "dropout_one_key": lambda x, axis, shared: jrg.random.dropout(shared["key"], x, 0.5),
    "permutation_one_key": lambda x, axis, shared: jrg.random.permutation(shared["key"], x),
}
"""Their draws depend on the member's place in the stack, which a member under `shard_map` does not know."""


def with_gradient(call, axis):
    """`call`, and the gradient by `x.values` of half its sum of squares, which needs no sum over the members."""

    def both(x, shared):
        def floats(values):
            result = call(x.with_values(values), axis, shared)
            return [leaf for leaf in jax.tree.leaves(result) if leaf.dtype == np.float32], result

        found, pullback, result = jax.vjp(floats, x.values, has_aux=True)
        [slope] = pullback([jnp.where(jnp.isfinite(leaf), leaf, 0) for leaf in found])
        return (result, x.with_values(slope)) if found else (result,)

    return both
