"""Raising from compiled code, for a kernel set that has a way to."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jragged._checks import checks, failures
from jragged._checks.failures import Failure
from jragged._core import jax_internals
from jragged._core.kernel_sets import Call, Implementation
from jragged._kernels.in_jax import in_jax

NOTHING = in_jax(lambda *_, checks: failures.no_failure())
"""The entry of a check that does nothing here."""


def after_early_checks(*arrays: Array, checks: Sequence[Failure]) -> Array:
    """No failure, but only once the early checks have passed, so that XLA keeps them for any result of the op."""
    zeros = arrays[sum(check.arity for check in checks) :]
    return sum((zero.ravel()[:1].sum(dtype=jnp.int32) for zero in zeros), failures.no_failure())


def split_axes() -> tuple[Hashable, ...]:
    """The axes of the enclosing `shard_map` that have several devices, each of which runs its own checks."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(name for name in mesh.manual_axes if mesh.shape[name] > 1)


def _from_all_devices(record: Array, axes: tuple[Hashable, ...]) -> Array:
    is_own = jnp.arange(lax.axis_size(axes)) == lax.axis_index(axes)
    return failures.first(lax.psum(jnp.where(is_own[:, None], record, 0), axes))


def on_failure(
    react: Callable[[Array], Array], own: Sequence[Failure], arrays: Sequence[Array], axes: tuple[Hashable, ...] = ()
) -> Array:
    """`react(record)` if one of the checks `own` has failed on any device along `axes`, and otherwise no failure."""

    def fail() -> Array:
        record = checks.first_record(*arrays, checks=own)
        return react(_from_all_devices(record, axes) if axes else record)

    has_failed = checks.any_failed(*arrays, checks=own)
    if not axes:
        return lax.cond(has_failed, fail, failures.no_failure)
    with jax_internals.without_varying_axes():
        return lax.cond(lax.pmax(has_failed.astype(jnp.int32), axes) > 0, fail, failures.no_failure)


def raiser(rule: Callable[..., Any]) -> Callable[[Any, Call], Callable[[Array], Array]]:
    """Gives the `react` that raises, for a call that is being lowered.

    `rule(ctx, record, *, messages, has_side_effect)` lowers the raising of a record.
    """
    raise_p = Primitive("jragged_raise")
    raise_p.def_abstract_eval(lambda record, **_: record)
    mlir.register_lowering(raise_p, rule, cacheable=False)

    def for_call(ctx: Any, call: Call) -> Callable[[Array], Array]:
        messages = tuple(check.message for check in call.params["checks"] if check.message)
        # JAX has dropped the checks of unused results by now. Without a side effect, XLA would also drop that of an
        # empty result, and move one out of a loop that may never run.
        has_side_effect = jax_internals.is_on_one_device(ctx)
        return lambda record: raise_p.bind(record, messages=messages, has_side_effect=has_side_effect)

    return for_call


def raising_by(rule: Callable[..., Any]) -> Implementation:
    """The entry of an early check that raises by `rule`, which is as for `raiser`."""
    for_call = raiser(rule)

    def lower(ctx: Any, call: Call, operands: Sequence[Any]) -> Any:
        if split_axes():
            return NOTHING.lower(ctx, call, operands)
        react = for_call(ctx, call)
        return in_jax(lambda *arrays, checks: on_failure(react, checks, arrays)).lower(ctx, call, operands)

    return Implementation(lambda call: True, lower)
