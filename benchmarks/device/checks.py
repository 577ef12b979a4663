"""Checks jragged on JAX's default device: first what is likeliest to fail, and then the test suite's tables of ops."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jragged as jrg
from benchmarks.device.fallbacks import on_tuned_kernels
from benchmarks.groups.gradients import with_gradient
from jragged._kernels.tuned import cudnn, trial
from jragged._kernels.tuned.ptx import table

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
op_table, sharded_ops = map(importlib.import_module, ("op_table", "sharded_ops"))

# These fit one capacity, so each op compiles once: mixed rows, only empty ones, and no spare slot.
_LAYOUTS = (op_table.LENGTHS, (0,) * 6, (6, 6, 2, 0, 1, 5))
# A TPU's exponential and logarithm are less exact than a CPU's.
_TOLERANCE = 1e-3

Layer: TypeAlias = tuple[Callable[..., Array], list[Array], list[jrg.Ragged]]
"""`function(arrays, *layouts)`, the arrays by which it is differentiated, and the layouts that give them rows."""


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = jax.jit(jrg.checked(function))

    def call(*operands: Any) -> Any:
        error, result = compiled(*operands)
        error.throw()
        return result

    return call


def _against_numpy(op: Any) -> None:
    function = _checked(op.fn)
    for item in [(), (3,)] if op.items else [()]:
        for lengths in _LAYOUTS:
            rows = op_table.random_rows(lengths, item)
            op_table.assert_same(function(op_table.ragged(rows)), op.oracle(rows, item), op.name, _TOLERANCE)


def _against_the_cpu(name: str, call: Callable[..., Any]) -> None:
    """For what NumPy has no form of. The test suite checks the CPU's results."""
    function = _checked(sharded_ops.with_gradient(call, 1))
    operands = op_table.ragged(op_table.random_rows()), sharded_ops.shared_operands()
    expected = function(*jax.device_put(operands, jax.devices("cpu")[0]))
    op_table.assert_same(function(*operands), expected, name, _TOLERANCE)


def _failure_is_returned() -> None:
    error, _ = jax.jit(jrg.checked(lambda x: x[:, 0]))(jrg.asarray([[1.0], []]))
    assert "out of range" in (error.get() or ""), "jragged.checked missed an index out of range"


def _failure_is_not_silent() -> None:
    try:
        result = np.asarray(jax.jit(lambda x: x[:, 0])(jrg.asarray([[1.0], []])))
    except Exception as error:
        assert "out of range" in str(error), error
    else:
        assert np.isnan(result).all(), f"an index out of range gave {result}"
    assert jrg.asarray([[1.0], []]).sum(1).tolist() == [1, 0], "the device is wrong after a failed check"


def _trial(why_unusable: Callable[[], str | None]) -> str:
    reason = why_unusable()
    assert reason is None or trial.nvidia_gpu() is None, reason
    return "passed" if reason is None else f"tuned falls back to xla: {reason}"


def _rows(lengths: np.ndarray, seed: int, *item: int) -> jrg.Ragged:
    """Random rows, and then spare slots that hold NaN."""
    values = np.random.default_rng(seed).standard_normal((lengths.sum() + 37, *item), np.float32)
    values[lengths.sum() :] = np.nan
    return jrg.from_lengths(values, lengths)


def _attention(*, is_cross: bool = False, **options: Any) -> Layer:
    lengths = np.random.default_rng(0).integers(100, 256, (2, 12)) * (np.arange(12) != 5)
    q = _rows(lengths[0], 0, 8, 64)
    k, v = (_rows(lengths[int(is_cross)], seed, 2, 64) for seed in (1, 2))

    def attend(arrays: list[Array], queries: jrg.Ragged, keys: jrg.Ragged) -> Array:
        keys = keys if is_cross else queries
        return jrg.nn.attention(queries.with_values(arrays[0]), *map(keys.with_values, arrays[1:]), **options).values

    return attend, [q.values, k.values, v.values], [q, k]


