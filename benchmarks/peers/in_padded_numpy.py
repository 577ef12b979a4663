"""NumPy on rows that are padded already, for the ops where its vectorised routines can beat the other peers."""

from __future__ import annotations

import functools
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Contender, Unable, flat
from benchmarks.peers import K
from benchmarks.workloads import Workload


def _top_by_sorting(dense: np.ndarray) -> np.ndarray:
    return np.argsort(dense, axis=1)[:, : -K - 1 : -1]


def _top_by_partition(dense: np.ndarray) -> np.ndarray:
    chosen = np.argpartition(dense, -K, axis=1)[:, -K:]
    order = np.argsort(-np.take_along_axis(dense, chosen, 1), axis=1)
    return np.take_along_axis(chosen, order, 1)


def _top_by_argmax(dense: np.ndarray) -> np.ndarray:
    rest, found = dense.copy(), []
    for _ in range(K):
        found.append(rest.argmax(axis=1, keepdims=True))
        np.put_along_axis(rest, found[-1], -np.inf, 1)
    return np.concatenate(found, axis=1)


def _top_k(dense: np.ndarray) -> Callable[[], Any]:
    """NumPy has no top_k. Which way is best depends on the rows and the processor, so a sample of rows decides."""
    sample = dense[: max(len(dense) // 20, 1)]

    def seconds(way: Callable[[np.ndarray], np.ndarray]) -> float:
        return min(timeit.repeat(functools.partial(way, sample), number=1, repeat=3))

    best = min((_top_by_sorting, _top_by_partition, _top_by_argmax), key=seconds)

    def call() -> tuple[np.ndarray, np.ndarray]:
        positions = best(dense)
        return np.take_along_axis(dense, positions, 1), positions

    return call


def _prepare(op: str, w: Workload) -> Callable[[], Any]:
    if op not in ("sort", "argsort", "top_k", "argmax"):
        raise Unable
    # The padding is an infinity that every op here puts last, so no mask is needed while it is timed.
    padding = np.float32(np.inf if op in ("sort", "argsort") else -np.inf)
    dense = np.where(w.column(w.mask), w.padded, padding)
    if op == "top_k":
        return _top_k(dense)
    return functools.partial(getattr(np, op), dense, axis=1)


def _real_items(op: str, w: Workload, result: Any) -> np.ndarray:
    if op == "top_k":
        return flat([part[w.mask[:, :K]] for part in result])
    return flat(result if op == "argmax" else result[w.mask])


def contenders(op: str, w: Workload) -> list[Contender]:
    return [Contender("padded NumPy", functools.partial(_prepare, op, w), read=functools.partial(_real_items, op, w))]
