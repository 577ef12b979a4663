"""What a notebook user waits for: imports, first calls and warm eager calls on a small array."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jragged as jrg
from benchmarks.harness import ROUNDS, Cell, Contender, close_to

OPS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "sum": (lambda x: jrg.sum(x, axis=1), lambda x: jnp.sum(x, axis=1)),
    "mean": (lambda x: jrg.mean(x, axis=1), lambda x: jnp.mean(x, axis=1)),
    "softmax": (lambda x: jrg.softmax(x, axis=1), lambda x: jax.nn.softmax(x, axis=1)),
    "cumsum": (lambda x: jrg.cumsum(x, axis=1), lambda x: jnp.cumsum(x, axis=1)),
    "sort": (lambda x: jrg.sort(x, axis=1), lambda x: jnp.sort(x, axis=1)),
    "exp": (jrg.exp, jnp.exp),
    "x * 2": (lambda x: x * 2, lambda x: x * 2),
    "x + x": (lambda x: x + x, lambda x: x + x),
}


def _warm(function: Callable[[Any], Any], x: Any) -> Callable[[], Any]:
    def call() -> Any:
        for _ in range(999):
            function(x).block_until_ready()
        return function(x)

    return call


def _cold(function: Callable[[Any], Any], build: Callable[[Any], Any], first: int) -> Callable[[], Any]:
    """Each call meets a new shape. One `jnp` function may compile another, so each op has its own `first` size."""
    fresh = iter([build(np.ones((rows, 5), np.float32)) for rows in range(first, first + 3000)])
    return lambda: function(next(fresh))


def _from_host(dense: np.ndarray) -> jrg.Ragged:
    return jrg.from_lengths(dense.ravel(), np.full(len(dense), 5))


def cells() -> Iterator[Cell]:
    dense = np.random.default_rng(0).standard_normal((100, 5), np.float32)
    for first, (op, (mine, namesake)) in zip(range(101, 1000, 100), OPS.items(), strict=False):
        warm = [
            Contender("jragged", lambda f=mine: _warm(f, jrg.asarray(dense)), "ours"),
            Contender("jitted jnp", lambda f=namesake: _warm(jax.jit(f), jnp.asarray(dense))),
        ]
        yield Cell(op, "1,000 warm eager calls, 100 rows", warm, close_to(namesake(dense)), 1 / 3)
        cold = [
            Contender("jragged", partial(_cold, mine, _from_host, first), "ours", None),
            Contender("jnp", partial(_cold, namesake, jax.device_put, first), read=None),
        ]
        yield Cell(op, "a new shape", cold, close_to(0), 1 / 3)


def notes() -> Iterator[str]:
    program = "import time, jax; start = time.perf_counter(); import jragged; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as cache:
        # With cached bytecode, as after any install.
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        seconds = min(
            float(subprocess.check_output([sys.executable, "-c", program], env=environment)) for _ in range(ROUNDS)
        )
    yield f"`import jragged` adds {seconds * 1e3:.0f} ms to `import jax`."
