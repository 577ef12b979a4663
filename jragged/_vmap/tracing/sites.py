"""Lets a row function call for work that can only be done outside its trace, on all rows at once.

`row[mask]` is such a *site*, since its length depends on the data. The first time that `f` reaches it, the trace stops.
The part of `f` before the site is then mapped by itself, and gives the masks of all rows. From those come the positions
of the chosen items, as a `Ragged`. Last, `f` is traced again with that as a further argument, which the site returns.
So the new length is like that of any argument. What comes before the site is in the program twice, for XLA to merge.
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
from jax.extend.core import find_top_trace

from jragged._core import placement
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._core.jax_internals.dimensions import Expression
from jragged._vmap import source_info

_MOST_SITES = 32


class Site(NamedTuple):
    """Work for all rows.

    Attributes:
        key: A pytree that is equal for sites which do the same work.
        resolve: Takes a `Ragged` for each operand, with empty rows where the site is not reached, and gives some.
        mask_of: If the operand is a mask, its length. Where that is an argument's and the work is fused, `resolve`
            also gets the mask as a field of that argument.
    """

    key: Any
    resolve: Callable[..., Any]
    mask_of: Expression | None = None


class _Reached(BaseException):
    """Breaks `f` off at a site whose result is not known yet. It is no `Exception`, so that `f` does not catch it."""

    def __init__(self, site: Site, operands: Callable[[], Sequence[Array]]) -> None:
        self.site, self.operands, self.line = site, operands, source_info.current_line()


class Pending(BaseException):
    """Asks for a site to be resolved. `number` counts the sites before it, and `items` types its operands' items."""

    def __init__(self, site: Site, number: int, items: Sequence[tuple[Any, Any]], line: str | None) -> None:
        self.site, self.number, self.items, self.line = site, number, items, line
        self.is_found_again = False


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
        seen: The results so far, with the operand that stands for the same site again, by its id.
    """

    stages: Stages
    rows: Sequence[Any]
    tracer: Any
    number: int = 0
    seen: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)


_run: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("run", default=None)


class Stages:
    """The sites of one call of `jragged.vmap` that have been resolved, and their `results`."""

    def __init__(self) -> None:
        self.caller, self.results = find_top_trace(()), list[Any]()
        self.sites: list[Pending] = []

    def add(self, pending: Pending, operands: Sequence[Any]) -> None:
        """Resolve a site."""
        if not pending.is_found_again or len(self.sites) >= _MOST_SITES:
            raise NotImplementedError(
                f"jragged.vmap: f makes over {_MOST_SITES} lengths that depend on the data, or at {pending.line} maps "
                "over inner rows with a function that is made anew each time. Use jnp.where rather than a mask, or "
                "define that function outside f, and pass it what it needs as mapped arguments."
            )
        self.sites.append(pending)
        self.results.append(pending.site.resolve(*operands))

    def call(self, f: Callable[[], Any], rows: Sequence[Any], tracer: Any, until: Pending | None) -> Any:
        """`f()`, or else the operands of the site `until`. `tracer` is one of the row's arrays."""
        run = _Run(self, rows, tracer)
        token = _run.set(run)
        try:
            results = f()
        except _Reached as reached:
            if until is None:
                items = [(x.shape[1:], x.dtype) for x in reached.operands()]
                raise Pending(reached.site, run.number, items, reached.line) from None
            if run.number == until.number and _is_same(reached.site.key, until.site.key):
                until.is_found_again = True
                return list(reached.operands())
        finally:
            _run.reset(token)
        return results if until is None else [jnp.zeros((0, *shape), dtype) for shape, dtype in until.items]


def is_own(value: Any) -> bool:
    """Whether `value` is computed by the row function that is being traced, and not under a transformation in it."""
    run = _run.get()
    return run is not None and jax_tracing.share_a_trace(value, run.tracer)


def is_outside(value: Any) -> bool:
    """Whether `value` comes from outside that function."""
    run = _run.get()
    return run is not None and jax_tracing.is_valid_in(value, run.stages.caller)


def staged(site: Site, operands: Callable[[], Sequence[Array]], *, same_for: Any = None) -> Any:
    """The result of a site for this row.

    Args:
        site: The work.
        operands: Gives its operands, with a length axis first and no other. It uses what `is_own` or `is_outside`.
        same_for: An array that decides the result, so that a second site with it need not count.
    """
    run = _run.get()
    assert run is not None
    if same_for is not None and id(same_for) in run.seen:
        return run.seen[id(same_for)][0]
    for known, result in zip(run.stages.sites, run.rows, strict=True):
        if known.number == run.number and _is_same(known.site.key, site.key):
            run.number += 1
            run.seen[id(same_for)] = result, same_for
            return result
    raise _Reached(site, operands)
