"""Ends a traced op with its late check, and hands a failure on from its operands to its results.

Where a failure cannot raise, the results are poisoned instead. A later op must not turn poisoned offsets into a
plausible number, such as the sum of empty rows, so every op looks at the offsets that it is given. The same look finds
offsets that `jax.tree.map` has damaged inside `jit`. It costs a few scalar operations, and no wait for the host.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array

from jragged import _kernels as K
from jragged._array.ragged import Ragged, is_ragged, wrap
from jragged._checks import checks
from jragged._core import lowering, placement
from jragged._core.options import use_checks

P = ParamSpec("P")
R = TypeVar("R")


def _levels(tree: Any) -> Iterator[Ragged]:
    """Every `Ragged` in `tree`, at any depth."""
    for x in filter(is_ragged, jax.tree.leaves(tree, is_leaf=is_ragged)):
        yield x
        yield from _levels(x._values)


def _traced_levels(tree: Any) -> list[Ragged]:
    """One level for each set of offsets that is traced. Concrete ones have been read by `validity`."""
    found: list[Ragged] = []
    for x in _levels(tree):
        is_traced = isinstance(x.offsets, jax.core.Tracer) and isinstance(x.capacity, int)
        if is_traced and not any(x.offsets is other.offsets for other in found):
            found.append(x)
    return found


def _poisoned_array(array: Any, record: Array, is_offsets: bool = False) -> Any:
    if not isinstance(array, jax.core.Tracer) or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        return array
    if lowering.varying_axes(record) - lowering.varying_axes(array):
        return array  # Inside `shard_map`, it is the same on every device, and so owes nothing to the one that failed.
    if array.shape[: record.ndim - 1] != record.shape[:-1] or array.ndim < record.ndim - 1 + is_offsets:
        record = checks.first_of(record)
    return K.poison(array, record, is_offsets=is_offsets)


def _poisoned(results: R, record: Array, carrier: Array | None = None) -> R:
    """`results` if `record` is no failure. A `Ragged` whose offsets are `carrier` holds the record already."""
    replaced: list[tuple[Array, Array]] = []

    def offsets_for(old: Array) -> Array:
        """Results that shared their offsets still do."""
        if not any(old is before for before, _ in replaced):
            replaced.append((old, _poisoned_array(old, record, is_offsets=True)))
        return next(new for before, new in replaced if before is old)

    def one(x: Any) -> Any:
        if not is_ragged(x):
            return _poisoned_array(x, record)
        if x.offsets is carrier:
            return x
        known = x._known._replace(equal_offsets=(*x._known.equal_offsets, x.offsets))
        return wrap(jax.tree.map(one, x._values, is_leaf=is_ragged), offsets_for(x.offsets), known)

    return jax.tree.map(one, results, is_leaf=is_ragged)


def guarded(function: Callable[..., R], *operands: Any) -> R:
    """`function(*operands)` for an op that is being traced. An op that another one calls is part of that one."""
    if not use_checks() or checks.open_scope() is not None:
        return function(*operands)
    with checks.new_scope() as scope:
        results = function(*operands)
    if scope.failures:
        results = _poisoned(results, scope.verdict())
    # A failure that came before the op is written last, over any that it has caused.
    for x in reversed(_traced_levels(operands)):
        results = _poisoned(results, K.failure_in(x.offsets, x.capacity), carrier=x.offsets)
    return results


def one_op(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function that calls several ops in turn, so that on tracers it is checked and poisoned as one."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not placement.is_traced((args, kwargs)):
            return function(*args, **kwargs)
        return guarded(lambda args, kwargs: function(*args, **kwargs), args, kwargs)

    return call
