"""Schedules a graph as passes over the positions, and writes them as a function in LLVM's assembly.

Each lane is a row or a column, and each pass goes up to the longest row of its lanes. A lane whose row has ended
computes garbage, which no state takes in and `generated.h` does not copy out. Nothing is left for an optimiser to do.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jragged._fuse import graph
from jragged._fuse.functions import maximum
from jragged._fuse.graph import COSTLY, INT, Buffer, Node, State, Sums
from jragged._fuse.instructions import INTS, LANES, Function, LoopScope, label, literal, vector

_BLOCK = 128  # Steps that are summed in sequence.
AXIS_FIELDS = ("start", "length", "total")


@dataclasses.dataclass
class _Pass:
    """One loop: what it carries, what it keeps for reads from `elsewhere`, and the ports of its results.

    Attributes:
        zeroed: The results of the `Sums` that it starts.
        summed: Those that it adds to.
    """

    carries: list[Node] = dataclasses.field(default_factory=list)
    kept: list[Node] = dataclasses.field(default_factory=list)
    stores: list[int] = dataclasses.field(default_factory=list)
    zeroed: list[Node] = dataclasses.field(default_factory=list)
    summed: list[Node] = dataclasses.field(default_factory=list)


class Carried(NamedTuple):
    """The type of a carry, and its names: at the start, before and after a step, and after a block."""

    type: str
    start: str
    before: str
    after: str
    folded: str

    @classmethod
    def moving(cls, type: str, start: str, before: str, after: str) -> Carried:
        """One that takes no notice of blocks."""
        return cls(type, start, before, after, after)


class Walk(NamedTuple):
    """How a loop goes through its positions: `counter` takes each value below `steps`, in the direction of `sign`."""

    body: LoopScope
    is_inside: Node
    counter: str
    steps: str
    sign: int
    carried: list[Carried]


def _state_of(x: Node) -> tuple[State, int]:
    return x.data[0](), x.data[1]


def _needs(x: Node) -> Sequence[Node]:
    if x.op in ("carry", "final"):
        state, i = _state_of(x)
        return [state.carries[i], state.starts[i], state.nexts[i], *(state.folds or ())[i : i + 1]]
    if x.op == "summed":
        return x.data().inputs
    return [x.data.source, *x.args] if x.op == "elsewhere" else x.args


def reachable(results: Mapping[Buffer, Sequence[Node]]) -> list[Node]:
    """The nodes that `results` depend on, in an order that is the same in every process."""
    found = dict.fromkeys(x for nodes in results.values() for x in nodes)
    queue = list(found)
    for x in queue:
        fresh = [need for need in dict.fromkeys(_needs(x)) if need not in found]
        found.update(dict.fromkeys(fresh))
        queue += fresh
    return queue


def reads_of(results: Mapping[Buffer, Sequence[Node]]) -> list[Buffer]:
    """The arrays that `results` need."""
    return list(dict.fromkeys(x.data[0] for x in reachable(results) if x.op == "load"))


class Writer:
    """Writes a function that takes the axes, then `reads`, then the `results`, and then as many arrays as `spills`.

    Without `has_strides`, the positions of each array lie close together.
    """

    row_scope = LoopScope

    def __init__(
        self, axes: int, reads: Sequence[Buffer], results: Mapping[Buffer, Sequence[Node]], *, has_strides: bool
    ) -> None:
        self._live = reachable(results)
        self.spills: dict[Node, int] = {}
        widths = [len(AXIS_FIELDS)] * axes + [x.width for x in (*reads, *results)]
        self._function = Function(widths, strided=len(widths) if has_strides else 0)
        self._ports = {buffer: axes + i for i, buffer in enumerate(reads)}
        self._results = {port: (x.role, results[x]) for port, x in enumerate(results, axes + len(reads))}
        self._scopes = [self.row_scope(self._function)]  # The open ones, by their depth.
        self._homes: dict[Node, LoopScope] = {}  # The first pass to compute a node.
        self._longest: dict[int, str] = {}
        self._carried: dict[State, list[Node]] = collections.defaultdict(list)
        for x in (x for x in self._live if x.op == "carry"):
            self._carried[_state_of(x)[0]].append(x)

    def _place(self, x: Node) -> tuple[int, int]:
        """The port and the index of an operand's node, or of one that an earlier pass is now made to store."""
        if x.op == "load":
            return self._ports[x.data[0]], x.data[1]
        if x not in self.spills:
            self._spill(x, self._homes[x], self._homes[x].values[x])
        return self.spills[x], 0

    def _spill(self, x: Node, scope: LoopScope, value: str) -> None:
        self.spills[x] = len(self._function.widths)
        self._function.widths.append(1)
        scope.store(x.kind, [value], self.spills[x])

    def _steps(self, axis: int) -> str:
        """The number of positions that a pass takes, which is at least 1."""
        if axis not in self._longest:
            lengths = self._value(maximum(graph.of_axis("length", axis), graph.constant(1, INT)))
            most = self._scopes[0].call(INT, f"llvm.vector.reduce.smax.v{LANES}i32", (INTS, lengths))
            self._longest[axis] = self._scopes[0](f"zext i32 {most} to i64")
        return self._longest[axis]

    def _elsewhere(self, x: Node, scope: LoopScope, args: Sequence[str]) -> str:
        if args and not self._function.strided:
            source = x.kind, *self._place(x.data.source)
            if len(args) > 1 and x.data.stride > 0:
                return scope.load_or_gather(*source, args[0], args[1], self._steps(x.data.axis))
            return scope.gather(*source, args[0], self._steps(x.data.axis))
        # Lanes that are columns have one row, and so all read at one position.
        at = scope.lane(args[0], 0) if args else scope(f"add i64 {scope.position}, {x.data.by}")
        at = scope.bounded(scope.bounded(at, "sgt", "0"), "slt", scope(f"sub i64 {self._steps(x.data.axis)}, 1"))
        return scope.load(x.kind, *self._place(x.data.source), at)

    def _add(self, x: Node, term: Sums.Term) -> None:
        """One term of the sum `x`."""
        value, at, lengths = map(self._value, (term.value, *term.at))
        self._scopes[-1].add_at(x.kind, self.spills[x], at, lengths, value)

    def _instruction(self, x: Node, scope: LoopScope, args: Sequence[str]) -> str:
        match x.op:
            case "start" | "length" | "total":
                return scope.load(INT, x.data, AXIS_FIELDS.index(x.op), "0")
            case "load" | "summed":
                return scope.load(x.kind, *self._place(x), scope.position)
            case "elsewhere":
                return self._elsewhere(x, scope, args)
            case "final":  # Those of a pass are known by now, so this is of a loop over pairs.
                # If another such loop has asked for it, it goes before that one and not inside.
                state, open_scopes, self._scopes = _state_of(x)[0], self._scopes, self._scopes[:2]
                self._loop(state.axis, _Pass(self._carried[state]), reverse=False)
                self._scopes = open_scopes
                return scope.values[x]
        return scope.compute(x, args)

    def _value(self, root: Node) -> str:
        """Write whatever `root` needs, each node in the outermost scope that can hold it."""
        stack = [root]
        while stack:
            x = stack.pop()
            if x in (scope := self._scopes[x.depth]).values:
                continue
            if x in self._homes and x.cost >= COSTLY:
                scope.values[x] = scope.load(x.kind, *self._place(x), scope.position)
            elif missing := [arg for arg in x.args if arg not in self._scopes[arg.depth].values]:
                stack += [x, *reversed(missing)]
            else:
                scope.values[x] = self._instruction(x, scope, [self._scopes[arg.depth].values[arg] for arg in x.args])
                if x.depth == 1:
                    self._homes.setdefault(x, scope)
        return self._scopes[root.depth].values[root]

    def _store(self, port: int) -> None:
        nodes = self._results[port][1]
        self._scopes[-1].store(nodes[0].kind, [self._value(x) for x in nodes], port)

    def _walk(self, axis: int, depth: int, reverse: bool) -> Walk:
        outer, steps, position = self._scopes[-1], self._steps(axis), graph.position(axis, depth)
        (at, positions), sign = self._function.names(2), -1 if reverse else 1
        body = LoopScope(self._function, at, values={position: positions})
        first = outer.repeated(outer(f"sub i64 {steps}, 1") if reverse else "0")
        moving = Carried.moving(INTS, first, positions, body(f"add {INTS} {positions}, {literal(sign, INT)}"))
        return Walk(body, position < graph.of_axis("length", axis), at, steps, sign, [moving])

    def _loop(self, axis: int, own: _Pass, *, reverse: bool) -> None:
        """Write a pass, or a loop over pairs inside one. Its body comes first, which adds its constants outside it."""
        outer, depth, states = self._scopes[-1], len(self._scopes), [_state_of(x) for x in own.carries]
        walk, names = self._walk(axis, depth, reverse), self._function.names(len(states))
        starts = [self._value(state.starts[i]) for state, i in states]

        walk.body.values.update(zip(own.carries, names, strict=True))
        self._scopes.append(walk.body)
        self._homes.update({x: walk.body for x in own.carries if depth == 1})
        nexts = [self._value(graph.where(walk.is_inside, state.nexts[i], state.carries[i])) for state, i in states]
        for x in own.kept:
            self._value(x)
            self._place(x)
        for x in own.zeroed:
            self._spill(x, walk.body, literal(0, x.kind))
        for x in own.summed:
            for term in x.data().terms:
                self._add(x, term)
        for port in own.stores:
            self._store(port)

        # After a block the carries have other values than at any position, so no spill may stand in for a node here.
        self._scopes[-1] = ending = LoopScope(self._function, values=dict(zip(own.carries, nexts, strict=True)))
        homes, self._homes = self._homes, {}
        folds = [self._value((state.folds or state.carries)[i]) for state, i in states]
        self._homes = homes
        self._scopes.pop()

        walk.carried.extend(map(Carried, (vector(x.kind) for x in own.carries), starts, names, nexts, folds))
        _in_blocks(outer, walk, ending)
        for (state, i), fold in zip(states, folds, strict=True):
            outer.values[state.finals[i]] = fold
            if depth == 2:
                self._homes.setdefault(state.finals[i], outer)

    def _passes(self) -> dict[tuple[int, int], _Pass]:
        """By step and axis. A result is stored by the first pass that can, and gets its own only if there is none."""
        passes: dict[tuple[int, int], _Pass] = collections.defaultdict(_Pass)
        for state in (state for state in self._carried if state.depth == 1):
            passes[state.step, state.axis].carries += self._carried[state]
        for read in (x.data for x in self._live if x.op == "elsewhere" and x.data.source.op != "load"):
            passes[read.source.step, read.axis].kept.append(read.source)
        for x in (x for x in self._live if x.op == "summed"):
            passes[-2, x.data().axis].zeroed.append(x)  # Forwards, and before any other pass.
            passes[x.step - 1, x.data().along].summed.append(x)
        items = [(max(x.step for x in xs), role, port) for port, (role, xs) in self._results.items() if role != "r"]
        for step, role, port in sorted(items, reverse=True):
            able = [key for key in passes if key[1] == int(role) and key[0] >= step]
            passes[min(able, default=(step, int(role)))].stores.append(port)
        return passes

    def write(self) -> tuple[Function, LoopScope]:
        """The function and its body."""
        for (step, axis), own in sorted(self._passes().items()):
            self._loop(axis, own, reverse=bool(step % 2))
        for port in (port for port, (role, _) in self._results.items() if role == "r"):
            self._store(port)
        return self._function, self._scopes[0]


