"""Each op on each workload, against every peer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jragged as jrg
from benchmarks import peers
from benchmarks.harness import Cell, Contender, close_to, in_jragged, jitted
from benchmarks.peers.in_jax import extras
from benchmarks.peers.in_numpy import Flat
from benchmarks.workloads import NAMES, Workload, workload

SEGMENT_OPS = ("sum", "mean", "max", "argmax", "softmax", "cumsum")
SELECTION_OPS = ("sort", "argsort", "top_k", "take", "filter", "concatenate", "to_padded", "categorical", "pairs")
PER_ROW = ("sum", "mean", "max", "argmax", "categorical")


def ours(op: str, w: Workload) -> Callable[..., Any]:
    """`op` through the public API."""
    special = {
        "top_k": lambda x: jrg.top_k(x, peers.K, axis=1),
        "take": lambda x, rows: x[rows],
        "filter": lambda x: x[(x if x.ndim == 2 else x[..., 0]) > 0],
        "concatenate": lambda x: jrg.concatenate([x, x], axis=1),
        "to_padded": lambda x: jrg.to_padded(x, max_length=int(w.lengths.max())),
        "categorical": lambda x, key: jrg.random.categorical(key, x, axis=1),
        "pairs": lambda x: jrg.combinations(x, 2, capacity=int((w.lengths * (w.lengths - 1) // 2).sum())),
        "standardise": jrg.fuse(lambda x: (x - x.mean(1, keepdims=True)) / jrg.sqrt(x.var(1, keepdims=True) + 1e-6)),
    }
    return special.get(op) or functools.partial(getattr(jrg, op), axis=1)  # type: ignore[return-value]


def _check_draws(w: Workload) -> Callable[[Any], None]:
    """Draws lie in their rows, and the logits drawn have the mean that their softmax implies."""
    oracle = Flat(w, w.values.astype(np.float64))
    weights, filled = oracle.softmax(), w.lengths > 0
    draws = filled.sum() * w.values[0].size
    expected = (weights * oracle.v).sum() / draws

    def check(got: np.ndarray) -> None:
        positions = got.reshape(w.nrows, *w.values.shape[1:])[filled].astype(int)
        assert ((positions >= 0) & (positions < w.column(w.lengths[filled]))).all()
        drawn = np.take_along_axis(w.values, positions + w.column(oracle.starts), 0)
        assert abs(drawn.mean(dtype=np.float64) - expected) < 5 / np.sqrt(draws)

    return check


def checker(op: str, w: Workload) -> Callable[[Any], None]:
    """Compares with NumPy in float64. It ignores empty rows and the order of ties, on which libraries differ."""
    if op == "categorical":
        return _check_draws(w)
    oracle = Flat(w, w.values if op in SELECTION_OPS else w.values.astype(np.float64))
    item = w.values.shape[1:]
    if op in PER_ROW:
        close = close_to(getattr(oracle, op)()[oracle.filled], 1e-3, 2e-3)
        return lambda got: close(got.reshape(w.nrows, *item)[oracle.filled].ravel())
    if op in ("argsort", "top_k"):
        expected = oracle.sort() if op == "argsort" else oracle.top_k()[0]
        starts = w.column(w.offsets[w.ids if op == "argsort" else w.ids[w.positions < peers.K]])

        def check(got: np.ndarray) -> None:
            positions = got[-expected.size :].reshape(expected.shape).astype(int)
            assert np.array_equal(np.take_along_axis(w.values, positions + starts, 0), expected)
            assert op == "argsort" or np.array_equal(got[: expected.size], expected.ravel())

        return check
    # The peers' cumsum is a difference of global prefixes, which loses digits.
    return close_to(getattr(oracle, op)(), 1e-3, {"cumsum": 0.1, "standardise": 1e-2}.get(op, 1e-5))


def cell(op: str, w: Workload, target: float = 1.0) -> Cell:
    """One op on one workload."""
    function, operands = ours(op, w), (w.x, *extras(op, w))
    contenders = [
        *in_jragged(function, *operands),
        Contender("jragged xla", lambda: jitted(function, *operands, kernels="xla"), "reference"),
        Contender("jragged unchecked", lambda: jitted(function, *operands, checks=False), "reference"),
        Contender(
            "jragged bfloat16", lambda: jitted(function, w.x.astype(jnp.bfloat16), *operands[1:]), "reference", None
        ),
        Contender("limit", lambda: jitted(jnp.sum if op in PER_ROW else lambda v: v * 2, w.values), "reference", None),
        *peers.contenders(op, w),
    ]
    if w.values.dtype == np.float64:
        narrow = w.x.astype(np.float32), *operands[1:]
        contenders = [c for c in contenders if c.role != "reference"]
        contenders.append(Contender("jragged float32", lambda: jitted(function, *narrow), "reference", None))
    return Cell(op, w.name, contenders, functools.partial(_lazily, functools.cache(lambda: checker(op, w))), target)


def _lazily(make: Callable[[], Callable[[Any], None]], got: Any) -> None:
    make()(got)


def cells(scale: float = 1) -> Iterator[Cell]:
    for name in NAMES:
        w = workload(name, scale)
        for op in (*SEGMENT_OPS, *SELECTION_OPS):
            # Padded, the skewed rows would take hundreds of gigabytes whoever did it.
            if (op, name) != ("to_padded", "skewed") and (op != "pairs" or name == "short"):
                yield cell(op, w)
