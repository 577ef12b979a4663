"""Traces a row function, and chooses how to run it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jragged import _fuse
from jragged._array import Ragged, wrap
from jragged._array.validity import require_valid
from jragged._checks import checks
from jragged._core import dtypes, placement
from jragged._core.jax_internals.dimensions import Expression, expression_of
from jragged._dispatch.compiling import compiled
from jragged._dispatch.max_length import max_lengths
from jragged._dispatch.poisoning import guarded
from jragged._vmap import by_length, expressions, program, sizes
from jragged._vmap.arguments import Arguments
from jragged._vmap.errors import NeedsBoundError, NeedsIntError, NoRuleError
from jragged._vmap.expressions import symbol
from jragged._vmap.interpreter.equations import equations
from jragged._vmap.program import Plan
from jragged._vmap.results import fills_for
from jragged._vmap.tracing import cases

_OP = "vmap"

FUSED_FROM = 2**12
"""The least capacity at which a call repays the compilation of fusing. Scans and pairs compile faster fused."""


class Options(NamedTuple):
    """Those of a call.

    Attributes:
        only: For the inner rows of another call, flags for the ones that count. The others give zeros, or nothing.
    """

    least: int
    most: int | None
    fill_value: Any
    only: Array | None = None


class Traced(NamedTuple):
    """A row function, with what each of its cases closes over, and which of that has an entry for each row."""

    row: cases.RowFunction
    constants: Sequence[Sequence[Any]]
    mapped: tuple[tuple[bool, ...], ...] | None = None


@compiled
def _pair_count(offsets: dict[str, Array], *, axis_sizes: tuple[Expression, ...]) -> Array:
    lengths = {name: jnp.diff(own) for name, own in offsets.items()}
    a, b = (jnp.maximum(expressions.on_arrays(size, lengths), 0) for size in axis_sizes)
    a, b = jnp.broadcast_arrays(a, b)
    overflows = (a.astype(jnp.float32) * b.astype(jnp.float32)).sum(-1) > 0.99 * dtypes.MAX_SLOTS
    return jnp.where(overflows, dtypes.MAX_SLOTS, (a * b).sum(-1)).max(initial=0)


def _pair_counts(plan: Plan, ragged: Sequence[Ragged]) -> tuple[tuple[int | None, ...], ...]:
    offsets = {symbol(source): x.offsets for source, x in enumerate(ragged)}

    def count(shape: sizes.Shape) -> int | None:
        lengths = tuple(expression_of(size) for size in shape if sizes.is_length(size))
        if len(lengths) != 2 or plan.max_length is not None:
            return None
        if placement.is_traced(offsets):
            raise checks.TracedSizeError(
                f"jragged.vmap: f gives a result of shape {shape}, with two length axes, so its size depends on data "
                "that is being traced. Pass max_length=, a Python int, or reduce one of the axes inside f."
            )
        return int(jax.device_get(_pair_count(offsets, axis_sizes=lengths)))

    return tuple(tuple(count(out.shape) for out in case.types) for case in plan.row.cases)


def _with_given_offsets(plan: Plan, ragged: Sequence[Ragged], results: list[Any]) -> list[Any]:
    """`results`, with the arguments' own offsets where those are unchanged: they then need no check to meet again."""
    has_checks = plan.row.refused or plan.max_length is not None or (plan.min_length and not plan.skips)
    skips_items = plan.skips and (plan.min_length > 1 or len(ragged) > 1)
    if has_checks or skips_items or plan.is_masked:
        return results
    given: dict[Any, Array] = {symbol(source): x.offsets for source, x in enumerate(ragged)}
    for i, form in enumerate(plan.row.forms):
        if form.size in given and given[form.size].shape == results[i].offsets.shape:
            results[i] = wrap(results[i].values, given[form.size])
    return results


def _has_loops(case: cases.Case) -> bool:
    """Whether it has a scan along the row, or two length axes."""
    return any(
        sizes.is_length(own.params.get("length")) or any(len(sizes.length_axes(x.aval.shape)) > 1 for x in own.outvars)
        for own in equations(case.trace.jaxpr)
    )


def _is_large(x: Ragged) -> bool:
    return isinstance(x.capacity, int) and x.capacity >= FUSED_FROM


def fuses_filters(x: Ragged) -> bool:
    """Whether the work before and after a mask on `x` is fused as one, which would make concrete offsets traced."""
    return _is_large(x) and placement.is_traced(x.offsets) and _fuse.is_available()


def _is_worth_fusing(row: cases.RowFunction, ragged: Sequence[Ragged]) -> bool:
    """A user's own derivative may change between calls, and each eager gradient would then compile new loops."""
    is_worth = any(map(_is_large, ragged)) or any(map(_has_loops, row.cases))
    return is_worth and not row.has_own_derivatives and _fuse.is_available()


def _run_traced(plan: Plan, ragged: Sequence[Ragged], *others: Any) -> list[Any]:
    return _with_given_offsets(plan, ragged, program.run_traced(ragged, *others, op=_OP, plan=plan))


def trace(function: Callable[..., Any], arguments: Arguments, options: Options) -> Traced:
    """`function` takes an array for each leaf of the arguments."""
    return Traced(*cases.trace(function, tuple(arguments.leaves), arguments.sources, options.least, options.most))


def run(traced: Traced, arguments: Arguments, options: Options) -> Any:
    """The results for all rows."""
    (row, constants, mapped), ragged = traced, arguments.ragged
    sources = tuple(leaf.source for leaf in arguments.leaves)
    skips, is_masked, fuses = options.fill_value is not None, options.only is not None, _is_worth_fusing(row, ragged)
    plan = Plan(row, sources, arguments.sources, options.least, options.most, skips, is_masked, mapped, fuses)
    plan = plan._replace(pair_counts=_pair_counts(plan, ragged))
    dense_dtypes = [None if form.axes else form.dtype for form in row.forms]
    operands = (
        ragged,
        arguments.dense,
        options.only,
        constants,
        fills_for(options.fill_value, row.results, dense_dtypes),
    )
    try:
        if not placement.is_traced(operands):
            return row.results.unflatten(program.run_eagerly(*operands, op=_OP, plan=plan)[0])
        require_valid(_OP, ragged)
        return row.results.unflatten(guarded(functools.partial(_run_traced, plan), *placement.place(_OP, operands)))
    except NeedsBoundError:
        if options.most is not None or placement.is_traced([x.offsets for x in ragged]):
            raise
    # It is rounded up, so that other rows of about these lengths find the same program.
    longest = max(max_lengths(_OP, x, None)[0] for x in ragged)
    step = 2 ** max(longest.bit_length() - 3, 2)
    return run(traced, arguments, options._replace(most=-(-longest // step) * step))


def map_rows(function: Callable[..., Any], arguments: Arguments, options: Options) -> Any:
    """`function` of each row. If that cannot be done with a symbolic length, it is traced for each length in turn."""
    try:
        return run(trace(function, arguments, options), arguments, options)
    except (NeedsIntError, NoRuleError) as error:
        if options.most is None:
            raise
        reason = error
    return by_length.run(function, arguments, options.least, options.most, options.fill_value, options.only, reason)
