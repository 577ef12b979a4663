"""`jragged.vmap`: its arguments, and the choice of how to run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged import _fuse
from jragged._core import checks, dtypes, placement
from jragged._core.jax_internals import Expression, expression_of
from jragged._ragged import Ragged, is_ragged, layers, stack_ndim, wrap
from jragged._ragged.dispatch import compiled
from jragged._ragged.guarding import guarded
from jragged._ragged.structure import require_ragged
from jragged._ragged.validity import require_valid
from jragged._vmap import expressions, program, sizes
from jragged._vmap.expressions import symbol
from jragged._vmap.program import Plan
from jragged._vmap.steps import uses_length
from jragged._vmap.tracing import cases
from jragged._vmap.tracing.refusals import RaggedField
from jragged._vmap.tracing.search import Leaf

_OP = "vmap"

FUSED_FROM = 2**12
"""The least capacity at which rows are fused. Below it, a call would not repay the compilation."""


def _is_none(value: Any) -> bool:
    return value is None


def _mapped_flags(in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[bool]:
    """For each leaf of the arguments, with a `Ragged` as one leaf, whether it is mapped."""
    flags: list[bool] = []

    def add(axis: Any, tree: Any) -> None:
        flags.extend([axis is not None] * len(jax.tree.leaves(tree, is_leaf=is_ragged)))

    try:
        jax.tree.map(add, (in_axes, 0), (args, kwargs), is_leaf=_is_none)
    except ValueError:
        raise ValueError(
            f"jragged.vmap: in_axes is {in_axes!r}, which does not match the {len(args)} positional arguments. "
            "Give 0, or a tuple with an entry for each."
        ) from None
    return flags


class _Arguments:
    """The arguments of one call, with the mapped arrays grouped by their offsets."""

    def __init__(self, in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._all, self._tree = jax.tree.flatten((args, kwargs), is_leaf=is_ragged)
        self._flags = _mapped_flags(in_axes, args, kwargs)
        mapped = [x for x, flag in zip(self._all, self._flags, strict=True) if flag]
        ragged = [require_ragged(_OP, x) for x in mapped if is_ragged(x)]
        if not ragged:
            raise TypeError("jragged.vmap: no mapped argument is a Ragged. Use jragged.asarray, or jax.vmap.")
        self.rows = (*max(ragged, key=stack_ndim).offsets.shape[:-1], ragged[0].nrows)
        self.leaves: list[Leaf] = []
        self.dense: list[Any] = []
        self._groups: list[tuple[Ragged, list[Array]]] = []
        for x in mapped:
            (self._add_ragged if is_ragged(x) else self._add_dense)(x)

    def _add_ragged(self, x: Ragged) -> None:
        arrays = [field for field in jax.tree.leaves(x.values, is_leaf=is_ragged) if not is_ragged(field)]
        if not arrays:
            raise TypeError(
                f"jragged.vmap: rows must be arrays, but those of shape {x.shape} are ragged themselves. To map over "
                "the innermost rows, use x.with_values(jragged.vmap(f)(x.values)); or flatten an axis first."
            )
        if x.nrows != self.rows[-1]:
            raise ValueError(
                f"jragged.vmap: one argument has {self.rows[-1]} rows and another {x.nrows}. They must agree."
            )
        # Arrays with the very same offsets are known to have equal rows, so they need one length and no check.
        shares = [first.offsets is x.offsets and first.capacity == x.capacity for first, _ in self._groups]
        if not any(shares):
            self._groups.append((x, []))
        source = [*shares, True].index(True)
        self._groups[source][1].extend(arrays)
        self.leaves += [Leaf(source, array.shape[stack_ndim(x) + 1 :], array.dtype) for array in arrays]

    def _add_dense(self, x: Any) -> None:
        if not isinstance(x, (Array, np.ndarray)) or x.shape[: len(self.rows)] != self.rows:
            found = f"has shape {x.shape}" if hasattr(x, "shape") else f"is a {type(x).__name__}"
            raise ValueError(
                f"jragged.vmap: a mapped argument {found}, but needs an entry for each row: an array whose shape "
                f"begins with {self.rows}. To share it among the rows, give it None in in_axes."
            )
        self.dense.append(x)
        dtype = x.dtype if isinstance(x, Array) else dtypes.canonical(x.dtype)
        self.leaves.append(Leaf(None, x.shape[len(self.rows) :], dtype))

    @property
    def ragged(self) -> list[Ragged]:
        """For each source of offsets, a record of its arrays."""
        # A record's fields are sorted by name, so the names are padded to keep the order.
        return [wrap({f"{i:06}": a for i, a in enumerate(arrays)}, first.offsets) for first, arrays in self._groups]

    def call(self, f: Callable[..., Any], *arrays: Array) -> Any:
        """`f` on one row, whose mapped arrays are `arrays`."""
        supply = iter(arrays)

        def row_of(x: Any) -> Any:
            fields = x.values if is_ragged(x) else x
            return jax.tree.map(
                lambda field: RaggedField() if is_ragged(field) else next(supply), fields, is_leaf=is_ragged
            )

        leaves = [row_of(x) if flag else x for x, flag in zip(self._all, self._flags, strict=True)]
        args, kwargs = jax.tree.unflatten(self._tree, leaves)
        return f(*args, **kwargs)


def _fills(row: cases.RowFunction, fill_value: Any) -> list[Any]:
    """For each result, what a skipped row gets, or None if that is not needed."""
    if fill_value is None:
        return [None] * len(row.forms)
    try:
        fills = jax.tree.leaves(jax.tree.broadcast(fill_value, row.results.unflatten(range(len(row.forms)))))
    except ValueError:
        raise ValueError(
            f"jragged.vmap: fill_value must be one value, or have the structure of the result, {row.results}."
        ) from None
    return [
        None if form.axes else dtypes.as_fill(_OP, fill, form.dtype)
        for fill, form in zip(fills, row.forms, strict=True)
    ]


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
    if has_checks or skips_items:
        return results
    given: dict[Any, Array] = {symbol(source): x.offsets for source, x in enumerate(ragged)}
    for i, form in enumerate(plan.row.forms):
        if form.size in given and given[form.size].shape == results[i].offsets.shape:
            results[i] = wrap(results[i].values, given[form.size])
    return results


def _is_worth_fusing(row: cases.RowFunction, ragged: Sequence[Ragged]) -> bool:
    """A user's own derivative may change between calls, and each eager gradient would then compile new loops."""
    is_large = any(isinstance(x.capacity, int) and x.capacity >= FUSED_FROM for x in ragged)
    return is_large and not row.has_own_derivatives and _fuse.is_available()