def _matmul() -> Layer:
    rng = np.random.default_rng(0)
    x = _rows(rng.integers(0, 512, 8), 0, 256)
    matrices = jnp.asarray(rng.standard_normal((8, 256, 256), np.float32) / 16)
    return (lambda arrays, x: (x.with_values(arrays[0]) @ arrays[1]).values), [x.values, matrices], [x]


_LAYERS: dict[str, Callable[[], Layer]] = {
    "attention": functools.partial(_attention, max_length=256),
    "attention with no bound": _attention,
    "x @ w": _matmul,
    "causal attention": functools.partial(_attention, max_length=256, is_causal=True),
    "attention in a window": functools.partial(_attention, max_length=256, local_window_size=(40, 7)),
    "cross-attention from the end": functools.partial(
        _attention, max_length=256, is_cross=True, is_causal=True, align="end"
    ),
}


def _error(layer: Layer, dtype: Any) -> float:
    """The largest relative error of a result and its gradients on the device, against float32 on the CPU."""
    function, arrays, layouts = layer
    arrays = [array.astype(dtype) for array in arrays]

    def passes(arrays: list[Array], *layouts: jrg.Ragged) -> Any:
        return with_gradient(lambda arrays: function(arrays, *layouts))(arrays)

    wide = [array.astype(np.float32) for array in arrays]
    expected = _checked(passes)(*jax.device_put((wide, *layouts), jax.devices("cpu")[0]))
    found = _checked(passes)(arrays, *layouts)
    pairs = zip(jax.tree.leaves(found), map(np.asarray, jax.tree.leaves(expected)), strict=True)
    return float(np.max([np.abs(np.asarray(a, np.float32) - b).max() / np.abs(b).max() for a, b in pairs]))


def _in_float32(name: str) -> str:
    """By default JAX multiplies float32 in TF32 on a GPU, and in bfloat16 on a TPU."""
    usual = _error(_LAYERS[name](), np.float32)
    with jax.default_matmul_precision("highest"):
        exact = _error(_LAYERS[name](), np.float32)
    text = f"errors of {usual:.1e} at the default precision and {exact:.1e} at the highest"
    assert usual < (0.03 if jax.default_backend() == "tpu" else 0.005) and exact < _TOLERANCE / 10, text
    return f"passed, with {text}"


def _tuned_layer(name: str) -> str:
    with on_tuned_kernels() as notes:
        error = _error(_LAYERS[name](), jnp.bfloat16)
    assert error < 0.03, f"the error is {error:.1e}"
    return "; ".join([f"passed, with an error of {error:.1e}", *notes])


def _exactly(check: Callable[..., None], *operands: Any) -> None:
    with jax.default_matmul_precision("highest"):
        check(*operands)


def _tuned(check: Callable[[], None]) -> str:
    with on_tuned_kernels() as notes:
        check()
    return "; ".join(["passed", *notes])


def first() -> dict[str, Callable[[], str | None]]:
    """The checks of what is likeliest to fail. Each raises if the device is wrong, and may return a remark."""
    return {
        "failed check under jit": _failure_is_not_silent,
        "failed check under checked": _failure_is_returned,
        "trial of the segment kernels": functools.partial(_trial, table.why_unusable),
        "trial of cuDNN": functools.partial(_trial, cudnn.why_unusable),
        **{f"{name} in TF32": functools.partial(_in_float32, name) for name in list(_LAYERS)[:3]},
        **{f"tuned {name} in bfloat16": functools.partial(_tuned_layer, name) for name in _LAYERS},
    }


def of_every_op() -> dict[str, Callable[[], str | None]]:
    """The checks of each op and its gradient: on the default kernels, and then on the tuned ones."""
    calls = {f"{op.name}'s gradient": lambda x, *_, op=op: op.fn(x) for op in op_table.OPS if op.differentiable}
    calls |= sharded_ops.LAYERS | sharded_ops.ONE_KEY
    checks = {f"{op.name} against NumPy": functools.partial(_exactly, _against_numpy, op) for op in op_table.OPS}
    for name, call in calls.items():
        checks[f"{name} against the CPU"] = functools.partial(_exactly, _against_the_cpu, name, call)
    return {**checks, **{f"tuned {name}": functools.partial(_tuned, check) for name, check in checks.items()}}
