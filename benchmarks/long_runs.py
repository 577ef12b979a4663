"""Data sets larger than memory: writing in pieces, resuming an epoch, and batches from Parquet.

Each measurement runs in a fresh process, so that its peak of memory is its own. `python -m benchmarks.long_runs 0.01`
runs them all at a hundredth of their size.
"""

from __future__ import annotations

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jragged as jrg

_CAP = 10**9
_MEAN_LENGTH = 144


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def _rows(nrows: int, mean_length: int = _MEAN_LENGTH) -> jrg.Ragged:
    lengths = np.random.default_rng(0).integers(0, 2 * mean_length + 1, nrows)
    return jrg.from_lengths(np.arange(lengths.sum(), dtype=np.int32), lengths).block_until_ready()


def _table(size: float) -> dict[str, jrg.Ragged | np.ndarray]:
    nrows = int(size / (4 * _MEAN_LENGTH + 12))
    return {"tokens": _rows(nrows), "id": np.arange(nrows, dtype=np.int32)}


def _speed(path: str, start: float) -> str:
    seconds = time.perf_counter() - start
    size = os.path.getsize(path) / 1e9
    return f"{size:.2f} GB in {seconds:.2f} s, {size / seconds:.2f} GB/s"


def save(path: str, scale: float) -> str:
    """`save` of 1 GB."""
    table = _table(1e9 * scale)
    start = time.perf_counter()
    jrg.save(path, table)
    return _speed(path, start)


def write(path: str, scale: float) -> str:
    """`open_writer` of 4 GB, in 250 pieces, with private memory capped at 1 GB."""
    resource.setrlimit(resource.RLIMIT_DATA, (_CAP, _CAP))
    piece = _table(16e6 * scale)
    start = time.perf_counter()
    with jrg.open_writer(path) as file:
        for _ in range(250):
            file.append(piece)
    return f"{_speed(path, start)}, with a peak of {_peak_megabytes():.0f} MB"


def resume(path: str, scale: float) -> str:
    """The last batch of a file of 10 million rows, by `start=`."""
    jrg.save(path, _rows(int(1e7 * scale), mean_length=4))
    found = []
    cases: dict[str, dict[str, Any]] = {
        "64 rows in order": {"batch_size": 64},
        "64 rows shuffled": {"batch_size": 64, "key": jax.random.key(0)},
        "4,096 items shuffled": {"capacity": 4096, "key": jax.random.key(0)},
    }
    for name, options in cases.items():
        count = len(jrg.batches(jrg.open_memmap(path), **options))
        start = time.perf_counter()
        [last] = jrg.batches(jrg.open_memmap(path), start=count - 1, **options)
        jax.block_until_ready(last)
        found.append(f"{name}, {time.perf_counter() - start:.2f} s")
    return "; ".join(found)


def parquet(path: str, scale: float) -> str:
    """Shuffled batches from the pieces of a Parquet file that holds 1 GB of tokens."""
    import pyarrow.parquet as pq

    piece = jrg.to_arrow(_table(1e7 * scale))
    with pq.ParquetWriter(path, piece.schema, compression=None, use_dictionary=False) as file:
        for _ in range(100):
            file.write_table(piece)
    step = jax.jit(lambda batch: batch["tokens"].lengths.sum())
    total = 100 * piece["tokens"].combine_chunks().offsets[-1].as_py()
    seen = 0
    early_peak = 0.0
    # By default pyarrow keeps what it has read of the file until the last piece.
    pieces = pq.ParquetFile(path, pre_buffer=False).iter_batches(4096)
    for batch, _ in jrg.batches(pieces, capacity=2**17, key=jax.random.key(0)):
        seen += int(step(batch))
        if seen <= total // 4:
            early_peak = _peak_megabytes()
    assert seen == total
    compilations = step._cache_size()  # type: ignore[attr-defined]
    peaks = f"a peak of {early_peak:.0f} MB after a quarter, and of {_peak_megabytes():.0f} MB at the end"
    return f"{compilations} compilation; {peaks}"


_JOBS: dict[str, Callable[[str, float], str]] = {job.__name__: job for job in (save, write, resume, parquet)}


def notes(scale: float = 1.0) -> Iterator[str]:
    """A table of the measurements."""
    yield "| job | result |"
    yield "|---|---|"
    for name, job in _JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "benchmarks.long_runs", str(scale), name, os.path.join(folder, "data")]
            result = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
        yield f"| {(job.__doc__ or '').removesuffix('.')} | {result.strip()} |"


if __name__ == "__main__":
    _scale = float(sys.argv[1]) if sys.argv[1:] else 1.0
    for line in [_JOBS[sys.argv[2]](sys.argv[3], _scale)] if sys.argv[2:] else notes(_scale):
        print(line)
