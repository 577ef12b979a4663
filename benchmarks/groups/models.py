"""Losses and their gradients by `jragged.vmap`, beside the same functions padded and masked.

Lengths are uniform, so padding about doubles the items. Both sides know the longest row.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

import jragged as jrg
from benchmarks.harness import Cell, Contender, close_in_norm, flat, jitted
from benchmarks.programs import models
from benchmarks.workloads import FLOAT, Workload

SHORTEST, CLASSES = 8, 16


class _Model(NamedTuple):
    """A loss, the shapes of its parameters, and those of its arguments' items, where None is a class's number."""

    name: str
    loss: Callable[..., Array]
    nrows: int
    longest: int
    params: Mapping[str, tuple[int, ...]]
    items: tuple[tuple[int, ...] | None, ...]


def _twice(**shapes: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    return {name + layer: shape for layer in "12" for name, shape in shapes.items()}


_SCAN = {"rates": (64, 8), "pause": (64, 64), "write": (64, 8), "read": (64, 8)}
_DELTA = {**dict.fromkeys("qkv", (32, 32)), "rate": (32, 1)}
_FORCES = {**_twice(filter=(16, 32), mix=(32, 32)), "out": (32,)}
_LAYERS = _twice(qkv=(64, 192), out=(64, 64), up=(64, 256), down=(256, 64))
MODELS = (
    _Model("CTC", models.ctc, 64, 400, {"out": (32, CLASSES + 1)}, ((32,), None)),
    _Model("CRF", models.crf, 256, 128, {"out": (32, CLASSES), "moves": (CLASSES, CLASSES)}, ((32,), None)),
    _Model("selective scan", models.selective_scan, 64, 256, _SCAN, ((64,),)),
    _Model("chunked delta rule", models.chunked_delta_rule, 64, 512, _DELTA, ((32,),)),
    _Model("forces from messages over all pairs", models.pair_forces, 128, 48, _FORCES, ((3,), (32,))),
    _Model("Gaussian process", models.gaussian_process, 128, 128, {"logs": (3,)}, ((), ())),
    _Model("Levenberg–Marquardt fit", models.least_squares_fit, 1024, 256, {"logs": (3,)}, ((), ())),
    _Model("transformer with rotary embeddings", models.transformer, 32, 256, _LAYERS, ((64,),)),
)


def _cell(model: _Model) -> Cell:
    rng = np.random.default_rng(0)
    params = {name: rng.standard_normal(shape, FLOAT) / shape[0] ** 0.5 for name, shape in model.params.items()}
    lengths = rng.permutation(np.linspace(SHORTEST, model.longest, model.nrows).astype(int))
    is_ctc = model.loss is models.ctc  # Its labels have rows of their own, and 0 is the blank.

    def drawn(item: tuple[int, ...] | None) -> Workload:
        if item is not None:
            return Workload("", lengths, rng.standard_normal((lengths.sum(), *item), FLOAT))
        own = lengths // 8 if is_ctc else lengths
        return Workload("", own, rng.integers(is_ctc, CLASSES + is_ctc, own.sum(), np.int32))

    def step(mapped: Callable[..., Array], *batch: Any) -> Callable[[], Any]:
        return jitted(jax.value_and_grad(lambda params, *batch: mapped(params, *batch).mean()), params, *batch)

    data = [drawn(item) for item in model.items]
    padded = [w.padded for w in data] + [w.mask for w in data[: 1 + is_ctc]]
    bounds: dict[str, Any] = {"min_length": 1 if is_ctc else SHORTEST, "max_length": model.longest}

    def mine() -> Callable[[], Any]:
        return step(jrg.vmap(model.loss, (None, *[0] * len(data)), **bounds), *(w.x for w in data))

    def theirs() -> Callable[[], Any]:
        return step(jax.vmap(model.loss, (None, *[0] * len(padded))), *padded)

    @functools.cache
    def expected() -> np.ndarray:
        return flat(theirs()())

    return Cell(
        model.name,
        f"{model.nrows:,} rows of {SHORTEST}–{model.longest}",
        [Contender("jragged", mine, "ours"), Contender("padded JAX", theirs)],
        lambda got: close_in_norm(expected(), got),
    )


def cells() -> Iterator[Cell]:
    return map(_cell, MODELS)
