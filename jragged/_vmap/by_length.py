"""Runs a row function that needs its length as a Python int, by tracing it once for each length.

Rows of one length are dealt into bundles. A loop takes a bundle at a time, and branches to the trace for its length, so
`f` sees no padding and each row costs only its own work.
"""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged import _kernels as K
from jragged._array import Ragged
from jragged._checks import checks
from jragged._core import placement
from jragged._core.options import current
from jragged._dispatch.broadcast import nest
from jragged._dispatch.closures import run_once
from jragged._dispatch.max_length import require_length
from jragged._dispatch.stacks import map_stack
from jragged._vmap.arguments import Arguments
from jragged._vmap.errors import MOST_LENGTHS
from jragged._vmap.interpreter.batch import SHORT_ROWS, moved
from jragged._vmap.results import fills_for
from jragged._vmap.tracing import refusals

Lengths = tuple[int, ...]
"""A row's length in each source of offsets."""

_BUNDLE = 32


class _Traces(NamedTuple):
    """Those of the lengths at which `f` works, the structure of their results, and why it does not at the others."""

    lengths: list[Lengths]
    jaxprs: list[Any]
    results: Any
    failure: str

    def shapes(self, result: int) -> np.ndarray:
        return np.array([own.out_avals[result].shape for own in self.jaxprs], np.int32).reshape(len(self.jaxprs), -1)


def _choices(ragged: Sequence[Ragged], least: int, most: int) -> list[Lengths]:
    """Concrete rows have their own lengths, and two more that show which axes of a result vary."""
    equal = [(n,) * len(ragged) for n in range(most, least - 1, -1)]
    if not placement.is_traced([x.offsets for x in ragged]):
        lengths = np.broadcast_arrays(*(np.diff(jax.device_get(x.offsets)) for x in ragged))
        found = np.unique(np.stack(lengths, axis=-1).reshape(-1, len(ragged)), axis=0).tolist()
        return sorted({*equal[:2], *(tuple(own) for own in found if max(own) <= most)}, reverse=True)
    if (most + 1) ** len(ragged) > MOST_LENGTHS:
        return equal
    return list(itertools.product(range(most, -1, -1), repeat=len(ragged)))


def _trace(function: Callable[..., Any], arguments: Arguments, choices: Sequence[Lengths]) -> _Traces:
    found: dict[Lengths, tuple[Any, Any]] = {}
    errors = []
    for lengths in choices:
        types = [leaf.of_row(lengths) for leaf in arguments.leaves]
        try:
            closed, results = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*types)
        except Exception as error:
            errors.append(error)
            continue
        form = jax.tree.structure(results), [(x.ndim, x.dtype) for x in closed.out_avals]
        if form == next(iter(found.values()), (None, form))[1]:
            found[lengths] = closed, form
    if not found:
        raise refusals.explained(errors[0])
    failure = f"it raises {refusals.summary(errors[-1])}" if errors else "its results have other types there"
    return _Traces(list(found), [closed for closed, _ in found.values()], next(iter(found.values()))[1][0], failure)


def _as_rows(padded: Array, shapes: np.ndarray, branch: Array, capacity: int, *, axes: int) -> Ragged:
    """`padded`, with its first `axes` after the rows cut to each row's own `shapes[branch]`."""
    sizes, rows, levels = K.gather(jnp.asarray(shapes), branch), K.iota(len(padded)), []
    places, is_live = rows, jnp.ones(len(padded), bool)
    for axis in range(axes):
        levels.append(K.prefix(K.keep(is_live, K.gather(sizes[:, axis], rows))))
        count = len(rows) * padded.shape[1 + axis]
        count = count if axis else min(count, capacity)
        rows, places = (K.expand(array, levels[-1], count) for array in (rows, places))
        places = places * padded.shape[1 + axis] + K.positions(levels[-1], count)
        is_live = K.iota(count) < levels[-1][-1]
    return nest(levels, K.gather(lax.collapse(padded, 0, 1 + axes), K.keep(is_live, places, -1), unique=True))


