"""Lets a row function call for work that can only be done outside its trace, on all rows at once.

A map over inner rows is such a *site*. The first time that `f` reaches it, the trace stops. The part of `f` before the
site is then mapped by itself, and gives the site's operands for all rows. The site's work makes a `Ragged` of those.
Last, `f` is traced again with that as a further argument, which the site returns. What comes before the site is in the
program twice, for XLA to merge.

A filter needs none of this, unless `f` asks a question about its length. Rows are dealt to the cases of `f` before any
of those runs, so the length must be known by then. The filter is then made a site, and its length that of an argument.
"""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import find_top_trace, set_current_trace

from jragged._core import jax_internals, placement
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._dispatch.state import State

_MOST_SITES = 32


class Site(NamedTuple):
    """Work for all rows.

    Attributes:
        key: A pytree that is equal for sites which do the same work.
        resolve: Takes a `Ragged` for each operand, with empty rows where the site is not reached, and gives some.
        line: The user's, for errors.
    """

    key: Any
    resolve: Callable[..., Any]
    line: str | None = None


class Pending(BaseException):
    """Breaks `f` off at a site whose result is not known yet. It holds even if `f` catches it.

    Attributes:
        number: How many sites come before it.
        items: The shape and dtype of the items of each operand.
    """

    def __init__(self, site: Site, number: int, operands: Sequence[Array]) -> None:
        self.site = site
        self.number = number
        self.items = [(x.shape[1:], x.dtype) for x in operands]
        self.is_found_again = False

    def is_at(self, site: Site, number: int) -> bool:
        """Whether this is that site of another trace."""
        return number == self.number and _is_same(site.key, self.site.key)


def _is_same(a: Any, b: Any) -> bool:
    def is_equal(x: Any, y: Any) -> bool:
        if x is y or placement.is_traced((x, y)):
            return x is y
        return np.array_equal(x, y) if hasattr(x, "dtype") and hasattr(y, "dtype") else bool(x == y)

    (xs, structure), (ys, other) = jax.tree.flatten(a), jax.tree.flatten(b)
    return structure == other and all(map(is_equal, xs, ys))  # type: ignore[operator]


@dataclasses.dataclass
class _Run:
    """One call of `f`.

    Attributes:
        rows: The result of each resolved site, for this row.
        until: The site whose operands are wanted in place of the results of `f`.
        reached: The site at which `f` was broken off, and its operands.
        seen: The results so far, with the operand that stands for the same site again, by its id.
    """

    stages: Stages
    rows: Sequence[Any]
    until: Pending | None
    trace: Any
    number: int = 0
    reached: tuple[Pending, Sequence[Array]] | None = None
    seen: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)


_run: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("run", default=None)


class Stages:
    """The sites of one call of `jragged.vmap` that have been resolved, and their `results`."""

    def __init__(self) -> None:
        self.caller = find_top_trace(())
        self.sites: list[Pending] = []
        self.results: list[Any] = []

    def add(self, pending: Pending, operands: Sequence[Any]) -> None:
        """Resolve a site."""
        if not pending.is_found_again:
            raise NotImplementedError(
                f"jragged.vmap: at {pending.site.line}, f maps over inner rows with a function that is made anew each "
                "time. Define that function outside f, and pass it what it needs as mapped arguments."
            )
        if len(self.sites) >= _MOST_SITES:
            raise NotImplementedError(
                f"jragged.vmap: f maps over inner rows, or asks about the length of a filter, over {_MOST_SITES} "
                "times. Use jnp.where or where= rather than a mask."
            )
        self.sites.append(pending)
        self.results.append(pending.site.resolve(*operands))

    def call(self, f: Callable[[], tuple[Any, State]], rows: Sequence[Any], until: Pending | None) -> tuple[Any, State]:
        """`f()`, or else the operands of the site `until`. The current trace is that of the row."""
        run = _Run(self, rows, until, find_top_trace(()))
        token = _run.set(run)
        try:
            results = f()
        except (Pending, Exception):
            if run.reached is None:
                raise
        finally:
            _run.reset(token)
        if until is None:
            if run.reached is not None:
                raise run.reached[0]
            return results
        if run.reached is not None and until.is_at(run.reached[0].site, run.reached[0].number):
            until.is_found_again = True
            return list(run.reached[1]), {}
        return [jnp.zeros((0, *shape), dtype) for shape, dtype in until.items], {}


def is_own(value: Any) -> bool:
    """Whether `value` is computed by the row function that is being traced, and not under a transformation in it."""
    run = _run.get()
    return run is not None and jax_tracing.belongs_to(value, run.trace)


def is_outside(value: Any) -> bool:
    """Whether `value` comes from outside that function."""
    run = _run.get()
    return run is not None and jax_internals.is_valid_in(value, run.stages.caller)


def in_own_trace() -> Any:
    """A context in which operations give arrays that are `is_own`, even inside a loop or a `jit` in the function."""
    run = _run.get()
    assert run is not None
    return set_current_trace(run.trace)


def staged(
    site: Site,
    operands: Callable[[], Sequence[Array]],
    *,
    same_for: Any = None,
    in_place: Callable[..., Any] | None = None,
) -> Any:
    """The result of a site for this row.

    Args:
        site: The work.
        operands: Gives its operands, with a length axis first and no other. It uses what `is_own` or `is_outside`.
        same_for: An array that decides the result, so that a second site with it need not count.
        in_place: Takes the site's `Pending` and its operands, and gives the result if it can do so in this trace.
    """
    run = _run.get()
    assert run is not None
    if same_for is not None and id(same_for) in run.seen:
        return run.seen[id(same_for)][0]
    number = run.number
    run.number += 1
    resolved = zip(run.stages.sites, run.rows, strict=True)
    result = next((row for known, row in resolved if known.is_at(site, number)), None)
    if result is None:
        with in_own_trace():
            arrays = operands()
            pending = Pending(site, number, arrays)
            if in_place is not None and not (run.until and run.until.is_at(site, number)):
                result = in_place(pending, *arrays)
        if result is None:
            run.reached = run.reached or (pending, arrays)
            raise pending
    run.seen[id(same_for)] = result, same_for
    return result
