"""A second form of a loop, for long rows: its lanes are neighbouring positions of one row, and it works in place.

So nothing is transposed. What is the same for the whole row is the same in all lanes, and a reduction ends by merging
them. Work that must go from one position to the next has no such form.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from jragged._fuse import assembly, dense, graph, segments
from jragged._fuse.assembly import Carried, Walk
from jragged._fuse.functions import beats
from jragged._fuse.graph import BOOL, DTYPES, INT, Buffer, Node, Sums, UnfusibleError, where
from jragged._fuse.instructions import INTS, LANES, LoopScope, label, stored, suffix, vector

_WIDEST = 4  # Parting the elements of a wider item costs as much as a transposition.
_AHEAD = 1024
_CACHE_LINE = 64
_INSIDE = graph.node("inside", BOOL, depth=1)


def _merged(nodes: list[Node], merge: Callable[..., list[Node]]) -> list[Node]:
    """What `merge(*some, *others)` makes of all lanes, in each."""
    for bit in (2**power for power in range(LANES.bit_length() - 1)):
        nodes = merge(*nodes, *(graph.shuffled(x, [lane ^ bit for lane in range(LANES)]) for x in nodes))
    return [graph.shuffled(x, [0] * LANES) for x in nodes]


def _member(which: int) -> Node:
    """On an axis of combinations, the position of the first lane's first or second member."""
    return graph.node("member", INT, data=which, depth=1)


@dataclasses.dataclass
class Rules(segments.Rules):
    """The kernels in this form.

    Attributes:
        sources: For each axis of combinations, that of their members.
    """

    sources: dict[int, int] = dataclasses.field(default_factory=dict)

    def _total(self, axis: int, x: Node, op: str) -> Node:
        if op == "prod":  # Its order decides whether it overflows.
            self._refuse()
        merge = dense.COMBINE[segments.on_kind(op, x.kind)]
        return _merged([super()._total(axis, x, op)], lambda a, b: [merge(a, b)])[0]

    def _winner(self, axis: int, x: Node, op: str, depth: int = 1) -> list[Node]:
        def merge(a: Node, i: Node, b: Node, j: Node) -> list[Node]:
            wins = (j >= 0) & ((i < 0) | beats(op, b, a) | (~beats(op, a, b) & (j < i)))
            return [where(wins, b, a), where(wins, j, i)]

        return _merged(super()._winner(axis, x, op), merge)

    def _member_reads(self, old: int, new: int, known: list[Node]) -> list[tuple[int, list[Node]]]:
        if self.sources.setdefault(new, old) != old:
            self._refuse()
        return [(which, [_member(which)]) for which in (0, 1)]

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise UnfusibleError("it needs a lane for each row")

    _scan = _scan_back = _hold = _hold_back = _recurrence = _pairs = on_product = _refuse


@dataclasses.dataclass
class _RowScope(LoopScope):
    """Outside the passes, where memory holds a scalar for all lanes."""

    def element(self, kind: str, port: int, index: int, position: str) -> str:
        entry = self(f"getelementptr [{self.function.widths[port]} x {stored(kind)}], ptr %data{port}, i64 {position}")
        return self(f"getelementptr {stored(kind)}, ptr {entry}, i64 {index}")

    def scalar(self, kind: str, port: int, index: int, position: str) -> str:
        return self(f"load {stored(kind)}, ptr {self.element(kind, port, index, position)}")

    def load(self, kind: str, port: int, index: int, position: str) -> str:
        return self.from_memory(self.splat(stored(kind), self.scalar(kind, port, index, position)), kind)

    def store(self, kind: str, values: Sequence[str], port: int) -> None:
        for index, value in enumerate(values):
            first = self(f"extractelement {vector(stored(kind))} {self.to_memory(value, kind)}, i32 0")
            self.lines.append(f"store {stored(kind)} {first}, ptr {self.element(kind, port, index, '0')}")


