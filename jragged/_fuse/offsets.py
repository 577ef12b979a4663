"""Which arrays of offsets in a jaxpr are the same rows.

An op that checks something gives new offsets, which are the old ones plus the check's zero. A fusion takes the oldest,
with the zeros of all that it uses added, so that it runs after those checks and keeps them alive.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from jragged._checks import checks
from jragged._core.jaxprs import Equation, Variable
from jragged._fuse.segments import name_of, signature

_KEEP_ZEROS = ("slice", "squeeze", "reshape", "broadcast_in_dim", "convert_element_type", "add", "min")


class Origin(NamedTuple):
    """A variable has the value of `root` unless a check has failed, one of those that give `zeros`."""

    root: Any
    zeros: tuple[Any, ...] = ()


def _keeps_offsets(equation: Equation) -> bool:
    if name_of(equation) == "mul":
        return isinstance(factor := equation.invars[1], Literal) and np.array_equal(factor.val, 1)
    return name_of(equation) == "poison" and equation.params["is_offsets"]


class Origins:
    """Finds the `Origin` of each variable of a jaxpr."""

    def __init__(self, operands: Sequence[Any], equations: Sequence[Equation]) -> None:
        self._makers = {out: equation for equation in equations for out in equation.outvars}
        self._zeros: set[Variable] = set()
        self._early = set(operands)  # What can be computed before any fusion runs.
        self._found: dict[Any, Origin] = {}
        for equation in equations:
            is_ready = all(isinstance(x, Literal) or x in self._early for x in equation.invars)
            if is_ready and signature(equation) is None:
                self._early.update(equation.outvars)
            self._visit(equation)

    def __getitem__(self, variable: Any) -> Origin:
        if isinstance(variable, Literal) or variable not in self._found:
            return Origin(variable)
        own = self._found[variable]
        root, zeros = self[own.root]
        return Origin(root, (*zeros, *own.zeros))

    def is_zero(self, x: Any) -> bool:
        """Whether `x` holds only zeros, unless a check has failed."""
        return not np.ndim(x.val) and x.val == 0 if isinstance(x, Literal) else x in self._zeros

    def _visit(self, equation: Equation) -> None:
        name, operands, results = name_of(equation), equation.invars, equation.outvars
        if equation.primitive is checks.check_p and equation.params["role"] != checks.RECORD:
            self._zeros.update(results)
            if equation.params["role"] == checks.EARLY:
                self._join_if_compared(operands[0], results[0])
        elif name in _KEEP_ZEROS and all(map(self.is_zero, operands)):
            self._zeros.update(results)
        elif _keeps_offsets(equation) and not isinstance(operands[0], Literal):
            self._found[results[0]] = Origin(operands[0])
        elif name == "add" and operands[0].aval.ndim == 1 and not operands[1].aval.ndim:
            offsets, zero = operands
            if not isinstance(offsets, Literal) and not isinstance(zero, Literal) and self.is_zero(zero):
                self._found[results[0]] = Origin(offsets, (zero,))

    def _join_if_compared(self, flag: Any, record: Any) -> None:
        """Two arrays are the same rows if a check fails where any of their offsets differ.

        They may be two arguments, or come from two, as the differences of each do. Every fusion on those rows then
        waits for the check, which must therefore not wait for a fusion.
        """
        for name in ("squeeze", "any", "ne"):
            maker = None if isinstance(flag, Literal) else self._makers.get(flag)
            if maker is None or name_of(maker) != name:
                return
            flag, compared = maker.invars[0], maker.invars
        a, b = (self[x].root for x in compared)
        if (
            record in self._early
            and not any(isinstance(x, Literal) for x in (a, b))
            and a is not b
            and a.aval == b.aval
        ):
            self._found[b] = Origin(a, (record,))
