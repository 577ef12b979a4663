"""Moves the work on filtered rows back to the rows as they were, so that `x[mask].sum(1)` moves no item.

An array in the filtered slots gets a *twin*, which holds each entry in the slot that it came from, and anything in the
slots that the mask leaves out. A reduction of the array is then one of its twin, with the identity in those slots.
Whatever enters a twin passes through the mask, which stops any NaN that the other slots give to a gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jragged import _kernels as K
from jragged._core import dtypes, jaxprs, kernel_sets
from jragged._core.jaxprs import Equation, Jaxpr
from jragged._core.options import restored
from jragged._fuse import dense, flatten, functions
from jragged._fuse.offsets import Origins
from jragged._fuse.segments import name_of

_VIEWS = ("reshape", "squeeze", "broadcast_in_dim", "zero_spares")
_COMPOSED = ("with_row", "centered", "softmax")  # Their offsets come last, and their definitions have twins.
_OF_LENGTHS = ("sub", "lt", "le", "gt", "ge", "eq", "ne")


def _named(jaxpr: Jaxpr, name: str) -> list[Equation]:
    return [own for own in jaxpr.eqns if name_of(own) == name and own.params.get("batch") == 0]


class _Twins:
    """Runs a jaxpr, with the reductions of one filter's rows taken from twins.

    Attributes:
        moves: The equations that move items by this filter's mask.
        _old: For the filter's offsets, with whatever checks have added to them, the same of the offsets before it.
        _bounds: For the starts and the ends of its rows, arrays that differ by as much.
        _totals: The variables that hold the number of items that it keeps.
    """

    def __init__(self, jaxpr: Jaxpr, ranks: Equation) -> None:
        self._jaxpr, self._ranks, self._origins = jaxpr, ranks, Origins(jaxpr.invars, jaxpr.eqns)
        self._makers = {out: own for own in jaxpr.eqns for out in own.outvars}
        self._mask, self._capacity = self._source(ranks.invars[0]), ranks.invars[0].aval.size
        self.moves = [own for own in _named(jaxpr, "compress") if self._source(own.invars[1]) is self._mask]
        self._known: dict[Any, Any] = {}
        self._twins: dict[Any, Array] = {}
        self._old: dict[Any, Array] = {}
        self._bounds: dict[Any, Array] = {}
        self._totals: set[Any] = set()

    def run(self, operands: Sequence[Any]) -> list[Any]:
        self._known = dict(zip(self._jaxpr.invars, operands, strict=True))
        count = 1 + [own is self._ranks for own in self._jaxpr.eqns].index(True)
        jaxprs.eval_equations(self._jaxpr.eqns[:count], self._known)
        mask, offsets = jaxprs.read(self._known, [self._mask, self._ranks.invars[1]])
        self._flags, self._old[self._ranks.outvars[0]] = K.keep_live(mask.ravel(), offsets[-1]), offsets
        for equation in self._jaxpr.eqns[:count]:
            self._find_twins(equation)
        jaxprs.eval_equations(self._jaxpr.eqns[count:], self._known, self._apply)
        return jaxprs.read(self._known, self._jaxpr.outvars)

    def _source(self, x: Any) -> Any:
        """The mask that `x` is a view of. They may differ in their spare slots."""
        while not isinstance(x, Literal) and x in self._makers and self._is_view(self._makers[x]):
            x = self._makers[x].invars[0]
        return x

    def _is_view(self, equation: Equation) -> bool:
        name, operands = name_of(equation), equation.invars
        if name == "shift" and equation.params["step"] == 1 and self._origins.is_zero(operands[3]):
            keeps_slots = self._origins[operands[1]].root is self._origins[operands[2]].root
        else:
            keeps_slots = name in _VIEWS
        return keeps_slots and operands[0].aval.size == equation.outvars[0].aval.size

    def _flagged(self, array: Array, op: str = "sum") -> Array:
        return K.keep(self._flags, array, dtypes.identity("sum" if op == "count" else op, array.dtype))

    def _apply(self, equation: Equation, operands: list[Any]) -> list[Any]:
        name, given = name_of(equation), [None if isinstance(x, Literal) else x for x in equation.invars]
        self._find_twins(equation)
        if name == "reduce" and given[0] in self._twins and given[1] in self._old:
            operands = [self._flagged(self._twins[given[0]], equation.params["op"]), self._old[given[1]]]
        elif name == "failure" and given[0] in self._old:
            operands = [self._old[given[0]]]
        elif name in _OF_LENGTHS and all(x in self._bounds for x in given):
            operands = [self._bounds[x] for x in given]
        elif name == "slice" and given[0] in self._old:
            self._note_slice(equation, self._old[given[0]])
        elif name in _VIEWS and given[0] in self._totals:
            self._totals.update(equation.outvars)
        elif given and given[0] in self._old and self._origins[equation.outvars[0]].root is self._ranks.outvars[0]:
            [self._old[equation.outvars[0]]] = jaxprs.bind(equation, [self._old[given[0]], *operands[1:]])
        return jaxprs.bind(equation, operands)

    def _note_slice(self, equation: Equation, old: Array) -> None:
        params, [out], nrows = equation.params, equation.outvars, len(old) - 1
        bounds = *params["start_indices"], *params["limit_indices"], *(params["strides"] or [1])
        if bounds == (nrows, nrows + 1, 1):
            self._totals.add(out)
        if bounds == (0, nrows, 1):
            self._bounds[out] = jnp.zeros(nrows, jnp.int32)
        if bounds == (1, nrows + 1, 1):
            self._bounds[out] = K.reduce(self._flags, old, "count")

    def _find_twins(self, equation: Equation) -> None:
        if equation.outvars and all(x.aval.shape[:1] == (self._capacity,) for x in equation.outvars):
            self._twins.update(zip(equation.outvars, self._twins_of(equation), strict=False))

    def _twins_of(self, equation: Equation) -> list[Array]:
        """Those of its results, or none."""
        name, operands = name_of(equation), jaxprs.read(self._known, equation.invars)
        first, second, *_ = *(None if isinstance(x, Literal) else x for x in equation.invars), None, None
        if any(equation is move for move in self.moves):
            return [self._flagged(operands[0])]
        if name == "expand" and second in self._old:
            return [self._flagged(*jaxprs.bind(equation, [operands[0], self._old[second]]))]
        if name in ("scan", "scan_back") and first in self._twins and second in self._old:
            return jaxprs.bind(equation, [self._flagged(self._twins[first], equation.params["op"]), self._old[second]])
        if name == "zero_spares" and first in self._twins and second in self._totals:
            return [self._twins[first]]
        if name == "lt" and second in self._totals and first in self._makers and _counts_slots(self._makers[first]):
            return [jnp.ones(equation.outvars[0].aval.shape, bool)]
        if _counts_slots(equation):
            [ranked], like = self._ranks.outvars, equation.outvars[0].aval
            earlier = K.expand(self._known[ranked][:-1], self._old[ranked], self._capacity)
            slots = earlier + K.scan(self._flags.astype(jnp.int32), self._old[ranked], "sum") - 1
            return [jnp.broadcast_to(K.column(slots, like), like.shape).astype(like.dtype)]
        return self._entry_by_entry(equation, operands)

    def _entry_by_entry(self, equation: Equation, operands: list[Any]) -> list[Array]:
        if (leads := dense.leading(equation)) is None:
            return []
        name, shape = equation.primitive.name, equation.outvars[0].aval.shape
        leads += [x.aval.shape[:1] == shape[:1] for x in equation.invars[len(leads) :]]
        if not any(leads):
            return [*map(self._flagged, jaxprs.bind(equation, operands))]
        for i, x in enumerate(equation.invars):
            if leads[i] and not isinstance(x, Literal) and x in self._twins:
                operands[i] = self._twins[x]
            elif leads[i] or (name == "custom_jvp_call" and x.aval.ndim):
                return []
            elif dtypes.is_inexact(x.aval.dtype) and not isinstance(x, Literal):
                if functions.function_of(name, equation.params) is None:
                    return []
                operands[i] = self._flagged(jnp.broadcast_to(operands[i], shape))
        return jaxprs.bind(equation, operands)


def _counts_slots(equation: Equation) -> bool:
    return equation.primitive.name == "iota" and equation.params["dimension"] == 0


def _decomposed(jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """The results of `jaxpr`, with the definitions of the `_COMPOSED` kernels on filtered rows."""
    origins, filtered = Origins(jaxpr.invars, jaxpr.eqns), [own.outvars[0] for own in _named(jaxpr, "ranks")]

    def apply(equation: Equation, operands: list[Any]) -> list[Any]:
        name = name_of(equation)
        if name not in _COMPOSED or not any(origins[equation.invars[-1]].root is x for x in filtered):
            return jaxprs.bind(equation, operands)
        params = {key: value for key, value in equation.params.items() if key not in ("batch", "settings")}
        with restored(equation.params["settings"]):
            return [kernel_sets.definition(name)(*operands, **params)]

    return jaxprs.eval_jaxpr(jaxpr, operands, apply)


def without_moves(jaxpr: Jaxpr, operands: Sequence[Any]) -> tuple[Jaxpr, Sequence[Any]]:
    """A flat jaxpr with the same results, and its operands. A filter stays if anything needs its items side by side."""
    for i in reversed(range(len(_named(jaxpr, "ranks")))):
        before, given = flatten.flattened(*flatten.traced(functools.partial(_decomposed, jaxpr, operands)))
        twins = _Twins(before, _named(before, "ranks")[i])
        if twins.moves:
            after, given = flatten.flattened(*flatten.traced(functools.partial(twins.run, given)))
            if len(_named(after, "compress")) + len(twins.moves) <= len(_named(before, "compress")):
                jaxpr, operands = after, given
    return jaxpr, operands
