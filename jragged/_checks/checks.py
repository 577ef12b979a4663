"""Run-time checks.

A check returns an int32 zero. The caller adds it to the offsets or indices that the op consumes, so the check runs
whenever the result is used, under `grad` too, and goes away with dead code.

What a failure does depends on where the program runs, which is not known while it is traced. So each check is traced
twice: `EARLY`, where it stands, and `LATE`, together with the other checks of its op, when the op ends.

| where | `EARLY` | `LATE` |
|---|---|---|
| CPU | raises, before any kernel meets the bad input | raises only for damaged offsets |
| GPU | nothing | raises. The device waits for the host once for all the op's checks |
| in the body of `shard_map` | nothing | the devices exchange their flags, and all raise |
| deeper inside `shard_map`, or TPU | nothing | defers the failure, and gives its record, which poisons the results |
| Metal, `jax.export` | nothing | gives the record |

A device that raised alone would leave the others waiting in their next collective, until XLA ends the process. Devices
can agree only where all of them are sure to be, and inside a branch, a loop or a function they may not.

`discharging` takes the checks out of a traced function instead. That serves eager calls and `jragged.checked`.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import batching, mlir

from jragged._checks import failures
from jragged._checks.failures import Failure, Message, original_error as original_error
from jragged._core import kernel_sets, lowering
from jragged._core.kernel_sets import Settings
from jragged._core.options import current, use_checks

R = TypeVar("R")

EARLY, LATE, RECORD = "check_early", "check_late", "check_record"
"""The roles of a check, which are its names in the kernel sets' tables. `RECORD` gives the record and never raises."""


class TracedSizeError(TypeError, ValueError):
    """A result's shape depends on data that is being traced."""


class Scope:
    """The checks of one op, in order.

    Attributes:
        arrays: The flag and operands of each of `failures` in turn.
        zeros: The results of the early checks. The late one takes them, so that neither is dead without the other.
    """

    def __init__(self) -> None:
        self.trace = get_opaque_trace_state()
        self.failures: list[Failure] = []
        self.arrays: list[Array] = []
        self.zeros: list[Array] = []

    def verdict(self) -> Array:
        """The late check: a record where a failure cannot raise, and otherwise zeros."""
        return bind(LATE, self.failures, [*self.arrays, *self.zeros])

    def put_first(self, records: Array) -> None:
        """Add the damage that was found in an operand's offsets, which is the cause of whatever else fails."""
        self.failures.insert(0, Failure(None, 2, is_only_late=True))
        self.arrays[:0] = [records[..., 0] != 0, records]


class _Open(threading.local):
    scope: Scope | None = None


_open = _Open()


def open_scope() -> Scope | None:
    """The scope of the op that is being traced, unless a transformation has begun inside it."""
    scope = _open.scope
    return scope if scope is not None and scope.trace == get_opaque_trace_state() else None


@contextlib.contextmanager
def new_scope() -> Iterator[Scope]:
    """Gather the checks that are traced inside the `with` block."""
    outer, _open.scope = _open.scope, Scope()
    try:
        yield _open.scope
    finally:
        _open.scope = outer


def across(transform: Callable[[Any], Any], function: Callable[..., R]) -> Callable[..., R]:
    """`transform(function)` for a transformation such as `jax.vmap`, with the checks handed out to the open scope."""
    outer = open_scope()
    if outer is None:
        return transform(function)

    def inside(*operands: Any) -> tuple[R, list[Array], list[Array]]:
        with new_scope() as scope:
            result = function(*operands)
        outer.failures += scope.failures
        return result, scope.arrays, scope.zeros

    def outside(*operands: Any) -> R:
        result, arrays, zeros = transform(inside)(*operands)
        outer.arrays += arrays
        outer.zeros += zeros
        return result

    return outside


def bind(role: str, checks: Sequence[Failure], arrays: Sequence[Array]) -> Array:
    """The primitive, which gives a record."""
    return check_p.bind(*lowering.vary_together(*arrays), role=role, checks=tuple(checks), settings=current())


def require(
    bad: Array,
    error: type[Exception],
    message: str,
    *operands: Any,
    explain: Callable[..., Sequence[Array]] | None = None,
) -> Array | int:
    """Zero, or fail with `error` when the program runs if the scalar `bad` is true.

    Args:
        bad: Whether the input is wrong.
        error: ValueError, IndexError or OverflowError.
        message: One line that starts with `jragged.`. `{0}` to `{3}` stand for integers.
        operands: Those integers, or the integer arrays that `explain` takes.
        explain: Finds the integers. It must not close over arrays.
    """
    if not use_checks():
        return 0
    text = Message(error.__name__, message)
    failures.MESSAGES[text.code] = text
    failure, arrays = Failure(text, 1 + len(operands), explain), [bad, *map(jnp.asarray, operands)]
    zero = bind(EARLY, [failure], arrays)[0]
    if not isinstance(zero, jax.core.Tracer):  # It has run, and passed.
        return zero
    if (scope := open_scope()) is None:
        return bind(LATE, [failure], [*arrays, zero])[0] + zero
    scope.failures.append(failure)
    scope.arrays += arrays
    scope.zeros.append(zero)
    return zero


