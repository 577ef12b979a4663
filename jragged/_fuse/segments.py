"""Segment kernels on nodes."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jragged import _kernels as K
from jragged._core import dtypes, jax_internals
from jragged._core.jaxprs import AnyJaxpr, Equation
from jragged._core.kernel_sets import Spec
from jragged._fuse import conversions, dense, elementary, functions, graph
from jragged._fuse.dense import Nodes, each
from jragged._fuse.graph import BOOL, DTYPES, INT, KINDS, Elsewhere, Node, State, Sums, UnfusibleError, constant, where
from jragged._kernels.layers.pairs import LEFT, RIGHT, SHARED, Band


class Signature(NamedTuple):
    """A character for each operand and result of a kernel.

    `o` is the offsets of an axis, the first of which is numbered 0 and the second 1. A digit is a buffer of items on
    that axis, `r` has an entry for each row, and `s` is shared.
    """

    operands: str
    results: str


SIGNATURES = {
    "reduce": Signature("0o", "r"),
    "argreduce": Signature("0o", "r"),
    "expand": Signature("ro", "0"),
    "scan": Signature("0o", "0"),
    "scan_back": Signature("0o", "0"),
    "with_row": Signature("0ro", "0"),
    "centered": Signature("0ro", "r"),
    "hold": Signature("00o", "0"),
    "hold_back": Signature("00o", "0"),
    "softmax": Signature("0o", "0"),
    "softmax_jvp": Signature("00o", "0"),
    "shift": Signature("0oor", "1"),
    "roll": Signature("0or", "0"),
    "pick": Signature("0or", "r"),
    "place": Signature("ror", "0"),
    "diff": Signature("0oo", "1"),
    "pair_members": Signature("0oo", "11"),
    "pair_sums": Signature("11oo", "0"),
    "matmul": Signature("0ro", "0"),
    "outer": Signature("00o", "r"),
}
# These round nothing themselves.
_MOVES = ("expand", "hold", "shift", "roll", "pick", "place", "pair_members", "partners", "recurrence")
_ON_WHOLE_ITEMS = ("pair_members", "pair_sums", "matmul", "outer")


def name_of(equation: Equation) -> str:
    """The name of a primitive, or of a kernel."""
    return equation.primitive.name.removeprefix("jragged_")


def _placeholder(aval: Any) -> Nodes:
    if aval.dtype not in KINDS:
        raise UnfusibleError(f"an array of {aval.dtype}")
    if not 0 < aval.size <= dense.NARROW:
        raise UnfusibleError(f"an array of {aval.size} elements, and the limit is {dense.NARROW}")
    return np.full(aval.shape, graph.node("any", KINDS[aval.dtype]), object)


def obstacle_in(jaxpr: AnyJaxpr) -> str | None:
    """The first thing in `jaxpr` that a loop cannot do, or None."""
    try:
        dense.evaluate(jaxpr, [_placeholder(x.aval) for x in jax_internals.open_jaxpr(jaxpr).invars])
    except UnfusibleError as obstacle:
        return str(obstacle)
    return None


def is_small_function(jaxpr: AnyJaxpr) -> bool:
    """Whether a loop can do all that `jaxpr` does."""
    return obstacle_in(jaxpr) is None


@functools.lru_cache(maxsize=64)
def _traced_on_one_pair(function: Any, *types: Spec) -> tuple[Any, list[bool]]:
    number = Spec((), np.int32)
    frame = (K.Tile((), Spec((1,), np.int32), Spec((1,), bool), number, number),) * 2  # type: ignore[arg-type]
    return jax_internals.with_needed_inputs(jax.make_jaxpr(function)(frame, *types))


def _on_one_pair(equation: Equation) -> tuple[Any, list[bool]]:
    """The function of a sweep over pairs on tiles of one slot, and which arrays of its frame and operands it takes."""
    job = equation.params["job"]
    given = zip(equation.invars[2:], job.operands, strict=True)
    types = [Spec(x.aval.shape if side == SHARED else (1, *x.aval.shape[1:]), x.aval.dtype) for x, side in given]
    return _traced_on_one_pair(job.function, *types)


def _of_pairs(equation: Equation) -> Signature | None:
    job = equation.params["job"]
    sides, given = [side for side, _ in job.results], zip(equation.invars[2:], job.operands, strict=True)
    is_narrow = all(dense.width(x.aval.shape, side != SHARED) <= dense.NARROW for x, side in given)
    if job.band != Band() or SHARED in sides or not is_narrow:
        return None
    function, needed = _on_one_pair(equation)
    _, _, left_row, _, _, _, right_row, *_ = needed  # A loop does not know the numbers of its rows.
    if left_row or right_row or not is_small_function(function):
        return None
    return Signature("oo" + "".join("01s"[side] for side in job.operands), "".join("01"[side] for side in sides))


def signature(equation: Equation) -> Signature | None:
    """That of a kernel which a loop can do, or None."""
    name, params = name_of(equation), equation.params
    if params.get("batch") != 0 or not dense.has_kinds(equation, equation.invars):
        return None
    if name == "recurrence" and is_small_function((scan := params["scan"]).body):
        rows, items = scan.constants + scan.carries, len(equation.outvars) - scan.carries
        return Signature("o" + ("r" * rows).ljust(len(equation.invars) - 1, "0"), "r" * scan.carries + "0" * items)
    widths = (dense.width(x.aval.shape, True) for x in (*equation.invars, *equation.outvars))
    if name in _ON_WHOLE_ITEMS and max(widths) > dense.NARROW:
        return None
    return _of_pairs(equation) if name == "pairs" else SIGNATURES.get(name)


def in_spare_slots(equation: Equation) -> list[Any]:
    """The number that a kernel leaves in the spare slots of each result."""
    name, params = name_of(equation), equation.params
    op = params["job"].op if name == "pairs" else params["op"] if name == "reduce" else "sum"
    if name == "argreduce":  # In a product, the result of each run of pairs is an item.
        return [-1]
    return [dtypes.identity("sum" if op == "count" else op, x.aval.dtype) for x in equation.outvars]


def on_kind(op: str, kind: str) -> str:
    """The reduction that `op` is for nodes of `kind`."""
    return op if kind != BOOL else "or" if op in ("sum", "max") else "and"


@dataclasses.dataclass
class Rules:
    """Each method named for a kernel takes its axes, then its other operands and its parameters.

    Attributes:
        states: All states and sums that have been made. Nodes do not keep them alive.
        _members: By their two axes, the states that count through pairs. All fields of a record share one.
    """

    states: list[State | Sums] = dataclasses.field(default_factory=list)
    _members: dict[tuple[int, ...], State] = dataclasses.field(default_factory=dict)

    def apply(self, equation: Equation, axes: Sequence[int], arrays: Sequence[Nodes]) -> Sequence[Nodes]:
        """The results of a kernel."""
        name = name_of(equation)
        if name in ("recurrence", "pairs", *_ON_WHOLE_ITEMS):
            results = getattr(self, f"_{name}")(equation, axes, arrays)
        else:
            results = [each(functools.partial(getattr(self, f"_{name}"), *axes, **equation.params), *arrays)]
        if name in _MOVES:
            return results
        # An empty row's extreme is the identity of its kind, which a narrower integer does not hold.
        op = equation.params["job"].op if name == "pairs" else equation.params.get("op")
        return dense.in_dtypes(
            equation, results, conversions.saturated if op in ("max", "min") else conversions.narrowed
        )

    def on_product(
        self, equation: Equation, axes: Sequence[int], outer: int, roles: Signature, arrays: Sequence[Nodes]
    ) -> Sequence[Nodes]:
        """The results of a kernel on the pairs of two axes, of which `axes[outer]` is in the outer loop."""
        inner, given = axes[1 - outer], zip(arrays, roles.operands, strict=False)
        arrays = [_in_inner_loop(x, inner) if role == str(1 - outer) else x for x, role in given]
        rules = _InInnerLoop(self.states, also=axes[outer] if roles.results == "r" else None)
        return rules.apply(equation, [inner], arrays)

    def _state(self, *arguments: Any) -> State:
        self.states.append(state := State.after(*arguments))
        return state

    def _running(self, axis: int, x: Node, op: str, reverse: bool | None, depth: int = 1) -> tuple[Node, Node]:
        """The result up to each position, and that of the row."""
        start = constant(dtypes.identity(op, DTYPES[x.kind]), x.kind)
        if op == "sum" and reverse is not None:
            start = constant(-0.0, x.kind)  # A running sum starts with the first item itself, be it -0.0.
        op = on_kind(op, x.kind)
        state = self._state([x], axis, [start] * (2 if x.is_float and op != "prod" else 1), reverse, depth)
        if len(state.starts) == 1:
            state.nexts = [dense.COMBINE[op](state.carries[0], x)]
            return state.nexts[0], state.finals[0]
        own, other = state.carries
        if op == "sum":  # `own` is the sum of this block, and `other` that of the blocks before it.
            state.nexts, state.folds = [own + x, other], [start, other + own]
            return other + state.nexts[0], state.finals[1]
        # Any NaN is kept apart, so that each step waits for one instruction.
        state.nexts = [functions.extreme_of_numbers(op, x, own), where(x.differs(x), x, other)]
        running, last = (where(nan.differs(nan), nan, best) for best, nan in (state.nexts, state.finals))
        return running, last

    def _total(self, axis: int, x: Node, op: str) -> Node:
        return self._running(axis, x, op, False if op == "prod" else None)[1]

    def _reduce(self, axis: int, x: Node, *, op: str, dtype: Any, **_: Any) -> Node:
        if op == "count":
            x, op = x.differs(0), "sum"
        x = conversions.converted(x, KINDS[dtype]) if op in ("sum", "prod") else x
        return conversions.converted(self._total(axis, x, op), KINDS[dtype])

    def _winner(self, axis: int, x: Node, op: str, depth: int = 1) -> list[Node]:
        """The row's first extreme, and its position or -1."""
        state = self._state([x], axis, [constant(0, x.kind), constant(-1, INT)], False if depth == 1 else None, depth)
        best, at = state.carries
        wins = functions.beats(op, x, best) | (at < 0)
        state.nexts = [where(wins, x, best), where(wins, graph.position(axis, depth), at)]
        return state.finals

    def _argreduce(self, axis: int, x: Node, *, op: str, **_: Any) -> Node:
        return self._winner(axis, conversions.converted(x, INT) if x.kind == BOOL else x, op)[1]

    def _expand(self, axis: int, x: Node, **_: Any) -> Node:
        return x

    def _scan(self, axis: int, x: Node, *, op: str, **_: Any) -> Node:
        return self._running(axis, x, op, False)[0]

    def _scan_back(self, axis: int, x: Node, *, op: str, **_: Any) -> Node:
        return self._running(axis, x, op, True)[0]

    def _hold(self, axis: int, x: Node, flag: Node, **_: Any) -> Node:
        state = self._state([x, flag], axis, [constant(0, x.kind)], False)
        state.nexts = [where(flag, x, state.carries[0])]
        return state.nexts[0]

    def _hold_back(self, axis: int, x: Node, flag: Node, **_: Any) -> Node:
        zero = constant(0, x.kind)
        state = self._state([x, flag], axis, [zero, zero], True)
        own, other = state.carries  # As in a running sum, which each flag starts anew.
        state.nexts, state.folds = [where(flag, 0, own + x), where(flag, 0, other)], [zero, other + own]
        return where(flag, other + (own + x), 0)

    def _with_row(self, axis: int, x: Node, item: Node, *, op: str, **_: Any) -> Node:
        function = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
        return function[op.removeprefix("r")[:3]](*((item, x) if op.startswith("r") else (x, item)))

    def _centered(self, axis: int, x: Node, center: Node, *, op: str, **_: Any) -> Node:
        gap = conversions.converted(x, center.kind) - center
        return self._total(axis, elementary.exp(gap) if op == "exp" else gap * gap, "sum")

    def _softmax(self, axis: int, x: Node, *, log: bool, **_: Any) -> Node:
        gap = x - self._total(axis, x, "max")
        total = self._total(axis, elementary.exp(gap), "sum")
        return gap - elementary.log(total) if log else elementary.exp(gap) * (1 / total)

    def _softmax_jvp(self, axis: int, tangent: Node, weight: Node, **_: Any) -> Node:
        return weight * (tangent - self._total(axis, weight * tangent, "sum"))

    def _shift(self, old: int, new: int, x: Node, by: Node, *, step: int, **_: Any) -> Node:
        at, length = graph.position(new), graph.of_axis("length", old)
        if by.op != "constant" or step < 0:
            at = by + at if step > 0 else by - at
            return where((at >= 0) & (at < length), graph.elsewhere(Elsewhere(x, old, new, stride=step), at, length), 0)
        if old == new and by.number == 0:
            return x
        is_inside = (at < length - by) & (at >= -by if by.number < 0 else True)
        return where(is_inside, graph.elsewhere(Elsewhere(x, old, new, by=int(by.number))), 0)

    def _roll(self, axis: int, x: Node, by: Node, *, step: int, **_: Any) -> Node:
        at, length = graph.position(axis), graph.of_axis("length", axis)
        if by.number in (1, -1):  # Only one item comes from the other end.
            forwards, ends = step * int(by.number), (constant(0, INT), length - 1)
            place, source = ends[::forwards]
            neighbour = graph.elsewhere(Elsewhere(x, axis, axis, by=-forwards))
            return where(at.equals(place), _item(axis, x, source), neighbour)
        rest = functions.dividing("rem", by, functions.maximum(length, constant(1, INT))) * step
        moved = where(rest < 0, rest + length, rest)
        return where(at < moved, *(self._shift(axis, axis, x, own, step=1) for own in (length - moved, -moved)))

    def _pick(self, axis: int, x: Node, at: Node, **_: Any) -> Node:
        return where((at >= 0) & (at < graph.of_axis("length", axis)), _item(axis, x, at), 0)

    def _place(self, axis: int, x: Node, at: Node, **_: Any) -> Node:
        return where(graph.position(axis).equals(at), x, 0)

    def _diff(self, old: int, new: int, x: Node, **_: Any) -> Node:
        earlier, later = (graph.elsewhere(Elsewhere(x, old, new, by=by)) for by in (0, 1))
        return later ^ earlier if x.kind == BOOL else later - earlier

    def _matmul(self, equation: Equation, axes: Sequence[int], arrays: Sequence[Nodes]) -> list[Nodes]:
        items, matrices = arrays
        return [dense.folded("sum", each(operator.mul, items[..., None], matrices), [2])]

    def _outer(self, equation: Equation, axes: Sequence[int], arrays: Sequence[Nodes]) -> list[Nodes]:
        left, right = arrays
        return [each(lambda a, b: self._total(axes[0], a * b, "sum"), left[..., None], right[:, :, None])]

    def _member_reads(self, old: int, new: int, known: list[Node]) -> list[tuple[int, list[Node]]]:
        """For the first and the second member of a combination: the stride and the arguments of a read of it."""
        length = graph.of_axis("length", old)
        if (state := self._members.get((old, new))) is None:
            # The two positions are counted up once the items are `known`, in the pass that reads them.
            state = self._members[old, new] = self._state(known, new, [constant(0, INT), constant(1, INT)], False)
            i, j = state.carries
            state.nexts = [where(j + 1 >= length, i + 1, i), where(j + 1 >= length, i + 2, j + 1)]
        is_inside = graph.position(new) < graph.of_axis("length", new)
        return [(1, [at, where(is_inside, length, 0)]) for at in state.carries]

    def _pair_members(self, equation: Equation, axes: Sequence[int], arrays: Sequence[Nodes]) -> list[Nodes]:
        (old, new), [items] = axes, arrays

        def member(stride: int, at: list[Node]) -> Nodes:
            return each(lambda x: graph.elsewhere(Elsewhere(x, old, new, stride=stride), *at), items)

        known = [graph.elsewhere(Elsewhere(x, old, new)) for x in items.flat]
        return [member(*read) for read in self._member_reads(old, new, known)]

    def _pair_sums(self, equation: Equation, axes: Sequence[int], arrays: Sequence[Nodes]) -> list[Nodes]:
        old, new = axes
        reads = self._member_reads(old, new, _flat(arrays))

        def summed(*shares: Node) -> Node:
            terms = [Sums.Term(x, *read) for x, read in zip(shares, reads, strict=True)]
            self.states.append(sums := Sums(old, new, terms))
            return sums.result

        return [each(summed, *arrays)]

    def _recurrence(self, equation: Equation, axes: Sequence[int], arrays: Sequence[Nodes]) -> list[Nodes]:
        scan = equation.params["scan"]
        a, b = scan.constants, scan.constants + scan.carries
        arrays = [x[0, ...] for x in arrays]
        state = self._state(_flat(arrays), axes[0], _flat(arrays[a:b]), scan.reverse)
        found = dense.evaluate(scan.body, [*arrays[:a], *_like(arrays[a:b], state.carries), *arrays[b:]])
        state.nexts = _flat(found[: scan.carries])
        return [x[None] for x in (*_like(arrays[a:b], state.finals), *found[scan.carries :])]

    def _pairs(self, equation: Equation, axes: Sequence[int], arrays: Sequence[Nodes]) -> list[Nodes]:
        job, (function, needed) = equation.params["job"], _on_one_pair(equation)

        @functools.cache
        def shares(own: int) -> list[Nodes]:
            """With the side `own` in the outer loop."""
            inner, operands = axes[1 - own], []
            for side in (LEFT, RIGHT):
                at, length = graph.position(axes[side], 1 + (side != own)), graph.of_axis("length", axes[side])
                operands += [np.array(x, object) for x in ([at], [constant(True, BOOL)], None, length)]
            for x, side in zip(arrays, job.operands, strict=True):
                operands.append(_in_inner_loop(x, inner) if side == 1 - own else x)
            return dense.evaluate(function, [x for x, flag in zip(operands, needed, strict=True) if flag])

        return [
            each(lambda x, side=side: self._running(axes[1 - side], x, job.op, None, 2)[1], shares(side)[i])
            for i, (side, _) in enumerate(job.results)
        ]


