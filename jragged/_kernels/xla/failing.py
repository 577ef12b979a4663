"""What a check does on each platform. `_core.checks` has the table of that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir

from jragged._checks import checks, failures
from jragged._checks.failures import Failure
from jragged._core import dtypes, jax_internals
from jragged._core.kernel_sets import Call, Implementation
from jragged._kernels import slots
from jragged._kernels.in_jax import in_jax
from jragged._kernels.raising import raising_by


def _call_back(ctx: Any, record: Any, *, messages: Any, has_side_effect: bool) -> Any:
    def callback(record: np.ndarray) -> Any:
        raise failures.exception(record, {message.code: message for message in messages})

    # With no sharding the callback runs on every device, so none is left waiting in a collective.
    avals = ctx.avals_in, ctx.avals_out
    return mlir.emit_python_callback(
        ctx, callback, None, [record], *avals, has_side_effect=has_side_effect, returns_token=False
    )[0]


def _early_zeros(*arrays: Array, checks: Sequence[Failure]) -> Array:
    """No failure, but only once the early checks have passed, so that XLA keeps them for any result of the op."""
    zeros = arrays[sum(check.arity for check in checks) :]
    return sum((zero.ravel()[:1].sum(dtype=jnp.int32) for zero in zeros), failures.no_failure())


RECORD = in_jax(checks.first_record)
_NOTHING = in_jax(lambda *_, checks: failures.no_failure())
_RAISE = raising_by(_call_back)


def _by_platform(cpu: Implementation, gpu: Implementation, elsewhere: Implementation) -> Implementation:
    def lower(ctx: Any, call: Call, operands: Sequence[Any]) -> Any:
        can_raise = {} if jax_internals.is_exporting(ctx) else {"cpu": cpu, "gpu": gpu}
        return can_raise.get(call.platform or "", elsewhere).lower(ctx, call, operands)

    return Implementation(lambda call: True, lower)


EARLY = _by_platform(cpu=_RAISE, gpu=_NOTHING, elsewhere=_NOTHING)
LATE = _by_platform(cpu=in_jax(_early_zeros), gpu=_RAISE, elsewhere=RECORD)


def poison(array: Array, record: Array, *, is_offsets: bool) -> Array:
    has_failed = record[..., 0] != 0
    if not is_offsets:
        return slots.keep(~has_failed, array, np.nan if dtypes.is_inexact(array.dtype) else 0)
    marks = lax.expand_dims(failures.as_offsets(record, array.shape[-1]), range(record.ndim - 1, array.ndim - 1))
    return jnp.where(slots.column(has_failed, array), marks, array)


TABLE = {
    checks.EARLY: EARLY,
    checks.LATE: LATE,
    checks.RECORD: RECORD,
    "failure": in_jax(failures.in_offsets),
    "poison": in_jax(poison),
}
