"""`jragged.vmap` against padding with masks, and against the same job in jragged's own ops.

Each cell computes a loss and its gradient in the parameters and the data. The padded batch is as wide as its own
longest row, and is built beforehand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jragged as jrg
from benchmarks.harness import Cell, Contender, close_in_norm, flat, jitted
from benchmarks.workloads import Workload, federalist_lengths, over

SENTENCES, FEATURES, HEADS = 256, 128, 4
OWN_OPS_TARGET = 1 / 1.5


class _Job(NamedTuple):
    """One model written three ways: for a row, for a padded row and its mask, and for a `Ragged`."""

    name: str
    model: Any
    plain: Callable[[Any, Array], Array]
    masked: Callable[[Any, Array, Array], Array]
    by_ops: Callable[[Any, jrg.Ragged], Array]
    target: float


def _attention_pooling(key: Array) -> _Job:
    def plain(query: Array, row: Array) -> Array:
        return jax.nn.softmax(row @ query) @ row

    def masked(query: Array, row: Array, mask: Array) -> Array:
        return jax.nn.softmax(row @ query, where=mask) @ row

    def by_ops(query: Array, x: jrg.Ragged) -> Array:
        return (jrg.softmax(x @ query, axis=1)[..., None] * x).sum(axis=1)

    return _Job("attention pooling", jax.random.normal(key, (FEATURES,)) / FEATURES**0.5, plain, masked, by_ops, 3)


def _mlp(key: Array) -> _Job:
    def plain(model: Any, row: Array) -> Array:
        return jax.vmap(model)(row).max(0)

    def masked(model: Any, row: Array, mask: Array) -> Array:
        return jax.vmap(model)(row).max(0, where=mask[:, None], initial=-jnp.inf)

    def by_ops(model: Any, x: jrg.Ragged) -> Array:
        return jrg.map_elements(model, x).max(axis=1)

    layers: list[Any] = [eqx.nn.MLP(FEATURES, FEATURES, FEATURES, 1, key=key), eqx.nn.LayerNorm(FEATURES)]
    return _Job("MLP, LayerNorm and max pooling", eqx.nn.Sequential(layers), plain, masked, by_ops, 3)


def _multihead_attention(key: Array) -> _Job:
    def plain(model: Any, row: Array) -> Array:
        return model(row, row, row).sum(0)

    def masked(model: Any, row: Array, mask: Array) -> Array:
        visible = jnp.broadcast_to(mask, (len(mask), len(mask)))
        return model(row, row, row, mask=visible).sum(0, where=mask[:, None])

    def by_ops(model: Any, x: jrg.Ragged) -> Array:
        projected = [x @ layer.weight.T for layer in (model.query_proj, model.key_proj, model.value_proj)]
        mixed = jrg.nn.attention(*(x.with_values(p.values.reshape(x.capacity, HEADS, -1)) for p in projected))
        return (x.with_values(mixed.values.reshape(x.capacity, -1)) @ model.output_proj.weight.T).sum(axis=1)

    return _Job("MultiheadAttention", eqx.nn.MultiheadAttention(HEADS, FEATURES, key=key), plain, masked, by_ops, 2)


def _cells(job: _Job, w: Workload) -> Iterator[Cell]:
    params, rest = eqx.partition(job.model, eqx.is_array)

    def step(encode: Callable[..., Array], data: Any, layout: Any) -> Callable[[], Any]:
        def loss(params: Any, data: Array, layout: Any) -> Array:
            return (encode(eqx.combine(params, rest), data, layout) ** 2).mean() / 2

        return jitted(jax.value_and_grad(loss, (0, 1)), params, data, layout)

    def ragged(encode: Callable[[Any, jrg.Ragged], Array]) -> Callable[[], Any]:
        return step(lambda model, values, x: encode(model, x.with_values(values)), w.values, w.x)

    def read(result: Any) -> np.ndarray:
        loss, (d_params, d_data) = result
        d_data = np.asarray(d_data)
        return flat((loss, d_params, d_data[w.mask] if d_data.ndim == 3 else d_data))

    ours = Contender("jragged", lambda: ragged(jrg.vmap(job.plain, (None, 0))), "ours", read)
    padded = Contender("padded JAX", lambda: step(jax.vmap(job.masked, (None, 0, 0)), w.padded, w.mask), read=read)
    own = Contender("jragged ops", lambda: ragged(job.by_ops), read=read)
    check = functools.partial(close_in_norm, read(padded.prepare()()))
    yield Cell(f"{job.name}, against padding", w.name, [ours, padded], check, job.target)
    yield Cell(f"{job.name}, against ops", w.name, [ours, own], check, OWN_OPS_TARGET)


def cells() -> Iterator[Cell]:
    """Each job against padding, and against jragged's ops."""
    lengths = np.random.default_rng(0).choice(federalist_lengths(), SENTENCES, replace=False)
    w = over(f"{SENTENCES} sentences, {FEATURES} features", lengths, FEATURES)
    for job in (_attention_pooling, _mlp, _multihead_attention):
        yield from _cells(job(jax.random.key(0)), w)