@dataclasses.dataclass
class _InInnerLoop(Rules):
    """The kernels on the pairs of a product, whose axis is that of the inner loop.

    Attributes:
        also: The outer axis, if a reduction is over that too.
    """

    also: int | None = None

    def _total(self, axis: int, x: Node, op: str) -> Node:
        x = self._running(axis, x, op, None, 2)[1]
        return x if self.also is None else super()._total(self.also, x, op)

    def _winner(self, axis: int, x: Node, op: str, depth: int = 2) -> list[Node]:
        return super()._winner(axis, x, op, depth)

    def _partner_sums(self, axis: int, x: Node, **_: Any) -> Node:
        return self._total(axis, x, "sum")

    _partners = Rules._expand


def _item(axis: int, x: Node, at: Node) -> Node:
    """`x` at one position of each row, which is unspecified outside it."""
    read = Elsewhere(x, axis, axis, depth=0, stride=0)
    return graph.elsewhere(read, at) if at.number is None else graph.elsewhere(read._replace(by=int(at.number)))


def _in_inner_loop(items: Nodes, axis: int) -> Nodes:
    return each(lambda x: graph.elsewhere(Elsewhere(x, axis, axis, depth=2)), items)


def _flat(arrays: Sequence[Nodes]) -> list[Node]:
    return [x for array in arrays for x in array.flat]


def _like(arrays: Sequence[Nodes], nodes: Sequence[Node]) -> list[Nodes]:
    supply = iter(nodes)
    return [np.array([next(supply) for _ in array.flat], object).reshape(array.shape) for array in arrays]
