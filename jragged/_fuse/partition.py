"""Decides which equations of a flat jaxpr run together.

The program runs in *stages*. Each has its plain equations, and then one fusion for each number of rows and kind of
lanes. A kernel that a loop can do starts a fusion or joins one, and so does whatever treats its results entry by entry.
Anything else that needs such a result waits for the next stage. Last, each fusion takes in the elementwise work that
leads up to it.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from jragged._checks import checks
from jragged._core.jaxprs import Equation, Jaxpr
from jragged._fuse import dense, products, segments
from jragged._fuse.offsets import Origins
from jragged._fuse.products import Pairs

ROWS, SHARED = "r", "s"
"""The *context* of an array says what its first axis is: one of these, `Pairs`, or else the offsets of its items."""


class Member(NamedTuple):
    """An equation in a fusion, with the contexts of its operands and results. None is an operand that is not read.

    Attributes:
        axes: The offsets that it uses, if it is a kernel or reads them.
        use: How it uses the pairs of a product, if it is a kernel on those.
    """

    equation: Equation
    operands: Sequence[Any]
    results: Sequence[Any]
    axes: Sequence[Any] = ()
    use: products.Use | None = None

    @property
    def is_kernel(self) -> bool:
        """Whether it is a segment kernel."""
        return bool(self.axes) and self.equation.primitive.name != "slice"

    @property
    def arrays(self) -> list[tuple[Any, Any]]:
        """The operands that it reads and its results, each with its context."""
        pairs = zip([*self.equation.invars, *self.equation.outvars], [*self.operands, *self.results], strict=True)
        return [(x, context) for x, context in pairs if context is not None]

    @property
    def columns(self) -> int:
        """The width of its items if they are wide, and else 0. Among wide ones, a scalar would fill all the lanes."""
        widest = max((dense.width(x.aval.shape, context != SHARED) for x, context in self.arrays), default=0)
        return widest if widest > dense.NARROW else 0


@dataclasses.dataclass(eq=False)
class Group:
    """The equations of a fusion.

    Attributes:
        members: Those that only it can compute, and the plain ones that it takes in, in order.
        results: Its variables that are needed elsewhere, with their contexts.
    """

    stage: int
    nrows: int
    columns: int
    members: list[Member] = dataclasses.field(default_factory=list)
    results: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def equations(self) -> list[Equation]:
        """Each of the members' equations, once."""
        return list({id(member.equation): member.equation for member in self.members}.values())


Asker = tuple[Group, Any]
"""A group that needs a variable, and the context in which it does."""


def variables(atoms: Sequence[Any]) -> list[Any]:
    """`atoms` without the literals."""
    return [x for x in atoms if not isinstance(x, Literal)]


def _dense_member(equation: Equation, context: Any) -> Member | None:
    if context == SHARED:
        is_small = all(x.aval.size <= dense.NARROW for x in (*dense.operands_of(equation), *equation.outvars))
        flags = [False] * len(dense.operands_of(equation)) if dense.is_known(equation) and is_small else None
    else:
        flags = dense.leading(equation)
    if flags is None or (context == ROWS and equation.primitive.name == "iota" and not equation.params["dimension"]):
        return None
    operands = [context if flag else SHARED for flag in flags] + [None] * (len(equation.invars) - len(flags))
    return Member(equation, operands, [context] * len(equation.outvars))


def _on_pairs(equation: Equation, use: products.Use) -> Member | None:
    if use.signature is None:
        return _dense_member(equation, use.pairs)
    contexts = {ROWS: ROWS, "o": None, "p": use.pairs, "0": use.pairs.axes[0], "1": use.pairs.axes[1]}
    operands, results = ([contexts[role] for role in own] for own in use.signature)
    return Member(equation, operands, results, use.pairs.axes, use)


def _in_order(equations: Sequence[Equation], kernels: dict[int, Any]) -> list[Equation]:
    """The equations that wait for no kernel of a fusion, and then the others."""
    early, late, waiting = list[Equation](), list[Equation](), set[Any]()
    for equation in equations:
        waits = id(equation) in kernels or not waiting.isdisjoint(variables(equation.invars))
        waiting.update(equation.outvars if waits else ())
        (late if waits else early).append(equation)
    return early + late


