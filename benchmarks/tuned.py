"""The tuned kernels in bfloat16, for `python -m benchmarks --device`. Each is checked against its definition."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jragged as jrg
from benchmarks.harness import Cell, Contender, flat, jitted
from benchmarks.workloads import over

_OPTIONS: dict[str, dict[str, Any]] = {
    "self-attention": {},
    "causal self-attention": {"is_causal": True},
    "self-attention in a window": {"local_window_size": (40, 7)},
    "causal cross-attention from the end": {"is_causal": True, "align": "end"},
}


def _rows(lengths: np.ndarray, seed: int, *item: int) -> jrg.Ragged:
    """Random rows, and then spare slots that hold NaN."""
    values = np.random.default_rng(seed).standard_normal((lengths.sum() + 37, *item), np.float32)
    values[lengths.sum() :] = np.nan
    return jrg.from_lengths(values, lengths).astype(jnp.bfloat16)


def _cell(op: str, workload: str, function: Callable[..., Array], arrays: list[Array], *layouts: jrg.Ragged) -> Cell:
    """`function(*arrays, *layouts)`, and its gradient in `arrays` with the result as its own cotangent."""

    def passes(arrays: list[Array], *layouts: jrg.Ragged) -> Any:
        result, pull = jax.vjp(lambda *arrays: function(*arrays, *layouts), *arrays)
        return result, pull(result)

    def read(outcome: tuple[Any, Any]) -> list[np.ndarray]:
        outcome[0].throw()
        return [flat(leaf).astype(np.float32) for leaf in jax.tree.leaves(outcome[1])]

    def prepare(arrays: list[Array], **options: Any) -> Callable[[], Any]:
        return jitted(jrg.checked(passes), arrays, *layouts, **options)

    def check(found: list[np.ndarray]) -> None:
        for got, wanted in zip(found, expected(), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=0.03 * np.abs(wanted).max(), equal_nan=False)

    expected = functools.cache(lambda: read(prepare([x.astype(float) for x in arrays], kernels="xla")()))
    contenders = [
        Contender("jragged tuned", lambda: prepare(arrays, kernels="tuned", explain=True), "ours", read),
        Contender("jragged checked", lambda: prepare(arrays, kernels="xla"), "reference", read),
    ]
    return Cell(f"{op} and gradient, in bfloat16", workload, contenders, check)


def _attention(op: str, count: int) -> Cell:
    lengths = np.random.default_rng(0).integers(0, 256, (2, count))
    q, k, v = _rows(lengths[0], 0, 8, 64), *(_rows(lengths[int("cross" in op)], i, 2, 64) for i in (1, 2))

    def attend(q: Array, k: Array, v: Array, queries: jrg.Ragged, *others: jrg.Ragged) -> Array:
        keys = others[0] if others else queries
        operands = queries.with_values(q), keys.with_values(k), keys.with_values(v)
        return jrg.nn.attention(*operands, max_length=256, **_OPTIONS[op]).values

    workload = f"{count} rows of up to 255, 8 heads of 64 in 2 groups"
    return _cell(op, workload, attend, [q.values, k.values, v.values], q, *[k] * ("cross" in op))


def cells(scale: float) -> Iterator[Cell]:
    """Each way in which the kernels are called."""
    yield from (_attention(op, max(round(128 * scale), 2)) for op in _OPTIONS)
    count = max(round(64 * scale), 2)
    x, w = _rows(np.random.default_rng(0).integers(0, 512, count), 0, 512), over("", np.array([count]), 512, 512)
    arrays = [x.values, jnp.asarray(w.values / 16, x.dtype)]
    yield _cell("x @ w", f"{count} matrices of 512 × 512", lambda a, b, x: (x.with_values(a) @ b).values, arrays, x)
