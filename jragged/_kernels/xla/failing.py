"""What a check does on each platform. `_checks.checks` has the table of that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir

from jragged._checks import checks, deferred, exporting, failures
from jragged._checks.failures import Failure
from jragged._core import dtypes, jax_internals
from jragged._core.kernel_sets import Call, Implementation
from jragged._kernels import raising, slots
from jragged._kernels.in_jax import in_jax
from jragged._kernels.moving.rows import any_true
from jragged._kernels.xla import handlers

_RECORD_TYPE = jax.ShapeDtypeStruct((failures.RECORD,), np.int32)


def _raise_by_callback(ctx: Any, record: Any, *, messages: Any, has_side_effect: bool) -> Any:
    def callback(record: np.ndarray) -> Any:
        raise failures.exception(record, {message.code: message for message in messages})

    # With no sharding the callback runs on every device, so none is left waiting in a collective.
    avals = ctx.avals_in, ctx.avals_out
    return mlir.emit_python_callback(
        ctx, callback, None, [record], *avals, has_side_effect=has_side_effect, returns_token=False
    )[0]


def _raise_by_handler(ctx: Any, record: Any, *, messages: Any, has_side_effect: bool) -> Any:
    return jax.ffi.ffi_lowering(handlers.registered(handlers.RAISE), has_side_effect=has_side_effect)(ctx, record)


def _defer_by_callback(record: Array) -> Array:
    return jax.pure_callback(lambda record: deferred.defer(np.asarray(record)), _RECORD_TYPE, record)


def _defer_by_handler(record: Array) -> Array:
    return jax.ffi.ffi_call(handlers.registered(handlers.DEFER), _RECORD_TYPE)(record)


_RAISERS = {"cpu": raising.raiser(_raise_by_handler), "gpu": raising.raiser(_raise_by_callback)}
_EARLY_ON_CPU = raising.raising_by(_raise_by_handler)
RECORD = in_jax(checks.first_record)


def _raise_damage(react: Callable[[Array], Array], own: Sequence[Failure], arrays: Sequence[Array]) -> Array:
    """On a CPU, all other checks have raised in their early turn."""
    passed = raising.after_early_checks(*arrays, checks=own)
    late_checks, late_arrays = checks.without_early_turn(own, arrays)
    return passed + raising.on_failure(react, late_checks, late_arrays) if late_checks else passed


def _can_reach_host(ctx: Any, call: Call) -> bool:
    if call.platform is None or call.is_exported:
        return False
    return call.platform == "cpu" or jax_internals.has_backend(ctx)


def _lower_early(ctx: Any, call: Call, operands: Sequence[Any]) -> Any:
    raises = call.platform == "cpu" and _can_reach_host(ctx, call)
    return (_EARLY_ON_CPU if raises else raising.NOTHING).lower(ctx, call, operands)


def _lower_late(ctx: Any, call: Call, operands: Sequence[Any]) -> Any:
    if call.is_exported and not all(check.is_only_late for check in call.params["checks"]):
        exporting.note_check(is_mapped=call.operands[0].ndim > 0)
    if not _can_reach_host(ctx, call):
        return RECORD.lower(ctx, call, operands)
    axes = raising.split_axes()
    verdict: Callable[[Sequence[Failure], Sequence[Array]], Array]
    if call.platform == "tpu" or (axes and not jax_internals.is_directly_in_shard_map(axes)):
        defer = _defer_by_handler if call.platform == "cpu" else _defer_by_callback
        verdict = functools.partial(raising.on_failure, defer)
    elif call.platform == "cpu" and not axes:
        verdict = functools.partial(_raise_damage, _RAISERS["cpu"](ctx, call))
    else:
        verdict = functools.partial(raising.on_failure, _RAISERS[str(call.platform)](ctx, call), axes=axes)
    return in_jax(lambda *arrays, checks: verdict(checks, arrays)).lower(ctx, call, operands)


def _mark(dtype: np.dtype) -> Any:
    """What JAX's own gather gives for an index that is out of range."""
    if dtypes.is_inexact(dtype):
        return np.nan
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return jnp.iinfo(dtype).min
    return True if dtype == np.bool_ else np.array(jnp.iinfo(dtype).max, dtype)


def poison(array: Array, record: Array, *, is_offsets: bool) -> Array:
    has_failed = record[..., 0] != 0
    if not is_offsets:
        return slots.keep(~has_failed, array, _mark(array.dtype))
    marks = lax.expand_dims(failures.as_offsets(record, array.shape[-1]), range(record.ndim - 1, array.ndim - 1))
    return jnp.where(slots.column(has_failed, array), marks, array)


def damage(offsets: Array, *, capacity: int) -> Array:
    return failures.in_all_offsets(offsets, any_true(offsets[1:] < offsets[:-1]), capacity)


TABLE = {
    checks.EARLY: Implementation(lambda call: True, _lower_early),
    checks.LATE: Implementation(lambda call: True, _lower_late),
    checks.RECORD: RECORD,
    "failure": in_jax(failures.in_offsets),
    "damage": in_jax(damage),
    "poison": in_jax(poison),
}
