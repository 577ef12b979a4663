"""NumPy: `reduceat` and index arithmetic, or a loop over the rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Contender, Unable, flat
from benchmarks.peers import K
from benchmarks.workloads import Workload


class Flat:
    """Ops on the flat values. With float64 values they are the oracle too."""

    def __init__(self, w: Workload, values: np.ndarray) -> None:
        self.w, self.v = w, values
        self.filled = w.lengths > 0
        self.starts = w.offsets[:-1][self.filled]
        self.rng = np.random.default_rng(0)

    def _fold(self, ufunc: np.ufunc, v: np.ndarray) -> np.ndarray:
        if self.filled.all():
            return ufunc.reduceat(v, self.starts)
        out = np.zeros((self.w.nrows, *v.shape[1:]), v.dtype)
        out[self.filled] = ufunc.reduceat(v, self.starts)
        return out

    def _spread(self, rows: np.ndarray) -> np.ndarray:
        return np.repeat(rows, self.w.lengths, axis=0)

    def _mean(self, v: np.ndarray) -> np.ndarray:
        return self._fold(np.add, v) / self.w.column(np.maximum(self.w.lengths, 1)).astype(v.dtype)

    def _argmax(self, v: np.ndarray) -> np.ndarray:
        is_top = v == self._spread(self._fold(np.maximum, v))
        return self._fold(np.minimum, np.where(is_top, self.w.column(self.w.positions), 2**30))

    def _order(self, v: np.ndarray) -> np.ndarray:
        return np.lexsort((v, np.broadcast_to(self.w.column(self.w.ids), v.shape)), axis=0)

    def _ranges(self, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())

    def sum(self) -> Any:
        return self._fold(np.add, self.v)

    def mean(self) -> Any:
        return self._mean(self.v)

    def max(self) -> Any:
        return self._fold(np.maximum, self.v)

    def argmax(self) -> Any:
        return self._argmax(self.v)

    def softmax(self) -> Any:
        e = np.exp(self.v - self._spread(self.max()))
        return e / self._spread(self._fold(np.add, e))

    def cumsum(self) -> Any:
        total = np.cumsum(self.v, axis=0)
        return total - np.repeat(total[self.starts] - self.v[self.starts], self.w.lengths[self.filled], axis=0)

    def standardise(self) -> Any:
        gap = self.v - self._spread(self.mean())
        return gap / self._spread(np.sqrt(self._mean(gap * gap) + 1e-6))

    def sort(self) -> Any:
        return np.take_along_axis(self.v, self._order(self.v), 0)

    def argsort(self) -> Any:
        return self._order(self.v) - self.w.column(self._spread(self.w.offsets[:-1]))

    def top_k(self) -> Any:
        kept = self.w.positions < K
        order = self._order(-self.v)[kept]
        return np.take_along_axis(self.v, order, 0), order - self.w.column(self.w.offsets[self.w.ids[kept]])

    def take(self) -> Any:
        return self.v.take(self._ranges(self.w.offsets[self.w.shuffle], self.w.lengths[self.w.shuffle]), axis=0)

    def filter(self) -> Any:
        keep = (self.v if self.v.ndim == 1 else self.v[:, 0]) > 0
        np.cumsum(np.add.reduceat(keep, self.starts, dtype=np.int32))
        return self.v.compress(keep, axis=0)

    def concatenate(self) -> Any:
        return self.v.take(self._ranges(np.repeat(self.w.offsets[:-1], 2), np.repeat(self.w.lengths, 2)), axis=0)

    def to_padded(self) -> Any:
        dense = np.zeros(self.w.padded.shape, self.v.dtype)
        dense[np.arange(dense.shape[1]) < self.w.lengths[:, None]] = self.v
        return dense

    def categorical(self) -> Any:
        return self._argmax(self.v - np.log(self.rng.standard_exponential(self.v.shape, np.float32) + 1e-30))

    def pairs(self) -> Any:
        partners = self._spread(self.w.lengths) - self.w.positions - 1
        return np.repeat(self.v, partners), self.v[self._ranges(np.arange(1, len(self.v) + 1), partners)]


def _softmax(row: np.ndarray) -> np.ndarray:
    e = np.exp(row - row.max(0))
    return e / e.sum(0)


def _top_k(row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(-row, axis=0, kind="stable" if row.ndim > 1 else None)[:K]
    return (row[order] if row.ndim == 1 else np.take_along_axis(row, order, 0)), order


ROW: dict[str, Callable[[np.ndarray], Any]] = {
    "sum": lambda row: row.sum(0),
    "mean": lambda row: row.mean(0),
    "max": lambda row: row.max(0),
    "argmax": lambda row: row.argmax(0),
    "softmax": _softmax,
    "cumsum": lambda row: row.cumsum(0),
    "standardise": lambda row: (row - row.mean(0)) / np.sqrt(row.var(0) + 1e-6),
    "sort": lambda row: np.sort(row, axis=0),
    "argsort": lambda row: row.argsort(0),
    "top_k": _top_k,
    "concatenate": lambda row: np.concatenate([row, row]),
}


def _loop(op: str, w: Workload) -> Callable[[], Any]:
    if op not in ROW or not w.lengths.all():
        # Rows are empty only where there are hundreds of thousands, and a Python loop is far behind.
        raise Unable("too many rows" if op in ROW else "")
    rows = [w.values[start:stop] for start, stop in itertools.pairwise(w.offsets)]
    return lambda: [ROW[op](row) for row in rows]


def contenders(op: str, w: Workload) -> list[Contender]:
    return [
        Contender("NumPy", lambda: getattr(Flat(w, w.values), op)),
        Contender(
            "NumPy loop",
            lambda: _loop(op, w),
            read=lambda rows: flat(list(zip(*rows, strict=True)) if op == "top_k" else rows),
        ),
    ]