def _in_blocks(outer: LoopScope, walk: Walk, ending: LoopScope) -> None:
    """Run the body at each step, and `ending` after each block. Blocks do not depend on the rows in the lanes."""
    body, _, counter, steps, sign, carried = walk
    entry, head, top, bottom, tail, done, block, next_block, later = outer.function.names(9)
    first_block = outer(f"and i64 {outer(f'sub i64 {steps}, 1')}, {-_BLOCK}") if sign < 0 else 0
    outer.lines += [f"br label {entry}", label(entry), f"br label {head}", label(head)]
    outer.lines.append(f"{block} = phi i64 [{first_block}, {entry}], [{next_block}, {tail}]")
    held = [outer(f"phi {x.type} [{x.start}, {entry}], [{x.folded}, {tail}]") for x in carried]
    end = outer.bounded(outer(f"add i64 {block}, {_BLOCK}"), "slt", steps)
    first, last = (block, outer(f"sub i64 {end}, 1"))[::sign]

    outer.lines += [f"br label {top}", label(top), f"{counter} = phi i64 [{first}, {head}], [{later}, {bottom}]"]
    for x, old in zip(carried, held, strict=True):
        outer.lines.append(f"{x.before} = phi {x.type} [{old}, {head}], [{x.after}, {bottom}]")
    outer.lines += [body.lines, f"br label {bottom}", label(bottom), f"{later} = add i64 {counter}, {sign}"]
    has_more = outer(f"icmp ne i64 {counter}, {last}")
    outer.lines += [f"br i1 {has_more}, label {top}, label {tail}", label(tail), ending.lines]

    outer.lines.append(f"{next_block} = add i64 {block}, {sign * _BLOCK}")
    has_more = outer(f"icmp ult i64 {next_block}, {steps}")
    outer.lines += [f"br i1 {has_more}, label {head}, label {done}", label(done)]
