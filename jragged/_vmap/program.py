"""The computation that a traced row function stands for, from `Ragged` arguments to results.

Each case runs on the whole batch, with the rows of the other cases skipped, and the results are then merged.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jragged import _fuse, _kernels as K
from jragged._array import Ragged, stack_ndim
from jragged._array.capacity import resize
from jragged._checks import checks
from jragged._checks.discharging import collect
from jragged._core import dtypes
from jragged._core.jax_internals.dimensions import Expression, expression_of
from jragged._core.keys import moved
from jragged._dispatch import dataflow
from jragged._dispatch.broadcast import require_equal
from jragged._dispatch.compiling import compiled
from jragged._dispatch.stacks import map_stack
from jragged._vmap import by_length, results
from jragged._vmap.expressions import symbol
from jragged._vmap.interpreter.batch import SHORT_ROWS, Axis, Batch
from jragged._vmap.interpreter.evaluation import Evaluation, evaluation, together
from jragged._vmap.interpreter.gradient_mask import gated
from jragged._vmap.interpreter.values import Value
from jragged._vmap.sizes import Shape, is_length, length_axes
from jragged._vmap.tracing.attempts import AxisEnv
from jragged._vmap.tracing.cases import Case, Refused, RowFunction
from jragged._vmap.tracing.regions import Region

_LONG_ROWS = "If such rows are expected, cut them first, as in x[:, :k], or give f a branch for them."


class Plan(NamedTuple):
    """All that is static about a call.

    Attributes:
        sources: For each mapped array, the source of its offsets, or None if it is dense.
        min_lengths: The least length for each source.
        skips: Whether shorter rows are skipped rather than refused.
        is_masked: Whether there are flags for the only rows that count.
        mapped: For each case, which of its constants have an entry for each row, if any may.
        fuses_loops: Whether to look for work to fuse, at least in the bodies of loops.
        pair_counts: For each case and each of its results with two length axes, the number of items, if the offsets
            are concrete.
    """

    row: RowFunction
    sources: tuple[int | None, ...]
    min_lengths: tuple[int, ...]
    max_length: int | None
    skips: bool
    is_masked: bool
    mapped: tuple[tuple[bool, ...], ...] | None
    fuses_loops: bool
    pair_counts: tuple[tuple[int | None, ...], ...]
    axis_env: AxisEnv

    @property
    def fuses(self) -> bool:
        """A user's own derivative may change between calls, and each eager gradient would then compile new loops."""
        return self.fuses_loops and not self.row.has_own_derivatives

    def leaves_out_items(self, case: Case, source: int) -> bool:
        """Whether a row that `case` skips can have items in this source, so that the others must be moved together."""
        if self.is_masked:
            return True
        if self.skips and any(self.min_lengths):
            # With one case and one length, which the checks hold all sources to, the skipped rows are the empty ones.
            lengths = {length for other in self.row.cases for length in other.region.lengths}
            if max(self.min_lengths) > 1 or len(lengths) > 1 or any(not rows.unequal for rows in self.row.refused):
                return True
        return any(other.region.lengths[source] != 0 for other in self.row.cases if other is not case)


def _rows_in(batch: Batch, region: Region) -> Array:
    """Which of the active rows are in `region`."""
    inside = jnp.ones(batch.nrows, bool) if batch.active is None else batch.active
    for question, holds in region.facts:
        # Only the sign matters, and a float has it even where an integer would overflow.
        inside &= question.answer(batch.only(inside).value(question.expression, jnp.float32)) == holds
    return inside


def _require_length(lengths: Array, bad: Array, problem: str) -> Array | int:
    message = f"jragged.vmap: row {{0}} has {{1}} items, but {problem}"
    return checks.require(bad.any(), ValueError, message, bad, lengths, explain=checks.at_first)