class Partition:
    """The stages of a flat jaxpr.

    Attributes:
        breaks: The equations that needed a result of a fusion, and could not join it.
        of_other_width: The ids of those among them that only the width of their items kept out.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._kernels = {id(own): found for own in jaxpr.eqns if (found := segments.signature(own))}
        self._equations = _in_order(jaxpr.eqns, self._kernels)
        self.origins = Origins(jaxpr.invars, self._equations)
        self._uses = products.uses(jaxpr, self.origins)
        self.groups: dict[tuple[int, int, int], Group] = {}
        self.breaks: list[Equation] = []
        self.of_other_width: set[int] = set()
        self._stages: dict[Any, int] = collections.defaultdict(int)
        self._places: dict[Any, tuple[Group, Any]] = {}
        self._members: dict[int, tuple[Group, Member]] = {}
        self._plain: dict[int, list[Equation]] = collections.defaultdict(list)
        self._axes: set[Any] = set()
        self._last_check = 0
        for equation in self._equations:
            self._place(equation)
        self._gather(jaxpr.outvars)

    def steps(self) -> Iterator[Equation | Group]:
        """What to run, in order. A plain equation that only fusions need is dead code."""
        for stage in range(1 + max(self._stages.values(), default=0)):
            yield from self._plain[stage]
            yield from (group for group in self.groups.values() if group.stage == stage)

    def _kernel(self, equation: Equation) -> Member | None:
        if use := self._uses.get(id(equation)):
            is_right = use.signature is not None and use.signature.results == "1"
            return _on_pairs(equation, use._replace(pairs=use.pairs._replace(outer=int(is_right))))
        if (signature := self._kernels.get(id(equation))) is None:
            return None
        roles = zip(equation.invars, signature.operands, strict=True)
        axes = [self.origins[x].root for x, role in roles if role == "o"]
        if variables(axes) != axes or len({axis.aval.size for axis in axes}) > 1 or axes[0].aval.size < 2:
            return None
        contexts = {ROWS: ROWS, SHARED: SHARED, "o": None, **{str(i): axis for i, axis in enumerate(axes)}}
        operands, results = ([contexts[role] for role in own] for own in signature)
        return Member(equation, operands, results, axes)

    def _place(self, equation: Equation) -> None:
        """Find its stage, and its group if any. Its *fresh* operands come from a fusion of the latest stage."""
        stage = max((self._stages[x] for x in variables(equation.invars)), default=0)
        fresh = [
            (i, *self._places[x])
            for i, x in enumerate(equation.invars)
            if not isinstance(x, Literal) and x in self._places and self._stages[x] == stage
        ]
        member = kernel = self._kernel(equation)
        read = [place for place in fresh if place[0] < len(dense.operands_of(equation))]
        if kernel is None and read:
            member = _dense_member(equation, read[0][2])
        use = self._uses.get(id(equation))
        axes = use.pairs.axes if use else kernel.axes if kernel else ()
        nrows = axes[0].aval.size - 1 if axes else read[0][1].nrows if read else 0

        def fits(i: int, group: Group, context: Any) -> bool:
            is_unread = not (member and member.is_kernel) and i >= len(dense.operands_of(equation))
            return member is not None and group.nrows == nrows and (is_unread or member.operands[i] == context)

        all_fit = all(fits(*place) for place in fresh)
        if all_fit and member and any(group.columns != member.columns for _, group, _ in fresh):
            all_fit = False
            self.of_other_width.add(id(equation))
        if not all_fit:
            stage, member = stage + 1, kernel
            self.breaks.append(equation)
        if equation.primitive is checks.check_p:  # The first check to fail must still be the first.
            stage = self._last_check = max(stage, self._last_check)
        self._stages.update(dict.fromkeys(equation.outvars, stage))
        if member is None:
            self._plain[stage].append(equation)
            return
        if use and not use.is_sink:  # Each group that needs it will take it in.
            return
        group = self.groups.setdefault((stage, nrows, member.columns), Group(stage, nrows, member.columns))
        self._axes.update(member.axes)
        self._members[id(equation)] = group, member
        self._places.update({x: (group, context) for x, context in zip(equation.outvars, member.results, strict=True)})

    def _as_member(self, equation: Equation, group: Group, context: Any) -> Member | None:
        """A plain equation as a member. The rows' starts, their ends and their total are read from their axis."""
        if use := self._uses.get(id(equation)):
            return _on_pairs(equation, use._replace(pairs=context))
        if equation.primitive.name == "slice" and variables(roots := [self.origins[equation.invars[0]].root]):
            params, count = equation.params, group.nrows
            bounds = [(0, count), (1, count + 1)] if context == ROWS else [(count, count + 1)] * (context == SHARED)
            is_axis = roots[0] in self._axes and roots[0].aval.size == count + 1 and params["strides"] in (None, (1,))
            if is_axis and (*params["start_indices"], *params["limit_indices"]) in bounds:
                return Member(equation, [None], [context], roots)
            if context == SHARED and self.origins.is_zero(equation.invars[0]):
                return None  # A check's record would count as an item of its own size.
        # What all rows share is computed once, by XLA, unless it may be a constant or a total.
        return _dense_member(equation, context) if context != SHARED or dense.is_exact(equation) else None

    def _take_in(self, equation: Equation, askers: Sequence[Asker]) -> tuple[list[tuple[Group, Member]], bool]:
        """The groups that compute a plain equation themselves, and whether another of the `askers` needs its result."""
        found = [(group, self._as_member(equation, group, context)) for group, context in askers if context is not None]
        taken = [(group, member) for group, member in found if member]
        return taken, len(taken) < len(found) or {group for group, _ in askers} != {group for group, _ in taken}

    def _gather(self, results: Sequence[Any]) -> None:
        """Walk backwards, noting who needs each variable: plain code, or groups in some contexts."""
        outside = set(variables(results))
        asked: dict[Any, dict[Asker, None]] = collections.defaultdict(dict)
        for equation in reversed(self._equations):
            if id(equation) in self._members:
                taken = [self._members[id(equation)]]
                for x in equation.outvars:
                    group, context = self._places[x]
                    if x in outside or any(other is not group for other, _ in asked[x]):
                        group.results[x] = context
            else:
                taken, is_needed = self._take_in(equation, list({own: 0 for x in equation.outvars for own in asked[x]}))
                is_needed |= not outside.isdisjoint(equation.outvars)
                # XLA rounds otherwise than a loop. Were two to compute a float, it might not equal its own maximum.
                if taken and is_needed + len({group for group, _ in taken}) > 1 and not dense.is_exact(equation):
                    taken = [(group, member) for group, member in taken if isinstance(member.results[0], Pairs)]
                    is_needed = True
                is_needed &= id(equation) not in self._uses
                outside.update(variables(equation.invars) if is_needed else ())
            for group, member in taken:
                group.members.insert(0, member)
                outside.update(member.axes)
                for x, context in zip(equation.invars, member.operands, strict=True):
                    if not isinstance(x, Literal):
                        asked[x][group, context] = None
