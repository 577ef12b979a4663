"""Awkward Array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import awkward as ak
import numpy as np

from benchmarks.harness import Contender, Unable, flat
from benchmarks.peers import K
from benchmarks.workloads import Workload


def _softmax(x: Any) -> Any:
    e = np.exp(x - ak.max(x, axis=1, keepdims=True, mask_identity=False))
    return e / ak.sum(e, axis=1, keepdims=True)


def _standardise(x: Any) -> Any:
    gap = x - ak.mean(x, axis=1, keepdims=True)
    return gap / np.sqrt(ak.mean(gap * gap, axis=1, keepdims=True) + 1e-6)


def _top_k(x: Any) -> Any:
    order = ak.argsort(x, axis=1, ascending=False)[:, :K]
    return ak.to_packed(x[order]), ak.to_packed(order)


def _prepare(op: str, w: Workload) -> Callable[[], Any]:
    x, rng, is_wide = ak.unflatten(w.values, w.lengths), np.random.default_rng(0), w.values.ndim > 1

    def padded() -> Any:
        width = w.padded.shape[1]
        return ak.to_numpy(ak.pad_none(x, width, axis=1, clip=True)).filled(0)

    def categorical() -> Any:
        noise = np.log(rng.standard_exponential(w.values.shape, np.float32) + 1e-30)
        return ak.argmax(x - ak.unflatten(noise, w.lengths), axis=1, mask_identity=False)

    ops = {
        "sum": lambda: ak.sum(x, axis=1),
        "mean": lambda: ak.mean(x, axis=1),
        "max": lambda: ak.max(x, axis=1, mask_identity=False),
        "argmax": lambda: ak.argmax(x, axis=1, mask_identity=False),
        "softmax": lambda: _softmax(x),
        "standardise": lambda: _standardise(x),
        "sort": lambda: ak.sort(x, axis=1),
        "argsort": lambda: ak.argsort(x, axis=1),
        "top_k": lambda: _top_k(x),
        "take": lambda: ak.to_packed(x[w.shuffle]),
        "filter": lambda: ak.to_packed(x[(x[:, :, 0] if is_wide else x) > 0]),
        "concatenate": lambda: ak.to_packed(ak.concatenate([x, x], axis=1)),
        "to_padded": padded,
        "categorical": categorical,
        "pairs": lambda: ak.unzip(ak.to_packed(ak.combinations(x, 2))),
    }
    if op not in ops or (is_wide and op == "top_k"):
        raise Unable
    return ops[op]


def _read(result: Any) -> np.ndarray:
    return flat([ak.to_numpy(ak.ravel(part)) for part in (result if isinstance(result, tuple) else [result])])


def contenders(op: str, w: Workload) -> list[Contender]:
    return [Contender("Awkward", lambda: _prepare(op, w), read=_read)]