def _require_none(batch: Batch, rows: Refused, only: Array | None, equal: set[frozenset[str]]) -> Array | int:
    """A check that no row is among those that `f` fails on. `equal` gathers the symbols that must agree in all rows."""
    if rows.unequal:
        bad = _rows_in(dataclasses.replace(batch, kept=only), rows.region)
        lengths = [batch.lengths[name] for name in sorted(rows.unequal)]
        message = (
            "jragged.vmap: f needs two arguments to have the same row lengths, but row {0} has {1} items in one and "
            f"{{2}} in the other. Where they differ, {rows.reason}."
        )
        facts = {(frozenset(question.equated or ()), holds) for question, holds in rows.region.facts}
        if only is None and facts - {(pair, True) for pair in equal} == {(frozenset(rows.unequal), False)}:
            equal.add(frozenset(rows.unequal))
            a, b = (batch.offsets[name] for name in sorted(rows.unequal))
            return require_equal(a, b, message)
    else:
        bad = _rows_in(batch, rows.region)
        bad = bad & (by_length.matches(batch, rows.unless) < 0) if rows.unless else bad
        lengths = list(batch.lengths.values())[:9]
        counts = " and ".join(f"{{{i + 1}}}" for i in range(len(lengths)))
        advice = _LONG_ROWS if not rows.unless and rows.region.has_longest_rows(batch.max_length) else SHORT_ROWS
        # A digit in braces would be taken for one of the numbers.
        reason = rows.reason.replace("{", "{ ")
        message = f"jragged.vmap: f cannot run on row {{0}}, which has {counts} items: {reason}. {advice}"
    return checks.require(bad.any(), ValueError, message, bad, *lengths, explain=checks.at_first)


def _whole_batch(
    plan: Plan, stack_axes: tuple[str, ...], ragged: Sequence[Ragged], only: Array | None
) -> tuple[Batch, Array | None]:
    """All rows, with lengths and offsets that raise when used if there is one that `f` must not get.

    It comes with the zero of those checks, if there are any.
    """
    offsets = {symbol(source): x.offsets for source, x in enumerate(ragged)}
    lengths = {name: jnp.diff(own) for name, own in offsets.items()}
    counts = True if only is None else only
    bounds = list(zip(lengths.values(), plan.min_lengths, strict=True))
    long_enough = functools.reduce(jnp.logical_and, [own >= least for own, least in bounds])
    batch = Batch(
        lengths=lengths,
        offsets=offsets,
        kept=long_enough & counts if plan.skips else only,
        nrows=ragged[0].nrows,
        axis=Axis(*plan.axis_env[0], stack_axes) if plan.axis_env else None,
        has_other_cases=len(plan.row.cases) > 1,
        capacities=tuple((symbol(source), x.capacity) for source, x in enumerate(ragged)),
        max_length=plan.max_length,
        fuses=plan.fuses,
        fuses_loops=plan.fuses_loops,
    )
    equal: set[frozenset[str]] = set()
    zeros = [_require_none(batch, rows, only, equal) for rows in plan.row.refused]
    for own, least in bounds:
        if least and not plan.skips:
            problem = f"min_length is {least}. Pass fill_value= to skip such rows."
            zeros.append(_require_length(own, (own < least) & counts, problem))
        if plan.max_length is not None:
            problem = f"max_length is {plan.max_length}. Pass max_length={{1}} or more."
            zeros.append(_require_length(own, (own > plan.max_length) & counts, problem))
    zero = sum(zeros)
    if isinstance(zero, int):
        return batch, None
    offsets = {name: own + zero for name, own in offsets.items()}
    lengths = {name: jnp.diff(own) for name, own in offsets.items()}
    return dataclasses.replace(batch, offsets=offsets, lengths=lengths), zero


