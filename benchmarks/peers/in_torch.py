"""`torch.segment_reduce` and jagged `torch.nested` tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.harness import Contender, Unable, flat, require_memory
from benchmarks.workloads import Workload


def tensor(array: np.ndarray) -> torch.Tensor:
    """`array` on the kind of device that JAX uses. A time from another device would compare nothing."""
    if jax.default_backend() == "cpu":
        return torch.from_numpy(array)
    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        raise Unable("PyTorch cannot use this device")
    return torch.from_numpy(array).to("cuda")


def segment_op(op: str, w: Workload) -> Callable[[torch.Tensor], Any]:
    """`op` as a function of the flat values."""
    offsets, ids = tensor(w.offsets), tensor(w.ids)
    lengths, rows = offsets.diff(), tensor(w.shuffle).long()

    def fold(v: torch.Tensor, how: str) -> torch.Tensor:
        return torch.segment_reduce(v, how, offsets=offsets, unsafe=True)

    def softmax(v: torch.Tensor) -> torch.Tensor:
        e = torch.exp(v - fold(v.detach(), "max").index_select(0, ids))
        return e / fold(e, "sum").index_select(0, ids)

    def standardise(v: torch.Tensor) -> torch.Tensor:
        gap = v - fold(v, "mean").index_select(0, ids)
        return gap * torch.rsqrt(fold(gap * gap, "mean") + 1e-6).index_select(0, ids)

    def take(v: torch.Tensor) -> torch.Tensor:
        counts = lengths[rows]
        shifts = torch.repeat_interleave(offsets[rows] - (counts.cumsum(0) - counts), counts, output_size=len(v))
        return v.index_select(0, shifts + torch.arange(len(v), device=v.device))

    if op in ("sum", "mean", "max"):
        return lambda v: fold(v, op)
    if op not in ("softmax", "standardise", "take"):
        raise Unable
    return {"softmax": softmax, "standardise": standardise, "take": take}[op]


NESTED: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "sum": lambda x: x.sum(1),
    "mean": lambda x: x.mean(1, keepdim=True),
    "max": lambda x: x.amax(1),
    "argmax": lambda x: x.argmax(1),
    "softmax": lambda x: x.softmax(1).values(),
    "to_padded": lambda x: x.to_padded_tensor(0.0),
}


def nested_op(op: str, w: Workload) -> Callable[[torch.Tensor], Any]:
    """`op` on a nested tensor over the flat values."""
    if op not in NESTED:
        raise Unable
    longest, offsets = int(w.lengths.max()), tensor(w.offsets)
    # On CPU it pads.
    require_memory(w.nrows * longest * w.values[0].size)
    return lambda v: NESTED[op](
        torch.nested.nested_tensor_from_jagged(v, offsets, min_seqlen=int(w.lengths.min()), max_seqlen=longest)
    )


def contenders(op: str, w: Workload) -> list[Contender]:
    def prepare(make: Any) -> Callable[[], Any]:
        function, values = make(op, w), tensor(w.values)
        return lambda: function(values)

    return [
        Contender("torch", lambda: prepare(segment_op), read=flat),
        Contender("torch.nested", lambda: prepare(nested_op)),
    ]
