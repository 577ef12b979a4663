"""The rows that a function is mapped over, and where their items lie in a buffer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import find_top_trace

from jragged import _kernels as K
from jragged._checks import checks
from jragged._core import dtypes
from jragged._core.jax_internals.dimensions import Expression, expression_of
from jragged._core.keys import moved
from jragged._vmap import expressions, sizes
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter.gradient_mask import gated
from jragged._vmap.sizes import Size

SHORT_ROWS = "If such rows are expected, pass min_length= and fill_value= to skip them."


class Slots(NamedTuple):
    """The first axis of a buffer: the items of all rows end to end, or, with no `offsets`, one slot a row.

    Attributes:
        live: Flags for the slots that count, or None if all do.
        contributing: Flags for those of them that may give a gradient, if that is not all.
    """

    capacity: int
    offsets: Any
    live: Array | None
    contributing: Array | None = None

    @property
    def differentiable(self) -> Array | None:
        """Flags for the slots that may give a gradient, or None if all may."""
        return self.live if self.contributing is None else self.contributing

    def spread(self, rows: Array) -> Array:
        """Each row's entry in each of its slots."""
        return rows if self.offsets is None else moved(lambda a: K.expand(a, self.offsets, self.capacity), rows)

    def positions(self) -> Array:
        """Each slot's position in its row."""
        return K.positions(self.offsets, self.capacity)

    def sealed(self, array: Array) -> Array:
        """`array` with zeros, and so no gradient, in the slots that are not differentiable."""
        flags = self.differentiable
        return array if flags is None or not dtypes.is_inexact(array.dtype) else K.keep(flags, array)

    def gated(self, array: Array) -> Array:
        """`array` with no gradient in those slots."""
        flags = self.differentiable
        return array if flags is None or not dtypes.is_inexact(array.dtype) else gated(array, flags)