def _ragged_results(plan: Plan, case: Case) -> tuple[tuple[Expression, ...], ...]:
    """The sizes of each result's length axes, if a row can do nothing but give items on those."""
    types = case.types[: plan.row.structure.children()[0].num_leaves]
    if case.jaxpr.jaxpr.effects or plan.axis_env or not all(length_axes(x.shape) for x in types):
        return ()
    return tuple(dict.fromkeys(tuple(expression_of(x.shape[axis]) for axis in length_axes(x.shape)) for x in types))


def _batch_of(plan: Plan, case: Case, whole: Batch) -> Batch:
    """The batch in which only the rows of `case` have items."""
    kept = whole.kept if len(plan.row.cases) == 1 else _rows_in(whole, case.region)
    offsets = dict(whole.offsets)
    capacities = dict(whole.capacities)
    for source, length in enumerate(case.region.lengths):
        name = symbol(source)
        if kept is not None and plan.leaves_out_items(case, source):
            offsets[name] = K.prefix(K.keep(kept, whole.lengths[name]))
        if length == 0:
            capacities[name] = 0
    return dataclasses.replace(
        whole, offsets=offsets, kept=kept, capacities=tuple(capacities.items()), results=_ragged_results(plan, case)
    ).with_contributing()


def _rows(batch: Batch, array: Array, offsets: Array, shape: Shape, *, must_move: bool) -> Value:
    """The value of a ragged argument, whose rows lie in `array` at `offsets` and have `shape` in this case."""
    if shape[0] == 0:
        # All rows are the same empty array, so what `f` makes of it is computed once.
        return Value(array[:0], shape)
    if not is_length(shape[0]):
        index = offsets[:-1, None] + K.iota(shape[0])
        index = index if batch.kept is None else K.keep(batch.kept, index, -1)
        return Value(moved(lambda a: K.gather(a, index), array), shape, True)
    slots = batch.slots(shape[0])
    if must_move:
        array = moved(lambda a: K.shift(a, offsets, slots.offsets, slots.capacity, 0), array)
    else:
        array = moved(lambda a: resize(a, slots.capacity), array)
    return Value(slots.gated(array[:, None]), shape, True, (0,))


def _constants(plan: Plan, number: int, arrays: Sequence[Array]) -> list[Value]:
    """What a case closes over."""
    flags = plan.mapped[number] if plan.mapped else [False] * len(arrays)
    return [Value(array, array.shape[flag:], flag) for array, flag in zip(arrays, flags, strict=True)]


def _evaluation_of(plan: Plan, number: int, whole: Batch, given: by_length.Operands) -> Evaluation:
    case = plan.row.cases[number]
    batch = _batch_of(plan, case, whole)
    jaxpr = case.jaxpr.jaxpr
    operands = []
    for x in given.constants[number]:
        if x.mapped:
            x = dataclasses.replace(x, data=batch.slots().gated(x.data))
        elif whole.has_other_cases and not plan.axis_env and dtypes.is_inexact(x.dtype):
            # The case of the empty rows may well compute NaN. If there are none, no gradient may come from it.
            x = dataclasses.replace(x, data=gated(x.data, jnp.any(batch.kept)))  # type: ignore[arg-type]
        operands.append(x)
    for source, array, variable in zip(given.sources, given.arrays, jaxpr.invars[len(operands) :], strict=True):
        if source is None:
            operands.append(Value(batch.slots().gated(array), variable.aval.shape, True))
        else:
            offsets = whole.offsets[symbol(source)]
            must_move = plan.leaves_out_items(case, source)
            operands.append(_rows(batch, array, offsets, variable.aval.shape, must_move=must_move))
    return evaluation(batch, jaxpr, operands)


def _member(plan: Plan, *operands: Any) -> Any:
    if not plan.fuses:
        return _unfused(plan, *operands)

    def function() -> Any:
        with checks.new_scope():
            return _unfused(plan, *operands)

    return _fuse.run(function)


