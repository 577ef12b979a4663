"""Traces a row function, and chooses how to run it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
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
from jragged._dispatch.dataflow import Randomness, equations
from jragged._dispatch.max_length import max_lengths
from jragged._dispatch.poisoning import guarded
from jragged._dispatch.state import State
from jragged._vmap import expressions, program, sizes
from jragged._vmap.arguments import Arguments
from jragged._vmap.errors import NeedsBoundError, NoRuleError
from jragged._vmap.expressions import symbol
from jragged._vmap.program import Plan
from jragged._vmap.results import fills_for
from jragged._vmap.tracing import cases
from jragged._vmap.tracing.attempts import AxisEnv, Tracing

_OP = "vmap"

FUSED_FROM = 2**12
"""The least capacity at which a call repays the compilation of fusing. Scans and pairs compile faster fused."""


class Options(NamedTuple):
    """Those of a call.

    Attributes:
        most: Its `max_length`.
        only: For the inner rows of another call, flags for the ones that count. The others give zeros, or nothing.
    """

    most: int | None = None
    fill_value: Any = None
    randomness: Randomness = "error"
    axis_name: Hashable = None
    only: Array | None = None


class Traced(NamedTuple):
    """A row function, with what each of its cases closes over, and which of that has an entry for each row."""

    row: cases.RowFunction
    constants: Sequence[Sequence[Any]]
    mapped: tuple[tuple[bool, ...], ...] | None = None


class OnOneRow(NamedTuple):
    """A function of an array for each leaf of the arguments and the row's number, which gives results and state."""

    function: Callable[..., tuple[Any, State]]
    can_repeat: Callable[[], bool]


@functools.cache
def _unknown_count() -> Any:
    """The size of the axis of rows where some are skipped. JAX cannot make an int of it, so `psum` is overridden."""
    return jax.export.symbolic_shape("rows")[0]


def _axis_env(arguments: Arguments, options: Options) -> AxisEnv:
    if options.axis_name is None:
        return ()
    return ((options.axis_name, arguments.count if options.fill_value is None else _unknown_count()),)


@compiled
def _pair_count(offsets: dict[str, Array], *, axis_sizes: tuple[Expression, ...]) -> Array:
    lengths = {name: jnp.diff(own) for name, own in offsets.items()}
    a, b = (jnp.maximum(expressions.on_arrays(size, lengths), 0) for size in axis_sizes)
    a, b = jnp.broadcast_arrays(a, b)
    overflows = (a.astype(jnp.float32) * b.astype(jnp.float32)).sum(-1) > 0.99 * dtypes.MAX_SLOTS
    return jnp.where(overflows, dtypes.MAX_SLOTS, (a * b).sum(-1)).max(initial=0)


def _pair_counts(
    row: cases.RowFunction, ragged: Sequence[Ragged], most: int | None
) -> tuple[tuple[int | None, ...], ...]:
    offsets = {symbol(source): x.offsets for source, x in enumerate(ragged)}

    def count(shape: sizes.Shape) -> int | None:
        lengths = tuple(expression_of(size) for size in shape if sizes.is_length(size))
        if len(lengths) != 2 or most is not None:
            return None
        if placement.is_traced(offsets):
            raise checks.TracedSizeError(
                f"jragged.vmap: f gives a result of shape {shape}, with two length axes, so its size depends on data "
                "that is being traced. Pass max_length=, a Python int, or reduce one of the axes inside f."
            )
        return int(jax.device_get(_pair_count(offsets, axis_sizes=lengths)))

    return tuple(tuple(count(out.shape) for out in case.types) for case in row.cases)


