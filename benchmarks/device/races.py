"""Times jragged beside what people write by hand, and beside a copy of the same input.

Dispatch takes longer than a quick kernel, and one input fits a GPU's cache. So each program makes its call on several
copies of the operands, which together do not fit, and runs several times before anyone waits for it.
"""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jragged as jrg
from benchmarks import harness
from benchmarks.accelerator import cases
from benchmarks.device.fallbacks import on_tuned_kernels
from benchmarks.groups import ops
from benchmarks.harness import FAILED, Cell, Contender, Timing, Unable, flat
from benchmarks.results import number
from benchmarks.workloads import NAMES, Workload, workload

_BEYOND_CACHE = 2**27  # An H100 has 50 MB of L2 cache.
_MOST_COPIES = 8
_RUNS = 4

_FIRST = ("sum", "softmax", "attention", "attention and gradient")
_THEN = ("cumsum", "embedding_bag", "softmax and gradient", "per-row matmul", "max", "argmax", "sort", "take", "filter")


def _filled(operands: Any) -> Any:
    """`operands` on the device, with random numbers for those that are only types."""
    rng = np.random.default_rng(0)

    def fill(leaf: Any) -> Array:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            leaf = (rng.random(leaf.shape, np.float32) - 0.5).astype(leaf.dtype)
        return jnp.asarray(leaf)

    return jax.tree.map(fill, operands)


def _repeated(run: Callable[[], Sequence[Any]]) -> Callable[[], Any]:
    def call() -> Any:
        for _ in range(_RUNS - 1):
            run()
        return run()[-1]

    return call


def _in_jax(copies: int, function: Callable[..., Any], *operands: Any) -> Callable[[], Any]:
    inputs = [jax.tree.map(jnp.copy, operands) for _ in range(copies)]
    # One trace serves all the copies.
    once = jax.jit(function)
    program = jax.jit(lambda inputs: [once(*own) for own in inputs]).lower(inputs).compile()
    return _repeated(lambda: program(inputs))


def _padded(x: jrg.Ragged, *buffers: Array) -> list[Array]:
    harness.require_memory(x.nrows * int(x.lengths.max()) * buffers[0][0].size)
    return [jrg.to_padded(x.with_values(buffer)) for buffer in buffers]


def _attention_peers(job: str, copies: int, x: jrg.Ragged, k: Array, v: Array) -> list[Contender]:
    """They get their data padded or packed for free. Their results have other shapes, and are not checked."""
    longest = int(x.lengths.max())

    def padded(implementation: Any) -> Callable[[], Any]:
        def passes(lengths: Array, *arrays: Array) -> Any:
            options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "implementation": implementation}
            result, vjp = jax.vjp(functools.partial(jax.nn.dot_product_attention, **options), *arrays)
            return (result, vjp(result)) if "gradient" in job else result

        if implementation == "xla":
            harness.require_memory(x.nrows * longest**2 * k.shape[1])
        elif jax.default_backend() != "gpu":
            raise Unable("no GPU")
        return _in_jax(copies, passes, jnp.maximum(x.lengths, 1), *_padded(x, x.values, k, v))

    def varlen() -> Callable[[], Any]:
        if jax.default_backend() != "gpu" or importlib.util.find_spec("torch") is None:
            raise Unable("no PyTorch on a GPU")
        import torch
        from torch.nn.attention.varlen import varlen_attn

        from benchmarks.peers.in_torch import tensor

        offsets = tensor(np.array(x.offsets))
        inputs = [
            [
                tensor(np.array(array, np.float32)).bfloat16().requires_grad_("gradient" in job)
                for array in (x.values, k, v)
            ]
            for _ in range(copies)
        ]

        def passes(q: Any, k: Any, v: Any) -> Any:
            result: Any = varlen_attn(q, k, v, offsets, offsets, longest, longest)
            return torch.autograd.grad(result, (q, k, v), result) if "gradient" in job else result

        return _repeated(lambda: [passes(*own) for own in inputs])

    return [
        Contender("padded", lambda: padded("xla"), read=None),
        Contender("padded cuDNN", lambda: padded("cudnn"), read=None),
        Contender("torch varlen", varlen, read=None),
    ]


