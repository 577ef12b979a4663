"""Attention, one matrix a row, and embedding bags."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

import jragged as jrg
from benchmarks.harness import Cell, Contender, Unable, close_to, flat, in_jragged, jitted
from benchmarks.peers.in_torch import tensor
from benchmarks.workloads import Workload, federalist_lengths, over
from jragged._core import dtypes


def _rows(w: Workload) -> list[np.ndarray]:
    return [w.values[start:stop] for start, stop in itertools.pairwise(w.offsets)]


def _exact_attention(row: np.ndarray, backward: bool) -> np.ndarray:
    """Self-attention on one row in NumPy, or its gradient with the result as its own cotangent."""
    x, scale = row.astype(np.float64).swapaxes(0, 1), row.shape[-1] ** -0.5
    weights = np.exp(x @ x.mT * scale)
    weights /= weights.sum(-1, keepdims=True)
    result = weights @ x
    if backward:
        slopes = weights * (result @ x.mT - (result * result).sum(-1, keepdims=True)) * scale
        result = weights.mT @ result + (slopes + slopes.mT) @ x
    return result.swapaxes(0, 1)


def _torch_attention(w: Workload, how: str, backward: bool) -> Callable[[], Any]:
    attend, lengths = functional.scaled_dot_product_attention, w.lengths.tolist()
    values = tensor(w.padded if how == "padded" else w.values).requires_grad_(backward)
    mask, offsets = tensor(w.mask), tensor(w.offsets)

    def forward() -> torch.Tensor:
        if how == "loop":
            rows = (row.transpose(0, 1)[None] for row in values.split(lengths))
            return torch.cat([attend(x, x, x)[0].transpose(0, 1) for x in rows])
        if how == "padded":
            x = values.transpose(1, 2)
            return attend(x, x, x, mask[:, None, None]).transpose(1, 2)
        x = torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths))
        return attend(q := x.transpose(1, 2), q, q).transpose(1, 2).values()

    def both() -> torch.Tensor:
        result = forward()
        cotangent = result.detach() * mask[..., None, None] if how == "padded" else result.detach()
        try:
            return torch.autograd.grad(result, values, cotangent)[0]
        except (RuntimeError, NotImplementedError) as error:
            raise Unable("no gradient on this device") from error

    return both if backward else forward


def _attention(backward: bool) -> Cell:
    w = over("128 sentences, 6 heads of 64", np.random.default_rng(0).choice(federalist_lengths(), 128, False), 6, 64)

    def passes(function: Callable[[Any], Any], values: Any) -> Any:
        if not backward:
            return function(values)
        result, pull = jax.vjp(function, values)
        return pull(result)[0]

    def mine(x: jrg.Ragged, **options: Any) -> Any:
        return passes(lambda values: jrg.nn.attention(*[x.with_values(values)] * 3, **options).values, x.values)

    def padded(values: Any, lengths: Any) -> Any:
        return passes(
            lambda x: jax.nn.dot_product_attention(x, x, x, query_seq_lengths=lengths, key_value_seq_lengths=lengths),
            values,
        )

    def unpad(result: Any) -> np.ndarray:
        return flat(result).reshape(w.padded.shape)[w.mask].ravel()

    check = close_to([_exact_attention(row, backward) for row in _rows(w)], 1e-3, 1e-3)
    _, bounded = in_jragged(functools.partial(mine, max_length=int(w.lengths.max())), w.x)
    jragged = [*in_jragged(mine, w.x), dataclasses.replace(bounded, name=f"{bounded.name}, with max_length")]
    in_jax = Contender("padded JAX", lambda: jitted(padded, w.padded, w.lengths.astype(np.int32)), read=unpad)
    in_torch = [
        Contender("torch loop", lambda: _torch_attention(w, "loop", backward)),
        Contender("padded torch", lambda: _torch_attention(w, "padded", backward), read=unpad),
        Contender("torch.nested", lambda: _torch_attention(w, "nested", backward)),
    ]
    xla = Contender("jragged xla", lambda: jitted(mine, w.x, kernels="xla"), "reference")
    op = "attention and gradient" if backward else "attention"
    return Cell(op, w.name, [*jragged, xla, in_jax, *in_torch], check)


def _experts() -> Cell:
    rng = np.random.default_rng(0)
    w = over("8,192 items, 64 matrices of 256 × 256", rng.multinomial(8192, rng.dirichlet(np.full(64, 5))), 256)
    matrices = rng.standard_normal((64, 256, 256), np.float32)
    expected = [row.astype(np.float64) @ matrix for row, matrix in zip(_rows(w), matrices, strict=True)]
    contenders = [
        *in_jragged(lambda x, m: x @ m, w.x, matrices),
        Contender("jragged xla", lambda: jitted(lambda x, m: x @ m, w.x, matrices, kernels="xla"), "reference"),
        Contender("one dense matmul", lambda: jitted(jnp.matmul, w.values, matrices[0]), read=None),
        Contender("lax.ragged_dot", lambda: jitted(jax.lax.ragged_dot, w.values, matrices, w.lengths.astype(np.int32))),
    ]
    return Cell("x @ w, one matrix a row", w.name, contenders, close_to(expected, 1e-3, 1e-3), 0.5)


def _bag(mode: Any) -> Cell:
    rng = np.random.default_rng(0)
    lengths = federalist_lengths()
    table, ids = rng.standard_normal((50_000, 128), np.float32), rng.integers(0, 50_000, lengths.sum(), np.int32)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    # Both read the very same memory, since its page size decides the speed of random reads.
    table = dtypes.private_copy("benchmarks", table)
    expected = [getattr(table[ids[a:b]].astype(np.float64), mode)(0) for a, b in itertools.pairwise(offsets)]
    mine = functools.partial(jrg.nn.embedding_bag, mode=mode), table, jrg.from_offsets(ids, offsets)

    def in_torch() -> Callable[[], Any]:
        tensors = tensor(ids), tensor(table), tensor(offsets)
        return lambda: functional.embedding_bag(*tensors, mode=mode, include_last_offset=True)

    contenders = [
        *in_jragged(*mine),
        Contender("jragged xla", lambda: jitted(*mine, kernels="xla"), "reference"),
        Contender("torch", in_torch),
    ]
    return Cell(f"embedding_bag, {mode}", "5,594 sentences, table 50,000 × 128", contenders, close_to(expected))


def _build(dtype: Any) -> Cell:
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 30_000, n).astype(dtype) for n in rng.integers(32, 256, 10_000)]
    tensors = [torch.from_numpy(row) for row in rows]
    contenders = [
        Contender("jragged", lambda: lambda: jrg.asarray(rows), "ours"),
        *(
            Contender(
                f"torch.nested {name}",
                lambda layout=layout: lambda: torch.nested.nested_tensor(tensors, layout=layout),
                read=lambda x: flat(x.values()),
            )
            for name, layout in (("strided", torch.strided), ("jagged", torch.jagged))
        ),
    ]
    return Cell("build", f"10,000 NumPy rows of {np.dtype(dtype)}", contenders, close_to(rows))


def layers() -> Iterator[Cell]:
    """The cells that run on a device."""
    yield _attention(backward=False)
    yield _attention(backward=True)
    yield _experts()
    yield from map(_bag, ("sum", "mean", "max"))


def cells() -> Iterator[Cell]:
    yield from layers()
    yield from map(_build, (np.float32, np.int64))