def _with_given_offsets(plan: Plan, ragged: Sequence[Ragged], results: list[Any]) -> list[Any]:
    """`results`, with the arguments' own offsets where those are unchanged: they then need no check to meet again."""
    least = max(plan.min_lengths)
    has_checks = plan.row.refused or plan.max_length is not None or (least and not plan.skips)
    skips_items = plan.skips and (least > 1 or len(ragged) > 1)
    if has_checks or skips_items or plan.is_masked:
        return results
    given: dict[Any, Array] = {symbol(source): x.offsets for source, x in enumerate(ragged)}
    for i, form in enumerate(plan.row.forms):
        if form.size in given and given[form.size].shape == results[i].offsets.shape:
            results[i] = wrap(results[i].values, given[form.size])
    return results


def _has_loops(case: cases.Case) -> bool:
    """Whether it has a scan along the row, or two length axes."""
    for equation in equations(case.jaxpr.jaxpr):
        has_pairs = any(len(sizes.length_axes(x.aval.shape)) > 1 for x in equation.outvars)
        if has_pairs or sizes.is_length(equation.params.get("length", 0)):
            return True
    return False


def _is_worth_fusing(row: cases.RowFunction, ragged: Sequence[Ragged]) -> bool:
    if all(case.is_unrolled for case in row.cases):
        return False
    is_large = any(isinstance(x.capacity, int) and x.capacity >= FUSED_FROM for x in ragged)
    return (is_large or any(map(_has_loops, row.cases))) and _fuse.is_available()


def _run_traced(plan: Plan, ragged: Sequence[Ragged], *others: Any) -> list[Any]:
    return _with_given_offsets(plan, ragged, program.run_traced(ragged, *others, op=_OP, plan=plan))


def trace(f: OnOneRow, arguments: Arguments, options: Options, unroll_for: Exception | None = None) -> Traced:
    """The cases of `f`. With `unroll_for`, which says why, there is one for each length."""
    tracing = Tracing(
        function=f.function,
        leaves=tuple(arguments.leaves),
        given=arguments.sources,
        max_length=options.most,
        axis_env=_axis_env(arguments, options),
    )
    request = cases.Request(
        tracing=tracing,
        least=arguments.least,
        randomness=options.randomness,
        occurring=arguments.occurring_lengths,
        can_repeat=f.can_repeat,
        unroll_for=unroll_for,
    )
    return Traced(*cases.trace(request))


def run(traced: Traced, arguments: Arguments, options: Options) -> tuple[Any, State]:
    """The results for all rows, and the state that each row leaves."""
    row = traced.row
    ragged = arguments.ragged
    plan = Plan(
        row=row,
        sources=tuple(leaf.source for leaf in arguments.leaves),
        min_lengths=arguments.least,
        max_length=options.most,
        skips=options.fill_value is not None,
        is_masked=options.only is not None,
        mapped=traced.mapped,
        fuses_loops=_is_worth_fusing(row, ragged),
        pair_counts=_pair_counts(row, ragged, options.most),
        axis_env=_axis_env(arguments, options),
    )
    operands = (ragged, arguments.dense, options.only, traced.constants, fills_for(options.fill_value, row))
    try:
        if not placement.is_traced(operands):
            return row.structure.unflatten(program.run_eagerly(*operands, op=_OP, plan=plan)[0])
        require_valid(_OP, ragged)
        return row.structure.unflatten(guarded(functools.partial(_run_traced, plan), *placement.place(_OP, operands)))
    except NeedsBoundError:
        if options.most is not None or placement.is_traced([x.offsets for x in ragged]):
            raise
    # It is rounded up, so that other rows of about these lengths find the same program.
    longest = max(max_lengths(_OP, x, None)[0] for x in ragged)
    step = 2 ** max(longest.bit_length() - 3, 2)
    return run(traced, arguments, options._replace(most=max(-(-longest // step) * step, 1)))


def map_rows(f: OnOneRow, arguments: Arguments, options: Options) -> tuple[Any, State]:
    """`f` of each row. If a primitive has no rule for a symbolic length, `f` is traced for each length in turn."""
    try:
        return run(trace(f, arguments, options), arguments, options)
    except NoRuleError as error:
        if options.most is None:
            raise
        reason = error
    return run(trace(f, arguments, options, unroll_for=reason), arguments, options)