def _in_torch(op: str, w: Workload, copies: int) -> Callable[[], Any]:
    if importlib.util.find_spec("torch") is None:
        raise Unable("not installed")
    from benchmarks.peers import in_torch

    function = in_torch.segment_op(op, w)
    inputs = [in_torch.tensor(w.values).clone() for _ in range(copies)]
    return _repeated(lambda: [function(values) for values in inputs])


def _like_the_definition(function: Callable[..., Any], operands: Sequence[Any]) -> Callable[[Any], None]:
    """A check against the XLA kernels in full float32. Products may round their operands to as few as 8 bits."""

    @functools.cache
    def expected() -> np.ndarray:
        wide = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x, operands)
        with jax.default_matmul_precision("highest"), jrg.options(kernels="xla"):
            return flat(jax.jit(function)(*wide))

    def check(found: np.ndarray) -> None:
        error = np.linalg.norm(found.astype(np.float32) - expected()) / np.linalg.norm(expected())
        assert error < 0.02, f"the relative error is {error:.2g}"

    return check


def _read_checked(outcome: tuple[Any, Any]) -> np.ndarray:
    outcome[0].throw()
    return flat(outcome[1])


def _cell(job: str, name: str, scale: float, notes: list[str]) -> tuple[Cell, int]:
    """The race, and how many calls each contender makes at a time."""
    programs = cases.case(job, name, scale)
    function, *operands = programs.ours
    operands = _filled(operands)
    arrays = jax.tree.leaves([operands, jax.eval_shape(function, *operands)])
    size = sum(array.size * array.dtype.itemsize for array in arrays)
    copies = min(math.ceil(_BEYOND_CACHE * scale / size) + 1, _MOST_COPIES)

    def tuned() -> Callable[[], Any]:
        with on_tuned_kernels() as fallbacks:
            call = _in_jax(copies, jrg.checked(function), *operands)
        notes.extend(fallbacks)
        return call

    def copy(*arrays: Array) -> list[Array]:
        return [array + 1 for array in arrays]

    contenders = [
        Contender("jragged", lambda: _in_jax(copies, jrg.checked(function), *operands), "ours", _read_checked),
        Contender("jragged tuned", tuned, "reference", _read_checked),
        Contender("copy", lambda: _in_jax(copies, copy, *jax.tree.leaves(operands)), "reference", None),
    ]
    is_segment_op = job in (*ops.SEGMENT_OPS, *ops.SELECTION_OPS)
    if "attention" in job:
        contenders += _attention_peers(job, copies, *operands)
    elif job != "per-row matmul" or name == "experts":  # On a GPU, `ragged_dot` multiplies each item by every matrix.
        plain, *given = programs.plain
        peer = "lax.ragged_dot" if "matmul" in job else "jax.ops"
        read = flat if is_segment_op and job != "filter" else None
        contenders.append(Contender(peer, lambda: _in_jax(copies, plain, *_filled(given)), read=read))
    if not is_segment_op:
        return Cell(job, name, contenders, _like_the_definition(function, operands)), copies * _RUNS
    w = workload(name, scale)
    contenders.append(Contender("torch", lambda: _in_torch(job, w, copies)))
    return Cell(job, name, contenders, ops.checker(job, w)), copies * _RUNS


def _shown(name: str, timing: Timing, calls: int) -> str:
    if not timing.unable:
        return f"{name} {number(timing.best / calls * 1e6)}"
    if timing.role == "peer":
        return f"{name} – ({timing.unable.removeprefix(f'{FAILED}: ')})"
    return timing.unable


def _prepare(job: str, name: str, scale: float, rounds: int) -> Callable[[], str]:
    """Compiles and checks each contender. The result times them."""
    notes: list[str] = []
    cell, calls = _cell(job, name, scale, notes)
    timings, ready = harness.warm_up(cell, keep_going=True)

    def race() -> str:
        harness.time_in_turns(timings, ready, rounds)
        times = [_shown(name, timing, calls) for name, timing in timings.items() if timing.unable != "no such op"]
        return " | ".join([*times, *notes])

    return race


def by_name(scale: float, rounds: int) -> dict[str, Callable[[], Callable[[], str]]]:
    """The races, with the most telling first."""
    cells = [(job, name) for job in (*_FIRST, *_THEN) for name in NAMES]
    cells[cells.index(("per-row matmul", "short"))] = ("per-row matmul", "experts")
    return {f"{job} {name}": functools.partial(_prepare, job, name, scale, rounds) for job, name in cells}
