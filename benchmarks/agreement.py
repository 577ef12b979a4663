"""Checks the ops of the test suite's tables on JAX's default device."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jragged as jrg

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
op_table, sharded_ops = map(importlib.import_module, ("op_table", "sharded_ops"))

# These fit one capacity, so each op compiles once: mixed rows, only empty ones, and no spare slot.
_LAYOUTS = (op_table.LENGTHS, (0,) * 6, (6, 6, 2, 0, 1, 5))
# A TPU's exponential and logarithm are less exact than a CPU's.
_TOLERANCE = 1e-3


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


def checks() -> dict[str, Callable[[], None]]:
    """Functions that raise if the device is wrong, by name."""
    calls = {f"{op.name}'s gradient": lambda x, *_, op=op: op.fn(x) for op in op_table.OPS if op.differentiable}
    calls |= sharded_ops.LAYERS | sharded_ops.ONE_KEY
    return {
        **{f"{op.name} against NumPy": functools.partial(_against_numpy, op) for op in op_table.OPS},
        **{f"{name} against the CPU": functools.partial(_against_the_cpu, name, call) for name, call in calls.items()},
        "failed check under checked": _failure_is_returned,
        "failed check under jit": _failure_is_not_silent,
    }
