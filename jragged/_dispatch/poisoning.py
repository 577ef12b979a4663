"""Ends a traced op with its late check, and hands a failure on from its operands to its results.

Where a failure cannot raise, the results are poisoned instead. A later op must not turn poisoned offsets into a
plausible number, such as the sum of empty rows, so every op looks at the offsets that it is given.

Offsets that an op has made are either right or poisoned, so a look at their ends will do. Any others, such as those of
an argument of `jit`, may have been damaged in any place. They are read in full, once for all the ops of a trace.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jragged import _kernels as K
from jragged._array.ragged import Ragged, is_ragged, wrap
from jragged._checks import checks
from jragged._checks.exporting import AfterCheck
from jragged._core import lowering, placement
from jragged._core.identities import IdentityMap
from jragged._core.options import use_checks

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass
class _Reading:
    """The full reading of some offsets, which all ops in one trace share.

    Each op uses the tracers that the first one made, so the reading stays in the program whichever ops are dead code.
    They are held weakly, or they would outlive their trace.

    Attributes:
        trace: The trace that it is part of.
        capacity: What the offsets were held against.
        records: The damage in each member.
        verdict: The late check of those, for ops that have none of their own.
    """

    trace: object
    capacity: int
    records: Callable[[], Array | None] = lambda: None
    verdict: Callable[[], Array | None] = lambda: None


_readings = IdentityMap[_Reading]()

_made = IdentityMap[AfterCheck]()
"""For the traced offsets that an op has made: whether that op, or one before it, has a check."""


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


def _reading(x: Ragged) -> _Reading:
    reading = _readings.get(x.offsets)
    trace = get_opaque_trace_state()
    if reading is None or reading.trace != trace or reading.capacity != x.capacity:
        reading = _Reading(trace, x.capacity)
        _readings.set(x.offsets, reading)
    return reading


def _damage(x: Ragged) -> Array:
    reading = _reading(x)
    records = reading.records()
    if records is None:
        records = K.failure_in(x.offsets, x.capacity, reads_all=True)
        reading.records = weakref.ref(records)
    return records


def _verdict_on_damage(xs: list[Ragged]) -> Array:
    """One late check of the offsets of all `xs`, so that a GPU waits once."""
    earlier = [_reading(x).verdict() for x in xs]
    if earlier[0] is not None and all(verdict is earlier[0] for verdict in earlier):
        return earlier[0]
    scope = checks.Scope()
    for x in reversed(xs):
        scope.put_first(_damage(x))
    verdict = scope.verdict()
    for x in xs:
        _reading(x).verdict = weakref.ref(verdict)
    return verdict


def _poisoned_array(array: Any, find_record: Callable[[], Array], **options: Any) -> Any:
    if not isinstance(array, jax.core.Tracer) or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        return array
    record = find_record()
    if lowering.varying_axes(record) - lowering.varying_axes(array):
        return array  # Inside `shard_map`, it is the same on every device, and so owes nothing to the one that failed.
    least_ndim = record.ndim - 1 + options.get("is_offsets", False)
    if array.shape[: record.ndim - 1] != record.shape[:-1] or array.ndim < least_ndim:
        record = checks.first_of(record)
    return K.poison(array, record, **options)


def _poisoned(results: R, find_record: Callable[[], Array], after_check: AfterCheck, carrier: Array | None = None) -> R:
    """`results`, unless a record is a failure.

    Args:
        results: A pytree.
        find_record: Gives the record. It is called only if there is something to poison.
        after_check: Whether the record may come from a check in this program.
        carrier: Offsets that hold the failure already, so that a `Ragged` which has them stays as it is.
    """
    find_record = functools.cache(find_record)
    replaced: list[tuple[Array, Array]] = []

    def offsets_for(old: Array) -> Array:
        """Results that shared their offsets still do."""
        if not any(old is before for before, _ in replaced):
            replaced.append((old, _poisoned_array(old, find_record, is_offsets=True)))
        return next(new for before, new in replaced if before is old)

    def one(x: Any, after_check: AfterCheck = "no") -> Any:
        if not is_ragged(x):
            return _poisoned_array(x, find_record, after_check=after_check)
        if x.offsets is carrier:
            return x
        known = x._known._replace(equal_offsets=(*x._known.equal_offsets, x.offsets))
        return wrap(jax.tree.map(one, x._values, is_leaf=is_ragged), offsets_for(x.offsets), known)

    return jax.tree.map(functools.partial(one, after_check=after_check), results, is_leaf=is_ragged)


def guarded(function: Callable[..., R], *operands: Any) -> R:
    """`function(*operands)` for an op that is being traced. An op that another one calls is part of that one."""
    if not use_checks() or checks.open_scope() is not None:
        return function(*operands)
    with checks.new_scope() as scope:
        results = function(*operands)
    given = _traced_levels(operands)
    unread = [x for x in given if _made.get(x.offsets) is None]
    if scope.failures:
        for x in reversed(unread):
            scope.put_first(_damage(x))
        verdict = scope.verdict()
        results = _poisoned(results, lambda: verdict, "yes")
    elif unread:
        carrier = unread[0].offsets if len(unread) == 1 else None
        results = _poisoned(results, functools.partial(_verdict_on_damage, unread), "unknown", carrier)
    # A failure that came before the op is written last, over any that it has caused.
    for x in reversed(given):
        if (after_check := _made.get(x.offsets)) is not None:
            look = functools.partial(K.failure_in, x.offsets, x.capacity)
            results = _poisoned(results, look, after_check, x.offsets)
    is_after_check = bool(scope.failures) or any(_made.get(x.offsets) == "yes" for x in given)
    for x in _traced_levels(results):
        if not any(x.offsets is operand.offsets for operand in given):
            _made.set(x.offsets, "yes" if is_after_check else "unknown")
    return results


def one_op(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function that calls several ops in turn, so that on tracers it is checked and poisoned as one."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not placement.is_traced((args, kwargs)):
            return function(*args, **kwargs)
        return guarded(lambda args, kwargs: function(*args, **kwargs), args, kwargs)

    return call
