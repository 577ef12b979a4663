"""The table entry of a check that raises, for a kernel set that has a way to raise from compiled code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jragged._checks import checks, failures
from jragged._core import jax_internals
from jragged._core.kernel_sets import Call, Implementation
from jragged._kernels.in_jax import in_jax


def raising_by(rule: Callable[..., Any]) -> Implementation:
    """`rule(ctx, record, *, messages, has_side_effect)` lowers the raising of a record, which runs only on failure."""
    raise_p = Primitive("jragged_raise")
    raise_p.def_abstract_eval(lambda record, **_: record)
    mlir.register_lowering(raise_p, rule, cacheable=False)

    def lower(ctx: Any, call: Call, operands: Sequence[Any]) -> Any:
        messages = tuple(check.message for check in call.params["checks"] if check.message)
        # JAX has dropped the checks of unused results by now. Without a side effect, XLA would also drop that of an
        # empty result, and move one out of a loop that may never run.
        has_side_effect = jax_internals.is_on_one_device(ctx)

        def fail(*arrays: Array) -> Array:
            record = checks.first_record(*arrays, **call.params)
            return raise_p.bind(record, messages=messages, has_side_effect=has_side_effect)

        def check(*arrays: Array, **params: Any) -> Array:
            return lax.cond(checks.any_failed(*arrays, **params), fail, lambda *_: failures.no_failure(), *arrays)

        return in_jax(check).lower(ctx, call, operands)

    return Implementation(lambda call: True, lower)