@dataclasses.dataclass
class _PassScope(_RowScope):
    """A step of a pass. It may read a vector past either end of a row, but it writes only its `count` positions.

    Attributes:
        fetched: The ports of operands, which it asks for ahead, so that memory is busy during the later passes too.
        inside: The flags of those lanes.
    """

    fetched: Container[int] = ()
    count: str = ""
    inside: str = ""

    def load(self, kind: str, port: int, index: int, position: str) -> str:
        width = self.function.widths[port]
        whole = self(f"load {vector(stored(kind), width)}, ptr {self.element(kind, port, 0, position)}, align 4")
        for line in range(0, LANES, _CACHE_LINE // DTYPES[stored(kind)].itemsize) if port in self.fetched else ():
            ahead = self.element(kind, port, _AHEAD + LANES * index + line, position)
            self.call("void", "llvm.prefetch.p0", ("ptr", ahead), ("i32", "0"), ("i32", "2"), ("i32", "1"))
        return self.from_memory(self.shuffle(stored(kind), width, whole, range(index, width * LANES, width)), kind)

    def store(self, kind: str, values: Sequence[str], port: int) -> None:
        own, width = stored(kind), len(values)
        lanes, whole, mask = [i // width for i in range(width * LANES)], vector(own, width), vector(BOOL, width)
        joined, *others = (self.shuffle(own, 1, self.to_memory(value, kind), lanes) for value in values)
        for index, other in enumerate(others, 1):
            picks = [i + len(lanes) * (i % width == index) for i in range(len(lanes))]
            joined = self.shuffle(own, width, joined, picks, other)
        # Only some processors store under a mask quickly, so a full vector has its own branch.
        address, (full, partial, done) = self.element(kind, port, 0, self.position), self.function.names(3)
        is_full = self(f"icmp eq i64 {self.count}, {LANES}")
        self.lines += [f"br i1 {is_full}, label {full}, label {partial}", label(full)]
        self.lines += [f"store {whole} {joined}, ptr {address}, align 4", f"br label {done}", label(partial)]
        operands = (whole, joined), ("ptr", address), ("i32", "4"), (mask, self.shuffle(BOOL, 1, self.inside, lanes))
        self.call("void", f"llvm.masked.store.{suffix(own, len(lanes))}.p0", *operands)
        self.lines += [f"br label {done}", label(done)]


class Writer(assembly.Writer):
    """Writes this form. Arrays are as they lie in memory, from the row's entry on, and an axis is three scalars."""

    row_scope = _RowScope

    def __init__(
        self, axes: int, reads: Sequence[Buffer], results: Mapping[Buffer, Sequence[Node]], sources: Mapping[int, int]
    ) -> None:
        if any(buffer.width > _WIDEST for buffer in (*reads, *results) if buffer.role.isdigit()):
            raise UnfusibleError("its items are too wide")
        super().__init__(axes, reads, results, has_strides=False)
        self._sources = sources

    def _length(self, axis: int) -> str:
        row: Any = self._scopes[0]
        return row(f"zext i32 {row.scalar(INT, axis, assembly.AXIS_FIELDS.index('length'), '0')} to i64")

    def _elsewhere(self, x: Node, scope: Any, args: Sequence[str]) -> str:
        """The lanes are neighbours there too, or else all one, so a single load serves."""
        read, last = x.data, LANES - 1
        if args:
            at = scope.lane(args[0], last if read.stride < 0 else 0)
        else:
            at = scope(f"add i64 {scope.position}, {read.by}")
        at = scope.bounded(scope.bounded(at, "sgt", str(-LANES)), "slt", self._length(read.axis))
        found = (_PassScope if read.stride else _RowScope).load(scope, x.kind, *self._place(read.source), at)
        return scope.shuffle(x.kind, 1, found, range(last, -1, -1)) if read.stride < 0 else found

    def _add(self, x: Node, term: Sums.Term) -> None:
        scope: Any = self._scopes[-1]
        share = where(_INSIDE, term.value, 0)
        value, at = self._value(share), scope.lane(self._value(term.at[0]), 0)
        address = scope.element(x.kind, self.spills[x], 0, scope.bounded(at, "slt", self._length(x.data().axis)))
        if term.stride:
            scope.add_to(vector(x.kind), address, value)
        else:
            [total] = _merged([share], lambda a, b: [a + b])
            scope.add_to(x.kind, address, scope(f"extractelement {vector(x.kind)} {self._value(total)}, i32 0"))

    def _walk(self, axis: int, depth: int, reverse: bool) -> Walk:
        row, length, (counter, at) = self._scopes[0], self._length(axis), self._function.names(2)
        body = _PassScope(self._function, at, fetched=self._ports.values())
        body.count = body.bounded(body(f"sub i64 {length}, {at}"), "slt", str(LANES))
        if axis in self._sources:
            steps, carried = self._through_runs(self._length(self._sources[axis]), body)
            steps = row.bounded(steps, "slt", length)
        else:
            steps, carried = row(f"udiv i64 {row(f'add i64 {length}, {LANES - 1}')}, {LANES}"), []
        carried.append(Carried.moving("i64", "0", at, body(f"add i64 {at}, {body.count if carried else LANES}")))
        lanes = f"<{', '.join(f'i32 {lane}' for lane in range(LANES))}>"
        body.inside = body(f"icmp slt {INTS} {lanes}, {body.repeated(body.count)}")
        body.values |= {graph.position(axis): body(f"add {INTS} {lanes}, {body.repeated(at)}"), _INSIDE: body.inside}
        return Walk(body, _INSIDE, counter, row.bounded(steps, "sgt", "1"), 1, carried)

    def _through_runs(self, length: str, body: _PassScope) -> tuple[str, list[Carried]]:
        """A step takes only combinations that have one first member. Their second members are then neighbours."""
        row, (i, j) = self._scopes[0], self._function.names(2)
        left = body.bounded(body(f"sub i64 {length}, {j}"), "sgt", "0")
        body.count = body.bounded(left, "slt", body.count)
        body.values |= {_member(0): body.repeated(i), _member(1): body.repeated(j)}
        ends = body(f"icmp sle i64 {left}, {LANES}")
        next_i = body(f"select i1 {ends}, i64 {body(f'add i64 {i}, 1')}, i64 {i}")
        next_j = body(f"select i1 {ends}, i64 {body(f'add i64 {i}, 2')}, i64 {body(f'add i64 {j}, {LANES}')}")
        # With length - 1 = q * LANES + r, the runs take (q + 1) * (q * LANES / 2 + r) steps.
        longest = row(f"sub i64 {length}, 1")
        q, r = row(f"sdiv i64 {longest}, {LANES}"), row(f"srem i64 {longest}, {LANES}")
        factors = row(f"add i64 {q}, 1"), row(f"add i64 {row(f'mul i64 {q}, {LANES // 2}')}, {r}")
        carried = [Carried.moving("i64", "0", i, next_i), Carried.moving("i64", "1", j, next_j)]
        return row(f"mul i64 {', '.join(factors)}"), carried