def _run_traced(plan: Plan, ragged: Sequence[Ragged], *others: Any) -> list[Any]:
    return _with_given_offsets(plan, ragged, program.run_traced(ragged, *others, op=_OP, plan=plan))


def vmap(
    f: Callable[..., Any],
    /,
    in_axes: Any = 0,
    *,
    min_length: int | None = None,
    max_length: int | None = None,
    fill_value: Any = None,
) -> Callable[..., Any]:
    """Map plain JAX code for one row over all rows, with no padding: `[f(row) for row in x]`.

    `f` is traced with a symbolic length, so it must write `row.shape[0]` and not `len(row)`. It may compare that
    length and branch on it: it is traced again for each answer. Results whose size depends on the row come back as
    `Ragged`, and the rest as arrays with an entry for each row. Empty rows reduce as they do in `jragged.sum` and its
    kin, and indexing one raises. A primitive that has no rule raises `NotImplementedError`.

    Args:
        f: A function of one row of each mapped `Ragged`, and one entry of each mapped array. The row of a record is a
            dict. Arguments and results may be pytrees.
        in_axes: 0 to map an argument and None to share it, as in `jax.vmap`. Keyword arguments are mapped.
        min_length: The least length that `f` may assume. A shorter row raises, unless there is a `fill_value`.
        max_length: The greatest length of any row; a longer one raises. `f` may assume it, as `table[:n]` does.
            Under `jit`, a result with two length axes needs it.
        fill_value: Skip the rows shorter than `min_length`, by default the empty ones. They get this in dense results,
            are empty in ragged ones, and give no gradient. One value, or a pytree like the result.

    Examples:
        >>> x = jrg.asarray([[1.0, 2.0, 6.0], [], [4.0, 5.0]])
        >>> jrg.vmap(lambda row: row - row.mean())(x).tolist()
        [[-2.0, -1.0, 3.0], [], [-0.5, 0.5]]
        >>> jrg.vmap(lambda row: row[-1] - row[0], fill_value=0)(x).tolist()
        [5.0, 0.0, 1.0]
    """
    if not callable(f):
        raise TypeError(f"jragged.vmap: f must be a function, but is {type(f).__name__}. Write jragged.vmap(f)(x).")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if not all(type(axis) is int and axis == 0 for axis in jax.tree.leaves(in_axes)):
        raise ValueError(f"jragged.vmap: in_axes may hold only 0 and None, but is {in_axes!r}. Rows lie on axis 0.")
    skips = fill_value is not None
    least = int(skips) if min_length is None else dtypes.static_int(_OP, "min_length", min_length)
    most = None if max_length is None else dtypes.static_int(_OP, "max_length", max_length, least)

    def run(arguments: _Arguments) -> Any:
        ragged, leaves = arguments.ragged, tuple(arguments.leaves)
        function = layers.watched(_OP, "row", functools.partial(arguments.call, f), uses_length)
        row, constants = cases.trace(function, leaves, least, most)
        plan = Plan(row, tuple(leaf.source for leaf in leaves), least, most, skips, _is_worth_fusing(row, ragged))
        plan = plan._replace(pair_counts=_pair_counts(plan, ragged))
        operands = ragged, arguments.dense, constants, _fills(row, fill_value)
        if not placement.is_traced(operands):
            results, _ = program.run_eagerly(*operands, op=_OP, plan=plan)
            return row.results.unflatten(results)
        require_valid(_OP, ragged)
        return row.results.unflatten(guarded(functools.partial(_run_traced, plan), *placement.place(_OP, operands)))

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        # `f` is traced in any case, and under `disable_jit` a scan would be a Python loop, which needs an int.
        with jax.disable_jit(False):
            return run(_Arguments(in_axes, args, kwargs))

    return mapped