def _unfused(
    plan: Plan,
    stack_axes: tuple[str, ...],
    ragged: Sequence[Ragged],
    dense: Sequence[Array],
    only: Array | None,
    constants: Sequence[Sequence[Array]],
    fills: Sequence[Any],
) -> tuple[list[Any], Array | None]:
    row = plan.row
    supplies: Mapping[int | None, Iterator[Array]] = {
        None: iter(dense),
        **{source: iter(x.values.values()) for source, x in enumerate(ragged)},
    }
    whole, zero = _whole_batch(plan, stack_axes, ragged, only)
    given = by_length.Operands(
        arrays=[*(next(supplies[source]) for source in plan.sources), dataflow.numbers(whole.nrows, stack_axes)],
        sources=[*plan.sources, None],
        constants=[_constants(plan, number, own) for number, own in enumerate(constants)],
    )
    unrolled = [number for number, case in enumerate(row.cases) if case.is_unrolled]
    others = [number for number, case in enumerate(row.cases) if not case.is_unrolled]
    runs = together([_evaluation_of(plan, number, whole, given) for number in others], is_everyone=not unrolled)
    bundled = by_length.run(row, unrolled, whole, given) if unrolled else []
    merged = []
    for i, (form, fill) in enumerate(zip(row.forms, fills, strict=True)):
        pieces = [
            results.piece_of(form, results.Part(run.batch, run.values[i], plan.pair_counts[number][i]))
            for number, run in zip(others, runs, strict=True)
            if number in form.givers
        ]
        merged.append(results.merge(form, pieces + bundled[i : i + 1], fill, whole.kept))
    return merged, zero


def run(
    ragged: Sequence[Ragged], dense: Sequence[Array], only: Any, constants: Any, fills: Any, *, op: str, plan: Plan
) -> Any:
    """The flat list of results, and the zero of the checks on lengths, which hold even if no result uses a length.

    Args:
        ragged: For each source of offsets, a record whose fields are its mapped arrays in order.
        dense: The other mapped arrays.
        only: Flags for the rows that count, or None.
        constants: For each case, what it closes over.
        fills: For each result, its fill value or None.
        op: The name for errors.
        plan: The rest.
    """
    depth = max(map(stack_ndim, ragged))

    def shared(array: Any, is_mapped: bool = False) -> Array:
        return array if is_mapped else jnp.asarray(array)[(None,) * depth]

    constants = [[*map(shared, own, *(plan.mapped or ())[i : i + 1])] for i, own in enumerate(constants)]
    stack_axes = dataflow.names_of_stack_axes(depth) if plan.axis_env or plan.row.uses_numbers else ()
    member = functools.partial(_member, plan, stack_axes)
    # The function was traced under the user's promotion settings. What the rules do is no concern of those.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return map_stack(op, member, ragged, dense, only, constants, jax.tree.map(shared, fills), axis_names=stack_axes)


run_eagerly = compiled(run)


def _recorded(*operands: Any, op: str, plan: Plan) -> tuple[Any, Array | None]:
    """The results of `run`, and the record of the first check to fail, which may lie deep in a loop or a branch."""
    leaves, structure = jax.tree.flatten(operands)

    def flat(*leaves: Any) -> Any:
        with checks.new_scope():  # The ops that rules call are then parts of this one.
            return run(*jax.tree.unflatten(structure, leaves), op=op, plan=plan)

    found, record, _ = collect(flat, *leaves, keep=True)
    return found, record


_recorded_once = jax.jit(_recorded, static_argnames=("op", "plan"), inline=True)


def run_traced(*operands: Any, op: str, plan: Plan) -> list[Any]:
    """`run` on tracers, inside `guarded`. All its checks join the one late check of the op."""
    # Equal plans may hold different derivative rules of the user's, so those cannot share a trace.
    recorded = _recorded if plan.row.has_own_derivatives else _recorded_once
    (found, zero), record = recorded(*operands, op=op, plan=plan)
    if record is not None:
        checks.pass_on(record, zero)
    return found
