"""The programs that are counted, each beside its form in plain JAX."""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jragged as jrg
from benchmarks.groups.gradients import with_gradient
from benchmarks.groups.ops import ours
from benchmarks.peers.in_jax import Segments, extras
from benchmarks.workloads import Workload, over, workload

TOKENS = 16_384
"""The size of a batch for attention and the transformer block."""

HEADS = (8, 64)


@dataclasses.dataclass(frozen=True)
class Case:
    """Two programs for one job. Each is a function followed by its operands.

    Attributes:
        ours: Through jragged's public API.
        plain: In plain JAX, which is given row ids, or padded data, for free.
        flops: The arithmetic that the real items need, for a job that is one product.
        padding: By what factor padding multiplies the tokens, for attention.
    """

    ours: tuple[Any, ...]
    plain: tuple[Any, ...]
    flops: int = 0
    padding: float = 1


def _shape(*axes: int, dtype: Any = np.float32) -> Any:
    return jax.ShapeDtypeStruct(axes, dtype)


def _cut(w: Workload, longest: int) -> Workload:
    return over(w.name, np.minimum(w.lengths, longest), *w.values.shape[1:])


def _batch(w: Workload, *item: int) -> Workload:
    """The first rows of `w`, with the last of them cut so that they hold `TOKENS` items."""
    ends = np.minimum(w.offsets[: np.searchsorted(w.offsets, TOKENS) + 1], TOKENS)
    return over(w.name, np.diff(ends), *item)


def _op(op: str, w: Workload, transform: Callable[[Any], Any] = lambda function: function) -> Case:
    if op in ("to_padded", "pairs"):
        w = _cut(w, 512)  # Or the skewed rows would fill hundreds of gigabytes.

    def mine(x: jrg.Ragged, *more: Array) -> Any:
        return transform(lambda values: ours(op, w)(x.with_values(values), *more))(x.values)

    def plain(values: Array, offsets: Array, ids: Array, *more: Array) -> Any:
        return transform(lambda values: getattr(Segments(w, offsets, ids), op)(values, *more))(values)

    return Case((mine, w.x, *extras(op, w)), (plain, w.values, w.x.offsets, w.ids, *extras(op, w)))


def _embedding_bag(w: Workload) -> Case:
    def plain(table: Array, ids: Array, rows: Array) -> Array:
        return jax.ops.segment_sum(table[ids], rows, w.nrows, indices_are_sorted=True)

    table = _shape(50_000, 128)
    ids = jrg.from_lengths(np.random.default_rng(0).integers(0, 50_000, len(w.ids)), w.lengths)
    return Case((jrg.nn.embedding_bag, table, ids), (plain, table, ids.values, w.ids))


def _matmul(w: Workload, width: int, dtype: Any) -> Case:
    def mine(values: Array, x: jrg.Ragged, matrices: Array) -> jrg.Ragged:
        return x.with_values(values) @ matrices

    values, matrices = _shape(len(w.values), width, dtype=dtype), _shape(w.nrows, width, width, dtype=dtype)
    plain = jax.lax.ragged_dot, values, matrices, w.x.lengths
    return Case((mine, values, w.x, matrices), plain, 2 * len(w.values) * width**2)


def _experts(name: str, dtype: Any = np.float32, scale: float = 1) -> Case:
    if name != "experts":
        return _matmul(_batch(workload(name, scale)), 256, dtype)
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(np.full(max(round(64 * scale), 2), 5))
    return _matmul(over(name, rng.multinomial(round(TOKENS * scale), shares)), 1024, dtype)


def _alibi(score: Array, row: Array, head: Array, i: Array, j: Array) -> Array:
    return score - abs(i - j).astype(score.dtype) * 2.0 ** -(1.0 + head.astype(score.dtype))


def _attention(w: Workload, **options: bool) -> Case:
    return attention(_batch(w, *HEADS), **options)


def attention(w: Workload, *, bounded: bool = True, backward: bool = False, has_options: bool = False) -> Case:
    """Self-attention in bfloat16 on all of `w`, whose items are its heads."""
    longest, x = int(w.lengths.max()), w.x.astype(jnp.bfloat16)

    def passes(function: Callable[..., Array], *arrays: Array) -> Any:
        return with_gradient(lambda arrays: function(*arrays))(arrays) if backward else function(*arrays)

    def mine(x: jrg.Ragged, k: Array, v: Array) -> Any:
        options: dict[str, Any] = {"max_length": longest if bounded else None}
        if has_options:
            options |= {"score_mod": _alibi, "dropout_rate": 0.1, "key": jax.random.key(x.offsets[1])}

        def attend(*arrays: Array) -> Array:
            return jrg.nn.attention(*map(x.with_values, arrays), **options).values

        return passes(attend, x.values, k, v)

    def plain(lengths: Array, *arrays: Array) -> Any:
        return passes(functools.partial(jax.nn.dot_product_attention, key_value_seq_lengths=lengths), *arrays)

    padded = _shape(w.nrows, longest, *w.values.shape[1:], dtype=x.dtype)
    return Case(
        (mine, x, x.values, x.values),
        (plain, x.lengths, padded, padded, padded),
        padding=w.nrows * longest / x.capacity,
    )


