"""Saving and loading the two token columns of pytorch#112509, and opening a file of any size."""

from __future__ import annotations

import itertools
import json
import os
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
from benchmarks import long_runs
from benchmarks.harness import ROUNDS, Cell, Contender

_COLUMNS, _NROWS = ("input_ids", "labels"), 10_000
_SIZES = {"100 MB": 100 * 10**6, "2 GB": 2 * 10**9}


def _tokens(nrows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    lengths = rng.integers(32, 256, nrows)
    return rng.integers(0, 50_000, lengths.sum(), np.int32), lengths


def _as_arrays(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """The values and lengths of any contender's column."""
    if isinstance(column, jrg.Ragged):
        return np.asarray(column.values), np.asarray(column.lengths)
    if isinstance(column, list):
        return np.concatenate([row.numpy() for row in column]), np.array([len(row) for row in column])
    return column[0].numpy(), column[1].numpy()


def cells() -> Iterator[Cell]:
    """Files are read from the page cache. `jragged.save` waits for the disk, and `torch.save` does not."""
    import torch  # Here, so that the processes whose memory `notes` measures do without it.

    columns = {name: _tokens(_NROWS, seed) for seed, name in enumerate(_COLUMNS)}
    ours = {name: jrg.from_lengths(*column) for name, column in columns.items()}
    packed = {name: (torch.from_numpy(v).long(), torch.from_numpy(n)) for name, (v, n) in columns.items()}
    # Tokens are int64 by custom in PyTorch, but jragged stores int32, and so may its peer.
    narrow = {name: (v.int(), n.int()) for name, (v, n) in packed.items()}
    lists = {name: [row.clone() for row in v.split(n.tolist())] for name, (v, n) in packed.items()}

    def check(loaded: Any) -> None:
        for name, column in columns.items():
            for found, wanted in zip(_as_arrays(loaded[name]), column, strict=True):
                np.testing.assert_array_equal(found, wanted)

    with tempfile.TemporaryDirectory() as folder:

        def contenders(name: str, role: Any, save: Callable[[str], None], load: Any) -> tuple[Contender, Contender]:
            path = os.path.join(folder, name)

            def loader() -> Callable[[], Any]:
                save(path)
                return lambda: load(path)

            saving = Contender(name, lambda: lambda: save(path), role, lambda _: load(path))
            return saving, Contender(name, loader, role, lambda loaded: loaded)

        saving, loading = zip(
            contenders("jragged", "ours", lambda path: jrg.save(path, ours), jrg.load),
            contenders("torch lists", "peer", lambda path: torch.save(lists, path), torch.load),
            contenders("torch int64 buffer", "peer", lambda path: torch.save(packed, path), torch.load),
            contenders("torch int32 buffer", "peer", lambda path: torch.save(narrow, path), torch.load),
            strict=True,
        )
        yield Cell("load", "10,000 rows of tokens, two columns", loading, check)
        yield Cell("save", "10,000 rows of tokens, two columns", saving, check)


def _memory() -> tuple[int, int]:
    """This process's private bytes and its mapped bytes of the page cache, or zeros where Linux's /proc is absent."""
    status = Path("/proc/self/status")
    lines = dict(line.split(":", 1) for line in status.read_text().splitlines()) if status.exists() else {}
    private, mapped = (int(lines.get(name, "0").split()[0]) * 1024 for name in ("RssAnon", "RssFile"))
    return private, mapped


def _first_batch(path: str, seed: int) -> tuple[Any, Any]:
    file = jrg.open_memmap(path)
    return file, jax.block_until_ready(next(iter(jrg.batches(file, 64, key=jax.random.key(seed)))))


def _measure(path: str, small: str) -> dict[str, float]:
    _first_batch(small, 0)  # Starts the backend and compiles the drawing of seeds.
    before = _memory()
    file, (batch, is_real_row) = _first_batch(path, 0)
    private, mapped = np.subtract(_memory(), before).tolist()
    for row, tokens in itertools.compress(
        zip(batch["id"].tolist(), batch["tokens"].tolist(), strict=True), is_real_row
    ):
        assert file["tokens"][row].tolist() == tokens
    times = []
    for seed in range(3 * ROUNDS):
        start = time.perf_counter()
        _first_batch(path, seed)
        times.append(time.perf_counter() - start)
    return {"seconds": min(times), "private": private, "mapped": mapped}


def _write(path: str, size: int) -> None:
    nrows = size // (4 * 144 + 12)
    jrg.save(path, {"tokens": jrg.from_lengths(*_tokens(nrows, 0)), "id": np.arange(nrows, dtype=np.int32)})


def notes() -> Iterator[str]:
    """The cost of opening a file and taking one shuffled batch, measured in a fresh process for each size."""
    yield "`open_memmap` and the first shuffled batch of 64 rows, with the file in the page cache:"
    yield ""
    yield "| file | time | private memory added | page cache mapped |"
    yield "|---|---|---|---|"
    with tempfile.TemporaryDirectory() as folder:
        path, small = os.path.join(folder, "large"), os.path.join(folder, "small")
        _write(small, 10**5)
        for label, size in _SIZES.items():
            _write(path, size)
            command = [sys.executable, "-m", "benchmarks.groups.files", path, small]
            found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
            private, mapped = (f"{found[name] / 1e6:.1f} MB" for name in ("private", "mapped"))
            yield f"| {label} | {found['seconds'] * 1e3:.2f} ms | {private} | {mapped} |"
    yield ""
    yield from long_runs.notes()


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
