"""Factorisations and solves along a length axis.

Each row's matrix is padded with an identity, which leaves its own factors as they are, and JAX's batched routine does
the rest. So one compilation serves all lengths. On a CPU the rows are sorted into a few classes of length, and each is
padded only to the width of its class.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged import _kernels as K
from jragged._core.keys import moved
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter import pairs
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.bundles import in_bundles
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import interpret, rule
from jragged._vmap.interpreter.padding import cut, is_inside, padded_shape
from jragged._vmap.interpreter.values import Value
from jragged._vmap.rules import householder
from jragged._vmap.rules.others import on_items
from jragged._vmap.sizes import Size, is_length, length_axes
from jragged._vmap.tracing.attempts import trace_later

_NOT_TALL = "along a length axis it needs a matrix that is known to be tall. Pass min_length="
_CACHED_ELEMENTS = 2**16
_LEAST_RATIO, _NARROWEST = 1.6, 8  # Of one class's width to the next, and the last width.


def _widths(batch: Batch, size: Size) -> list[int]:
    """Those of the classes: the longest row, and up to two more down to about the mean."""
    longest, mean = max(batch.longest(size) or 0, 1), max(batch.slots(size).capacity / batch.nrows, _NARROWEST)
    ratio = max(math.sqrt(longest / mean / _LEAST_RATIO), _LEAST_RATIO)
    return [longest, *(width for power in (1, 2) if (width := math.ceil(longest / ratio**power)) >= mean)]


def _on_padded(batch: Batch, eqn: Equation, operands: Sequence[Value]) -> list[Value]:
    """The results of `eqn`, with an identity after each row's own part of the first operand, and zeros in the others.

    A row that does not count has only those.
    """
    parts = [pairs.on_padded_rows(batch, x, padded_shape(batch, x.shape)) for x in operands]
    is_active = jnp.ones(batch.nrows, bool) if batch.active is None else batch.active
    sizes = list(dict.fromkeys(size for x in operands for size in x.shape if is_length(size)))
    rows = is_active, [batch.counts(size) for size in sizes], [part.arrays for part in parts]

    def on_one_row(width: int | None, is_active: Array, counts: Sequence[Array], entries: Sequence[Any]) -> list[Array]:
        arrays: list[Array] = []
        for x, part, own in zip(operands, parts, entries, strict=True):
            shape = padded_shape(batch, x.shape, width)
            ends = {axis: counts[sizes.index(x.shape[axis])] for axis in length_axes(x.shape)}
            other = jnp.zeros((), x.dtype) if arrays else jnp.eye(shape[-2], shape[-1], dtype=x.dtype)
            arrays.append(jnp.where(is_active & is_inside(shape, ends), part.on_one_row(own, shape), other))
        found = zip(eqn.bind(*arrays), (padded_shape(batch, out.shape) for out in eqn.results), strict=True)
        return [jnp.pad(x, [(0, most - size) for most, size in zip(shape, x.shape, strict=True)]) for x, shape in found]

    def of_class(width: int | None, is_real: Array, own: Any) -> list[Array]:
        return jax.vmap(functools.partial(on_one_row, width))(is_real & own[0], *own[1:])

    is_cubic = all(len(length_axes(x.shape)) == 2 for x in operands) and len(sizes) == 1
    widths = _widths(batch, sizes[0]) if is_cubic and batch.fuses_loops and batch.nrows else []
    if len(widths) > 1:
        classes = (rows[1][0][:, None] <= np.array(widths[1:])[None]).sum(1, dtype=jnp.int32)
        branches, most = [functools.partial(of_class, width) for width in widths], _CACHED_ELEMENTS // widths[0] ** 2
        results = in_bundles(
            branches, classes, lambda at: jax.tree.map(lambda x: moved(lambda a: K.gather(a, at), x), rows), most
        )
    else:
        results = of_class(None, is_active, rows)
    return [cut(batch, padded, out.shape) for padded, out in zip(results, eqn.results, strict=True)]


def _is_along_a_length(operands: Sequence[Value]) -> bool:
    return any(length_axes(x.shape[-2:]) for x in operands)


@rule("cholesky", "lu", "triangular_solve")
def _with_a_square_matrix(batch: Batch, eqn: Equation, a: Value, *others: Value) -> list[Value]:
    """Padding is never a pivot for a real column: there it has only zeros."""
    if not _is_along_a_length([a, *others]):
        return on_items(batch, eqn, a, *others)
    if a.shape[-2] != a.shape[-1]:
        raise NoRuleError("along a length axis its matrix must be square")
    return _on_padded(batch, eqn, [a, *others])


@rule("qr")
def _qr(batch: Batch, eqn: Equation, a: Value) -> list[Value]:
    """Rows of zeros under a tall matrix change neither R nor its own rows of Q."""
    if not _is_along_a_length([a]):
        return on_items(batch, eqn, a)
    if is_length(a.shape[-1]) or is_length(eqn.results[1].shape[-2]):
        raise NoRuleError(_NOT_TALL)
    return _on_padded(batch, eqn, [a])


@rule("geqrf", "ormqr")
def _by_reflections(batch: Batch, eqn: Equation, a: Value, *others: Value) -> list[Value]:
    """The raw form of QR, by which Lineax solves least squares. It is plain work along the row, and pads nothing."""
    if not _is_along_a_length([a]):
        return on_items(batch, eqn, a, *others)
    if length_axes(a.shape) != [0] or len(a.shape) != 2 or not jnp.issubdtype(a.dtype, jnp.floating):
        raise NoRuleError("along a length axis it takes one real matrix, with a fixed number of columns")
    if length_axes((others[0] if others else eqn.results[1]).shape):
        raise NoRuleError(_NOT_TALL)
    function = functools.partial(householder.multiplied, **eqn.params) if others else householder.factorised
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        jaxpr = trace_later(function, [x.aval for x in eqn.inputs], batch.axis_env)
    return interpret(batch, jaxpr, [a, *others])