def pass_on(record: Array, zero: Array | None = None) -> None:
    """Add to the open scope the record of checks that have had their early turn, and a `zero` to keep live."""
    scope = open_scope()
    assert scope is not None
    scope.failures.append(Failure(None, 2))
    scope.arrays += [record[0] != 0, record]
    scope.zeros += [] if zero is None else [zero]


def first_of(records: Array) -> Array:
    """The first failure among records that have leading axes, however those are sharded."""
    return bind(RECORD, [Failure(None, 2)], [records[..., 0] != 0, records])


def guard(offsets: Array, zero: Array | int) -> Array:
    """`offsets + zero` for new offsets. XLA writes their leading 0 in place, at a position that it cannot foresee."""
    return offsets if isinstance(zero, int) else lax.dynamic_update_index_in_dim(offsets, zero, zero, 0)


def at_first(flags: Array, *arrays: Array) -> list[Array]:
    """For `explain` functions: the flat position of the first true flag, and each array's entry there."""
    if flags.size == 0:
        return [jnp.int32(0)] * (1 + len(arrays))
    # A scalar index would become `dynamic_slice`. XLA's CPU compiler fails if it fuses one of those with a
    # `dynamic-slice` of its own that has the same number, because it gives both one name.
    position = jnp.argmax(flags.ravel(), keepdims=True)
    return [position[0], *(jnp.broadcast_to(array, flags.shape).ravel()[position][0] for array in arrays)]


def _each(checks: Sequence[Failure], arrays: Sequence[Array]) -> Iterator[tuple[Failure, list[Array]]]:
    supply = iter(arrays)
    return ((check, [next(supply) for _ in range(check.arity)]) for check in checks)


def without_early_turn(checks: Sequence[Failure], arrays: Sequence[Array]) -> tuple[list[Failure], list[Array]]:
    """Those of `checks` that have had no early turn, and their arrays."""
    found = [(check, own) for check, own in _each(checks, arrays) if check.is_only_late]
    return [check for check, _ in found], [array for _, own in found for array in own]


def any_failed(*arrays: Array, checks: Sequence[Failure]) -> Array:
    """Whether one of `checks` has failed."""
    return functools.reduce(operator.or_, [own[0].any() for _, own in _each(checks, arrays)])


def first_record(*arrays: Array, checks: Sequence[Failure]) -> Array:
    """The record of the first of `checks` that has failed."""
    return functools.reduce(failures.earlier, [check.record(*own) for check, own in _each(checks, arrays)])


def _run_now(*arrays: Array, role: str, checks: Sequence[Failure], settings: Settings) -> Array:
    if not any(jax.device_get(own[0]).any() for _, own in _each(checks, arrays)):
        return jnp.broadcast_to(jnp.any(arrays[0]).astype(jnp.int32), [failures.RECORD])  # Zeros, on that device.
    record = first_record(*map(jnp.asarray, jax.device_get(arrays)), checks=checks)
    if role == RECORD:
        return record
    raise failures.exception(record)


def _record_type(like: Any, *_: Any, **__: Any) -> Any:
    """Outside `shard_map` a record belongs to no mesh, so those from regions of Auto and of Explicit axes can meet."""
    if like.sharding.mesh.manual_axes:
        return lowering.result_aval(like, 0, (failures.RECORD,), np.dtype(np.int32))
    return jax.core.ShapedArray((failures.RECORD,), np.dtype(np.int32))


def _batch(axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    """All members share one record, so a check stays one check however it is mapped."""
    if any(axis is not None for axis in axes):
        operands = lowering.batch_at_front(axis_data, operands, axes)
    return check_p.bind(*operands, **params), None


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, role: str, checks: Any, settings: Settings) -> Any:
    """One rule for all platforms: with a rule for each, JAX 0.10 cannot export an uncached primitive for several."""
    first, *others = ctx.module_context.platforms
    platform = None if others else kernel_sets.PLATFORMS.get(first)
    return kernel_sets.lower(ctx, operands, role, settings, platform, 0, {"checks": checks})


check_p = Primitive("jragged_check")
check_p.def_impl(_run_now)
check_p.def_abstract_eval(_record_type)
batching.fancy_primitive_batchers[check_p] = _batch
# What a check becomes depends on where in the program it stands, so one lowering cannot serve another.
mlir.register_lowering(check_p, _lower, cacheable=False)