def _decoding(w: Workload) -> Case:
    """One new token a row is appended to a cache of the workload's rows, and attends to it."""
    w = _batch(w, *HEADS)
    longest, x = int(w.lengths.max()) + 1, w.x.astype(jnp.bfloat16)
    cache = jrg.nn.KVCache.empty(w.nrows, x.capacity + w.nrows, *HEADS, dtype=x.dtype).append(x, x)
    new = jnp.ones((w.nrows, 1, *HEADS), x.dtype)

    def mine(cache: jrg.nn.KVCache, new: jrg.Ragged) -> Any:
        cache = cache.append(new, new)
        return cache, cache.attend(new, max_length=longest)

    def plain(lengths: Array, k: Array, v: Array, new: Array) -> Any:
        k, v = (held.at[jnp.arange(w.nrows), lengths].set(new[:, 0]) for held in (k, v))
        return k, v, jax.nn.dot_product_attention(new, k, v, key_value_seq_lengths=lengths + 1)

    padded = _shape(w.nrows, longest, *HEADS, dtype=x.dtype)
    return Case((mine, cache, jrg.asarray(new)), (plain, x.lengths, padded, padded, new))


def _from_the_manual() -> dict[str, Any]:
    """The names that the first example of docs/nn.md defines, up to its function."""
    page = (Path(__file__).resolve().parents[2] / "docs" / "nn.md").read_text(encoding="utf-8")
    code = ast.parse(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    del code.body[[type(statement) for statement in code.body].index(ast.FunctionDef) + 1 :]
    names: dict[str, Any] = {}
    exec(compile(code, "docs/nn.md", "exec"), names)
    return names


def _padded_block(params: dict[str, Array], ids: Array, lengths: Array) -> Array:
    x = params["words"][ids] + params["positions"][None, : ids.shape[1]]
    q, k, v = jnp.unstack((x @ params["qkv"]).reshape(*ids.shape, 3, 2, -1), axis=2)
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ params["out"]
    is_real = jnp.arange(ids.shape[1])[None, :, None] < lengths[:, None, None]
    return jnp.where(is_real, x, 0).sum(1) / jnp.maximum(lengths, 1)[:, None]


def _block(w: Workload) -> Case:
    def gradient(encode: Callable[..., Array]) -> Callable[..., Any]:
        return jax.grad(lambda *operands: encode(*operands).sum())

    names = _from_the_manual()
    params, longest = names["params"], len(names["params"]["positions"])
    w = _batch(_cut(w, longest))
    ids, padded = w.x.astype(int), _shape(w.nrows, longest, dtype=np.int32)
    return Case((gradient(names["encode"]), params, ids), (gradient(_padded_block), params, padded, ids.lengths))


_BUILDERS: dict[str, Callable[[Workload], Case]] = {
    "combinations": functools.partial(_op, "pairs"),
    "embedding_bag": _embedding_bag,
    "softmax and gradient": functools.partial(_op, "softmax", transform=with_gradient),
    "attention": _attention,
    "attention and gradient": functools.partial(_attention, backward=True),
    "attention with dropout and ALiBi, and gradient": functools.partial(_attention, backward=True, has_options=True),
    "decoding step": _decoding,
    "attention with no bound": functools.partial(_attention, bounded=False),
    "transformer block's gradient": _block,
}


def _tuned(job: str, name: str, scale: float) -> Case:
    found = _experts(name, jnp.bfloat16, scale) if "matmul" in job else case(job, name, scale)
    function, *operands = found.ours

    def with_gradients(values: Array, x: jrg.Ragged, matrices: Array) -> Any:
        return with_gradient(lambda pair: function(pair[0], x, pair[1]).values)((values, matrices))

    chosen = with_gradients if job == "per-row matmul and gradients" else function
    return dataclasses.replace(found, ours=(jrg.options(kernels="tuned")(chosen), *operands))


def case(job: str, name: str, scale: float = 1) -> Case:
    """`job` on the workload `name`, with `scale` times its rows."""
    if job.startswith("tuned "):
        return _tuned(job.removeprefix("tuned "), name, scale)
    if job == "per-row matmul":
        return _experts(name, scale=scale)
    return _BUILDERS.get(job, functools.partial(_op, job))(workload(name, scale))
