"""Run-time checks that raise from compiled code.

A check returns an int32 zero. The caller adds it to the offsets or indices that the op consumes, so the check runs
whenever the result is used, under `grad` too, and goes away with dead code.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jragged._core import kernel_sets, lowering
from jragged._core.options import chosen_kernels, use_checks

_FAILURE = re.compile(r"(ValueError|IndexError|OverflowError): (jragged\.[^\n]*)")


class TracedSizeError(TypeError, ValueError):
    """A result's shape depends on data that is being traced."""


class _Count(threading.local):
    traced = 0


count = _Count()
"""How many checks this thread has traced, which tells an eager call whether it must wait for one."""


@dataclasses.dataclass(frozen=True)
class _Failure:
    error: type[Exception]
    message: str
    explain: Callable[..., Sequence[Array]] | None = dataclasses.field(repr=False)

    def numbers(self, bad: Array, *operands: Array) -> Array:
        """The numbers for the message, from the first batch member that failed."""
        explain = self.explain or (lambda *scalars: scalars)

        def one(_: Array, *operands: Array) -> Array:
            return jnp.stack([jnp.int32(0), *(jnp.asarray(n).astype(jnp.int32) for n in explain(*operands))])

        table = lowering.vmap_leading(one, bad.ndim)(bad, *operands)
        return table.reshape(bad.size, -1)[jnp.argmax(bad.ravel())]

    def exception(self, numbers: Any) -> Exception:
        found = np.asarray(numbers)[1:]
        return self.error(re.sub(r"\{(\d)\}", lambda match: str(found[int(match[1])]), self.message))


def require(
    bad: Array,
    error: type[Exception],
    message: str,
    *operands: Any,
    explain: Callable[..., Sequence[Array]] | None = None,
) -> Array | int:
    """Zero, or raise `error` when the program runs if the scalar `bad` is true.

    Args:
        bad: Whether the input is wrong.
        error: ValueError, IndexError or OverflowError.
        message: One line that starts with `jragged.`. `{0}`, `{1}` and so on stand for integers.
        operands: Those integers, or the integer arrays that `explain` takes.
        explain: Finds the integers. It runs only on failure, and must not close over arrays.
    """
    if not use_checks():
        return 0
    count.traced += 1
    arrays = lowering.vary_together(bad, *map(jnp.asarray, operands))
    return _check_p.bind(*arrays, failure=_Failure(error, message, explain), kernels=chosen_kernels())


def guard(offsets: Array, zero: Array | int) -> Array:
    """`offsets + zero` for new offsets. XLA writes their leading 0 in place, at a position that it cannot foresee."""
    return offsets if isinstance(zero, int) else lax.dynamic_update_index_in_dim(offsets, zero, zero, 0)


def at_first(flags: Array, *arrays: Array) -> list[Array]:
    """For `explain` functions: the flat position of the first true flag, and each array's entry there."""
    if flags.size == 0:
        return [jnp.int32(0)] * (1 + len(arrays))
    position = jnp.argmax(flags.ravel())
    return [position, *(jnp.broadcast_to(array, flags.shape).ravel()[position] for array in arrays)]


def original_error(error: Exception) -> Exception | None:
    """The exception that a failed check inside compiled code stands for, if `error` is one."""
    found = _FAILURE.findall(str(error))
    return getattr(builtins, found[-1][0])(found[-1][1]) if found else None


def _check_now(bad: Array, *operands: Array, failure: _Failure, kernels: str) -> Array:
    if jax.device_get(bad).any():
        raise failure.exception(failure.numbers(*map(jnp.asarray, jax.device_get((bad, *operands)))))
    return jnp.any(bad).astype(jnp.int32)


def _check_batched(axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    if any(axis is not None for axis in axes):
        operands = lowering.batch_at_front(axis_data, operands, axes)
    return _check_p.bind(*operands, **params), None


def _lower_check(ctx: mlir.LoweringRuleContext, *operands: Any, failure: _Failure, kernels: str) -> Any:
    def fail(*operands: Array) -> Array:
        return _raise_p.bind(failure.numbers(*operands), failure=failure, kernels=kernels)

    def check(bad: Array, *operands: Array) -> list[Array]:
        if bad.size == 0:
            return [jnp.int32(0)]
        return [lax.cond(bad.any(), fail, lambda *_: jnp.int32(0), bad, *operands)]

    return lowering.lower_untyped(ctx, check, *operands)


def _lower_raise(ctx: Any, numbers: Any, *, failure: _Failure, kernels: str, platform: str | None) -> Any:
    return kernel_sets.lower(ctx, [numbers], "raise", kernels, platform, 0, {"failure": failure})


def _zero_aval(like: Any, *_: Any, **__: Any) -> Any:
    return lowering.result_aval(like, 0, (), np.dtype(np.int32))


_check_p = Primitive("jragged_check")
_check_p.def_impl(_check_now)
_check_p.def_abstract_eval(_zero_aval)
batching.fancy_primitive_batchers[_check_p] = _check_batched
mlir.register_lowering(_check_p, _lower_check, cacheable=False)

_raise_p = Primitive("jragged_raise")
_raise_p.def_abstract_eval(_zero_aval)
for _platform in kernel_sets.PLATFORMS:
    mlir.register_lowering(_raise_p, functools.partial(_lower_raise, platform=_platform), _platform, cacheable=False)
