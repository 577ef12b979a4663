"""The data that the benchmarks run on."""

from __future__ import annotations

import dataclasses
import functools
import os
from pathlib import Path

import jax
import numpy as np

import jragged as jrg
from benchmarks.harness import require_memory

NAMES = ("short", "medium", "skewed", "wide")
DATA = Path(os.environ.get("JRAGGED_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data")

FLOAT = jax.dtypes.canonicalize_dtype(float).type
"""The dtype of the values: float32, or with `JAX_ENABLE_X64=1`, float64."""


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """Standard normal rows, on the host."""

    name: str
    lengths: np.ndarray
    values: np.ndarray

    @property
    def nrows(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return np.repeat(np.arange(self.nrows, dtype=np.int32), self.lengths)

    @functools.cached_property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.values)) - self.offsets[self.ids]

    @functools.cached_property
    def shuffle(self) -> np.ndarray:
        return np.random.default_rng(1).permutation(self.nrows).astype(np.int32)

    @functools.cached_property
    def x(self) -> jrg.Ragged:
        return jrg.from_lengths(self.values, self.lengths)

    @functools.cached_property
    def mask(self) -> np.ndarray:
        """`[nrows, longest]`, true on real items."""
        require_memory(self.nrows * int(self.lengths.max()) * self.values[0].size)
        return np.arange(self.lengths.max()) < self.lengths[:, None]

    @functools.cached_property
    def padded(self) -> np.ndarray:
        dense = np.zeros((*self.mask.shape, *self.values.shape[1:]), self.values.dtype)
        dense[self.mask] = self.values
        return dense

    def column(self, vector: np.ndarray) -> np.ndarray:
        """`vector` with an axis of size 1 if the items have one."""
        return vector if self.values.ndim == 1 else vector[..., None]


def over(name: str, lengths: np.ndarray, *item: int) -> Workload:
    """Random values for these lengths."""
    shape = (int(lengths.sum()), *item)
    return Workload(name, lengths.astype(np.int64), np.random.default_rng(2).standard_normal(shape, FLOAT))


@functools.lru_cache(maxsize=1)
def workload(name: str, scale: float = 1) -> Workload:
    """One of `NAMES`, with `scale` times as many rows."""
    rng = np.random.default_rng(0)
    if name == "short":
        return over(name, rng.poisson(4, int(1_000_000 * scale)))
    if name == "medium":
        return over(name, rng.integers(32, 256, int(28_000 * scale)))
    if name == "skewed":
        return over(name, np.minimum(np.floor(2.5 * rng.pareto(1.2, int(400_000 * scale))), 200_000))
    return over(name, np.clip(rng.lognormal(3, 0.8, int(4000 * scale)), 1, 512).astype(int), 64)


def federalist_lengths() -> np.ndarray:
    """The number of words in each sentence of the Federalist Papers, or lengths like them if the data is absent."""
    if not (DATA / "federalist.parquet").exists():
        return np.clip(np.random.default_rng(0).lognormal(3.3, 0.65, 5594), 1, 201).astype(np.int64)
    import pyarrow.parquet as pq

    tokens = pq.read_table(DATA / "federalist.parquet", columns=["tokens"])["tokens"].combine_chunks()
    return tokens.flatten().value_lengths().to_numpy().astype(np.int64)