class Axis(NamedTuple):
    """The axis of rows, if it has a name. `stack_axes` are the names of the stack's axes, over which it runs too."""

    name: Hashable
    size: Any
    stack_axes: tuple[str, ...]


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """What rules know about the rows. It can be used inside any inner trace.

    Attributes:
        lengths: For each symbol, its value in each row.
        offsets: For each symbol, the offsets of its arguments. Empty in the body of a scan along the row.
        kept: The rows that are not skipped. The others have no items on any length axis.
        chosen: The rows that take the branch, or are still in the loop, that is being interpreted.
        contributing: The rows that have a result that is not empty, as far as that is known yet.
        capacities: For each symbol, the capacity of its arguments.
        filters: For the symbol of each filter, the size of its mask.
        results: The shapes of the results, if a row whose results are all empty must give no gradient.
        has_other_cases: Whether other rows are computed by another jaxpr.
        in_quantile: Whether reading from an empty row gives NaN instead of an error.
        fuses: Whether the program will be fused.
        fuses_loops: Whether the body of each loop is to be fused on its own. It is then for one CPU.
    """

    lengths: dict[str, Array]
    offsets: dict[str, Array]
    kept: Array | None = None
    chosen: Array | None = None
    contributing: Array | None = None
    nrows: int = _static(0)
    filters: tuple[tuple[str, Expression], ...] = _static(())
    results: tuple[tuple[Expression, ...], ...] = _static(())
    axis: Axis | None = dataclasses.field(default=None, metadata={"static": True})
    has_other_cases: bool = _static(False)
    capacities: tuple[tuple[str, int], ...] = _static(())
    max_length: int | None = _static(None)
    in_quantile: bool = _static(False)
    fuses: bool = _static(False)
    fuses_loops: bool = _static(False)

    @property
    def active(self) -> Array | None:
        """The rows whose results count, or None for all."""
        return self.kept if self.chosen is None else self.chosen

    def only(self, rows: Array) -> Batch:
        """This batch with no checks on, and no shared gradient from, any but the flagged `rows`."""
        return dataclasses.replace(self, chosen=rows if self.active is None else rows & self.active)

    @property
    def axis_env(self) -> tuple[tuple[Hashable, Any], ...]:
        """What `jax.make_jaxpr` needs, to trace more of the row function."""
        return () if self.axis is None else ((self.axis.name, self.axis.size),)

    def with_filter(self, size: Size, mask_size: Size, offsets: Array, capacity: int) -> Batch:
        """This batch with the symbol `size`, for the rows that a filter leaves."""
        name = str(size)
        return dataclasses.replace(
            self,
            lengths={**self.lengths, name: jnp.diff(offsets)},
            offsets={**self.offsets, name: offsets},
            capacities=(*self.capacities, (name, capacity)),
            filters=(*self.filters, (name, expression_of(mask_size))),
        ).with_contributing()

    def with_contributing(self) -> Batch:
        """This batch with no gradient from a row whose results are all empty.

        The mean of an empty row is NaN. Its cotangent is 0 there, but 0 times NaN would reach a shared parameter.
        """
        if not self.results:
            return self
        flags = jnp.zeros(self.nrows, bool)
        for shape in self.results:
            has_items = jnp.ones(self.nrows, bool)
            for size in shape:
                if set(expressions.leaves(size, str)) <= self.lengths.keys():
                    has_items &= expressions.on_arrays(size, self.lengths) > 0
            flags |= has_items
        return dataclasses.replace(self, contributing=flags)

    def value(self, expression: Expression, dtype: Any = jnp.int32) -> Array:
        """`expression` in each row, as an integer or a float. It raises where it would wrap or lose its digits."""
        is_float = dtypes.is_inexact(dtype)
        work = dtypes.canonical(np.dtype(np.int64)) if is_float else np.dtype(dtype)
        lengths = {name: own.astype(work) for name, own in self.lengths.items()}
        longest = {name: max(capacity, 1) for name, capacity in self.capacities}
        if not expressions.may_exceed(expression, longest, jnp.iinfo(work).max):
            exact = jnp.asarray(expressions.on_arrays(expression, lengths))
            return jnp.broadcast_to(exact, (self.nrows,)).astype(dtype)
        found = expressions.estimate(expression, lengths)
        value, bad = (found.number, found.is_rough) if is_float else (found.integer, found.overflows)
        bad = bad if self.active is None else bad & self.active
        message = (
            f"jragged.vmap: arithmetic on the length of row {{0}} in f overflows {work}. Make the length a float "
            "first, with jnp.asarray(row.shape[0], float)."
        )
        return (value + checks.require(bad.any(), OverflowError, message, bad, explain=checks.at_first)).astype(dtype)

    def size(self, size: Size) -> Array:
        """The value of `size` in each row."""
        return self.value(expression_of(size))

    def counts(self, size: Size) -> Array:
        """The number of items that each row has on an axis of `size`."""
        counts = jnp.maximum(self.size(size), 0)
        return counts if self.kept is None else K.keep(self.kept, counts)

    def longest(self, *axis_sizes: Size) -> int | None:
        """A bound on these sizes in any one row, if there is a `max_length`."""
        if self.max_length is None:
            return None
        bounds = dict.fromkeys(self.lengths, self.max_length)
        for name, mask_size in self.filters:
            bounds[name] = sizes.total_bound(mask_size, bounds, 1)
        return max(sizes.total_bound(expression_of(size), bounds, 1) for size in axis_sizes)

    def slots(self, size: Size | None = None) -> Slots:
        """The slots of a buffer for an axis of `size`, or of one with an entry for each row."""
        if size is None:
            contributing = self.contributing
            if contributing is not None and self.active is not None:
                contributing &= self.active
            return Slots(self.nrows, None, self.active, contributing)
        if not self.offsets:
            raise NoRuleError("it needs a length axis where there is only one item")
        key = expression_of(size), find_top_trace(())
        if key not in self._made:
            self._made[key] = self._slots_on(size)
        return self._made[key]

    @functools.cached_property
    def _made(self) -> dict[tuple[Expression, Any], Slots]:
        """The slots for each size, and the trace in which they are valid."""
        return {}

    def _slots_on(self, size: Size) -> Slots:
        capacity = sizes.total_bound(expression_of(size), dict(self.capacities), self.nrows)
        if capacity >= dtypes.MAX_SLOTS:
            raise OverflowError(f"jragged.vmap: an axis of size {size} needs {capacity} slots. Work in batches.")
        offsets = self.offsets[str(size)] if str(size) in self.offsets else K.prefix(self.counts(size))
        if self.chosen is not None:
            return Slots(capacity, offsets, K.expand(self.chosen, offsets, capacity))
        return Slots(capacity, offsets, K.iota(capacity) < offsets[-1])

    def require_long_enough(self, bad: Array, what: str) -> Array | int:
        """A check that no active row is flagged as too short for `what`."""
        bad = bad if self.active is None else bad & self.active
        message = f"jragged.vmap: row {{0}} is too short for {what} in f. {SHORT_ROWS}"
        return checks.require(bad.any(), ValueError, message, bad, explain=checks.at_first)