def _in_bundles(branches: Sequence[Callable[..., Any]], branch: Array, load: Callable[[Array], list[Array]]) -> Any:
    """For each row, the results of its `branch`, or zeros if that is -1. `load(rows)` gives their operands."""
    nrows, count = len(branch), len(branches)
    size = max(min(nrows // (2 * count), _BUNDLE), 1)
    order, bounds = K.group(branch, count)
    bundles, total = K.prefix(-(-jnp.diff(bounds) // size)), min(nrows // size + count, nrows)
    which = K.row_ids(bundles, total)
    first = K.gather(bounds, which) + (K.iota(total) - K.gather(bundles, which)) * size
    places = first[:, None] + K.iota(size)[None]
    is_real = places < K.gather(bounds, which + 1)[:, None]
    rows = K.gather(order, jnp.where(is_real, places, first[:, None]))  # A bundle is filled up with its first row.
    operands = load(rows)
    types = jax.eval_shape(branches[0], *(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in operands))
    choices = [*branches, lambda *_: [jnp.zeros(x.shape, x.dtype) for x in types]]
    # Without remat, a gradient would save the values of every branch at every step.
    found = lax.map(jax.checkpoint(lambda given: lax.switch(given[0], choices, *given[1:])), [which, *operands])
    sources = K.scatter_add(K.iota(rows.size) + 1, jnp.where(is_real, rows, -1).ravel(), nrows, unique=True) - 1
    return [K.gather(lax.collapse(x, 0, 2), sources, unique=True) for x in found]


def run(
    function: Callable[..., Any],
    arguments: Arguments,
    least: int,
    most: int,
    fill_value: Any,
    only: Array | None,
    reason: Exception,
) -> Any:
    """`function` of each row, which failed with a symbolic length for `reason`."""
    choices = _choices(arguments.ragged, least, most)
    choices = [lengths for lengths in choices if min(lengths[: arguments.sources]) >= least]
    if len(choices) > MOST_LENGTHS:
        raise reason
    if current().explain:
        logging.getLogger("jragged").warning("f is traced for each of %d lengths. %s", len(choices), reason)
    traces = _trace(function, arguments, choices)
    shapes = [traces.shapes(i) for i in range(traces.results.num_leaves)]
    ragged_axes = [max(np.flatnonzero((own != own[0]).any(0)) + 1, default=0) for own in shapes]
    dense_dtypes = [None if axes else x.dtype for x, axes in zip(traces.jaxprs[0].out_avals, ragged_axes, strict=True)]
    fills = fills_for(fill_value, traces.results, dense_dtypes)

    def of_length(lengths: Lengths, closed: Any, *arrays: Array) -> list[Array]:
        given = zip(arrays, arguments.leaves, strict=True)
        cut = [x if leaf.source is None else x[: lengths[leaf.source]] for x, leaf in given]
        found = zip(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *cut), shapes, strict=True)
        return [jnp.pad(x, [(0, a - b) for a, b in zip(own.max(0), x.shape, strict=True)]) for x, own in found]

    def member(ragged: Sequence[Ragged], dense: Sequence[Array], only: Array | None) -> list[Any]:
        offsets = [x.offsets + require_length("vmap", x.offsets, most) for x in ragged]
        lengths, table = jnp.stack([*map(jnp.diff, offsets)], axis=1), jnp.asarray(np.array(traces.lengths, np.int32))
        counts = jnp.ones(len(lengths), bool) if only is None else only
        counts &= (lengths[:, : arguments.sources] >= least).all(1) | (fill_value is None)
        matches = (lengths[:, None] == table[None]).all(2)
        bad = counts & ~matches.any(1)
        message = (
            "jragged.vmap: f cannot run on row {0}, which has {1} items. Either that is under min_length, or its "
            f"arguments must have equal lengths, or {traces.failure.replace('{', '{ ')}. {SHORT_ROWS}"
        )
        zero = checks.require(bad.any(), ValueError, message, bad, lengths[:, 0], explain=checks.at_first)
        branch = K.keep(counts & ~bad, matches.argmax(1).astype(jnp.int32), -1) + zero

        def load(rows: Array) -> list[Array]:
            supplies: Any = {None: iter(dense), **{i: iter(x.values.values()) for i, x in enumerate(ragged)}}
            index: Any = {None: rows}
            for i, own in enumerate(offsets):
                index[i] = K.gather(own, rows)[..., None] + K.iota(max(n[i] for n in traces.lengths))[None, None]
            take = [(functools.partial(K.gather, index=index[x.source]), x.source) for x in arguments.leaves]
            return [moved(gather, next(supplies[source])) for gather, source in take]

        branches = [jax.vmap(functools.partial(of_length, *own)) for own in zip(*traces[:2], strict=True)]
        results = []
        for found, own, axes, fill in zip(_in_bundles(branches, branch, load), shapes, ragged_axes, fills, strict=True):
            if not axes:
                results.append(found if fill is None else K.keep(counts, found, fill))
                continue
            fitting = [x.capacity for i, x in enumerate(ragged) if (own[:, 0] <= np.array(traces.lengths)[:, i]).all()]
            results.append(_as_rows(found, own, branch, min(fitting, default=found.size), axes=int(axes)))
        return results

    def mapped(*operands: Any) -> list[Any]:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return map_stack("vmap", member, *operands)

    return traces.results.unflatten(run_once("vmap", mapped, arguments.ragged, arguments.dense, only))
