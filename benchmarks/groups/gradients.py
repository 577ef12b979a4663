"""Forward and backward passes, against the peers that can differentiate."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jragged as jrg
from benchmarks.groups.ops import ours
from benchmarks.harness import Cell, Contender, close_to, flat, in_jragged
from benchmarks.peers import in_jax
from benchmarks.peers.in_numpy import Flat
from benchmarks.workloads import NAMES, Workload, workload


def with_gradient(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The result, and the gradient with the result as its own cotangent, so that no pass can be skipped."""

    def both(values: Any) -> Any:
        def first(values: Any) -> Any:
            result = function(values)
            return (
                result[0] if isinstance(result, tuple) else result.values if isinstance(result, jrg.Ragged) else result
            )

        result, pull = jax.vjp(first, values)
        return result, pull(result)[0]

    return both


def _oracle(op: str, w: Workload) -> np.ndarray:
    oracle = Flat(w, w.values.astype(np.float64))
    y = getattr(oracle, op)()
    if op == "softmax":
        return y * (y - Flat(w, y * y).sum()[w.ids])
    if op == "max":
        is_top = (oracle.v == y[w.ids]).astype(float)
        return is_top * (y / np.maximum(Flat(w, is_top).sum(), 1))[w.ids]
    if op == "standardise":  # The result's mean is 0, and its mean square is a little under 1.
        variance = Flat(w, (oracle.v - oracle.mean()[w.ids]) ** 2).mean()[w.ids] + 1e-6
        return y * 1e-6 / variance**1.5
    return y[w.ids] if op == "sum" else oracle.v


def _torch(op: str, w: Workload) -> Callable[[], Any]:
    import torch

    from benchmarks.peers import in_torch

    function, values = in_torch.segment_op(op, w), in_torch.tensor(w.values).requires_grad_()

    def both() -> Any:
        result = function(values)
        return result, torch.autograd.grad(result, values, result.detach())[0]

    return both


def _cell(op: str, w: Workload) -> Cell:
    def mine(x: jrg.Ragged, *more: Any) -> Any:
        return with_gradient(lambda values: ours(op, w)(x.with_values(values), *more))(x.values)

    def gradient(result: Any) -> np.ndarray:
        return flat(result[1])

    contenders = [
        *in_jragged(mine, w.x, *in_jax.extras(op, w), read=gradient),
        Contender("jax.ops", lambda: in_jax.segments(op, w, True, with_gradient), read=gradient),
        Contender(
            "padded JAX", lambda: in_jax.padded(op, w, with_gradient), read=lambda r: flat(np.asarray(r[1])[w.mask])
        ),
    ]
    if op == "standardise":  # Its result is not zero in the padding, which would come back as a cotangent.
        contenders = [contender for contender in contenders if contender.name != "padded JAX"]
    # torch.nested is left out: in torch 2.13 its gradients of sum and softmax over a ragged axis raise.
    if importlib.util.find_spec("torch"):
        contenders.append(Contender("torch", functools.partial(_torch, op, w), read=gradient))
    return Cell(f"{op} and gradient", w.name, contenders, close_to(_oracle(op, w), 1e-3, 2e-3))


def cells(scale: float = 1) -> Iterator[Cell]:
    for name in NAMES:
        for op in ("sum", "max", "softmax", "take"):
            yield _cell(op, workload(name, scale))
    yield _cell("standardise", workload("wide", scale))
