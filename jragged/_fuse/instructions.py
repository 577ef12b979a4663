"""Lines of LLVM's assembly, on vectors of `LANES`. A *port* is the number of an array in the function's arguments."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jragged._fuse.graph import BOOL, DOUBLE, DTYPES, FLOAT, INT, LONG, Node

LANES = 16

_ON_FLOATS = {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_ON_INTS = {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne", "div": "sdiv", "rem": "srem"}
_ON_OTHERS = {INT: _ON_INTS, LONG: _ON_INTS, BOOL: {**_ON_INTS, "lt": "icmp ult", "le": "icmp ule"}}


def vector(kind: str, width: int = 1) -> str:
    """The type of the lanes of one node, or of `width` nodes."""
    return f"<{width * LANES} x {kind}>"


INTS, FLAGS = vector(INT), vector(BOOL)


def stored(kind: str) -> str:
    """The kind that memory holds for a node's."""
    return INT if kind == BOOL else kind


def suffix(kind: str, lanes: int = LANES) -> str:
    """A vector's type, as it ends the name of one of LLVM's functions."""
    return f"v{lanes}{DTYPES[kind].kind}{8 * DTYPES[kind].itemsize}"


def literal(number: Any, kind: str) -> str:
    """`number` in all lanes."""
    text = f"0x{np.float64(number).view(np.uint64):016X}" if kind in (FLOAT, DOUBLE) else str(int(number))
    return f"<{', '.join([f'{kind} {text}'] * LANES)}>"


def label(name: str) -> str:
    """The start of the block `name`."""
    return f"{name.removeprefix('%')}:"


def _flattened(lines: list[Any]) -> Iterator[str]:
    for line in lines:
        yield from [line] if isinstance(line, str) else _flattened(line)


@dataclasses.dataclass
class Function:
    """What all the scopes of a function share.

    Attributes:
        widths: For each port, the number of vectors at one position.
        strided: This many of the first ports have a distance between positions that is known only when it runs.
    """

    widths: list[int]
    strided: int
    declarations: dict[str, None] = dataclasses.field(default_factory=dict)
    _numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def names(self, count: int) -> list[str]:
        """New names, for values or for blocks."""
        return [f"%v{next(self._numbers)}" for _ in range(count)]

    def text(self, body: LoopScope) -> str:
        """The function's definition, from its arguments on."""
        lines = ["(ptr %data, ptr %stride) nounwind {"]
        for port, (name, kind) in itertools.product(range(len(self.widths)), [("data", "ptr"), ("stride", "i64")]):
            lines.append(f"%{name}{port}.at = getelementptr {kind}, ptr %{name}, i64 {port}")
            lines.append(f"%{name}{port} = load {kind}, ptr %{name}{port}.at")
        return "\n".join([*lines, *_flattened(body.lines), "ret void", "}"])


def module(functions: Sequence[tuple[Function, LoopScope]]) -> str:
    """A module of these functions and their bodies, which are named `loop0`, `loop1` and so on."""
    definitions = [f"define void @loop{i}{function.text(body)}" for i, (function, body) in enumerate(functions)]
    return "\n".join([*definitions, *dict.fromkeys(x for function, _ in functions for x in function.declarations)])


@dataclasses.dataclass
class LoopScope:
    """The body of a function or of a loop. Its methods write lines, and most give the name of a result.

    Attributes:
        position: The loop's, as an i64.
        lines: Text, and the lists of inner scopes. So a line can still be added to a loop that has been closed.
        values: The names of the nodes that it has computed.
    """

    function: Function
    position: str = "0"
    lines: list[Any] = dataclasses.field(default_factory=list)
    values: dict[Node, str] = dataclasses.field(default_factory=dict)

    def __call__(self, instruction: str) -> str:
        [name] = self.function.names(1)
        self.lines.append(f"{name} = {instruction}")
        return name

    def call(self, result: str, name: str, *operands: tuple[str, str]) -> str:
        """A call with operands that are a type and a value each."""
        self.function.declarations[f"declare {result} @{name}({', '.join(kind for kind, _ in operands)})"] = None
        instruction = f"call {result} @{name}({', '.join(map(' '.join, operands))})"
        if result == "void":
            self.lines.append(instruction)
            return ""
        return self(instruction)

    def bounded(self, value: str, comparison: str, bound: str) -> str:
        """The i64 `value` if it passes the comparison with `bound`, or else that."""
        passes = self(f"icmp {comparison} i64 {value}, {bound}")
        return self(f"select i1 {passes}, i64 {value}, i64 {bound}")

    def shuffle(self, kind: str, width: int, value: str, lanes: Iterable[int], other: str = "poison") -> str:
        """These lanes of `value` and `other`, side by side."""
        own, picks = vector(kind, width), [f"i32 {lane}" for lane in lanes]
        return self(f"shufflevector {own} {value}, {own} {other}, <{len(picks)} x i32> <{', '.join(picks)}>")

    def splat(self, kind: str, scalar: str) -> str:
        """A scalar in all lanes."""
        return self.shuffle(kind, 1, self(f"insertelement {vector(kind)} poison, {kind} {scalar}, i32 0"), [0] * LANES)

    def repeated(self, number: str) -> str:
        """An i64 that fits an i32, in all lanes."""
        return self.splat(INT, self(f"trunc i64 {number} to i32"))

    def lane(self, integers: str, which: int) -> str:
        """One lane of an i32, as an i64."""
        return self(f"sext i32 {self(f'extractelement {INTS} {integers}, i32 {which}')} to i64")

    def _address(self, kind: str, port: int, index: int, position: str) -> str:
        size = LANES * DTYPES[stored(kind)].itemsize
        stride = f"%stride{port}" if port < self.function.strided else size * self.function.widths[port]
        distance = self(f"mul i64 {position}, {stride}")
        entry = self(f"getelementptr i8, ptr %data{port}, i64 {distance}")
        return self(f"getelementptr i8, ptr {entry}, i64 {size * index}")

    def to_memory(self, value: str, kind: str) -> str:
        """A flag is stored as an i32."""
        return self(f"zext {FLAGS} {value} to {INTS}") if kind == BOOL else value

    def from_memory(self, value: str, kind: str) -> str:
        """The reverse."""
        return self(f"icmp ne {INTS} {value}, zeroinitializer") if kind == BOOL else value

    def load(self, kind: str, port: int, index: int, position: str) -> str:
        """The vector `index` at a position of a port."""
        address = self._address(kind, port, index, position)
        return self.from_memory(self(f"load {vector(stored(kind))}, ptr {address}, align 4"), kind)

    def store(self, kind: str, values: Sequence[str], port: int) -> None:
        """All vectors of a port, at the loop's position."""
        for index, value in enumerate(values):
            value, address = self.to_memory(value, kind), self._address(kind, port, index, self.position)
            self.lines.append(f"store {vector(stored(kind))} {value}, ptr {address}, align 4")

    def _pointers(self, kind: str, port: int, index: int, positions: str) -> tuple[str, str]:
        """Each lane's own entry at its position, as an operand."""
        entries = self(f"mul {INTS} {positions}, {literal(LANES * self.function.widths[port], INT)}")
        lanes = ", ".join(f"i32 {LANES * index + lane}" for lane in range(LANES))
        places = self(f"add {INTS} {entries}, <{lanes}>")
        return vector("ptr"), self(f"getelementptr {stored(kind)}, ptr %data{port}, {INTS} {places}")

    def _gathered(self, kind: str, pointers: tuple[str, str]) -> str:
        others = ("i32", "4"), (FLAGS, literal(True, BOOL)), (vector(kind), "poison")
        return self.call(vector(kind), f"llvm.masked.gather.{suffix(kind)}.v{LANES}p0", pointers, *others)

    def _below(self, positions: str, bounds: str) -> tuple[str, str]:
        """Flags for the positions within their bounds, and the positions with 0 for the others."""
        is_inside = self(f"icmp ult {INTS} {positions}, {bounds}")
        return is_inside, self(f"select {FLAGS} {is_inside}, {INTS} {positions}, {INTS} zeroinitializer")

    def gather(self, kind: str, port: int, index: int, positions: str, count: str) -> str:
        """A load from another position in each lane. Those that are not below `count` read the first."""
        pointers = self._pointers(kind, port, index, self._below(positions, self.repeated(count))[1])
        return self.from_memory(self._gathered(stored(kind), pointers), kind)

    def _only_position(self, positions: str, lengths: str) -> tuple[str, str]:
        """Whether all the positions that lie within their `lengths` are the same, and the greatest of them."""
        if (key := (positions, lengths)) not in self._agreed:
            is_inside, inside = self._below(positions, lengths)
            last = self.call(INT, f"llvm.vector.reduce.smax.v{LANES}i32", (INTS, inside))
            differs = self(f"and {FLAGS} {is_inside}, {self(f'icmp ne {INTS} {positions}, {self.splat(INT, last)}')}")
            self._agreed[key] = self(f"icmp eq i{LANES} {self(f'bitcast {FLAGS} {differs} to i{LANES}')}, 0"), last
        return self._agreed[key]

    @functools.cached_property
    def _agreed(self) -> dict[tuple[str, str], tuple[str, str]]:
        return {}

    def load_or_gather(self, kind: str, port: int, index: int, positions: str, lengths: str, count: str) -> str:
        """`gather`, or one load if all the positions that lie within their `lengths` are the same."""
        is_one, last = self._only_position(positions, lengths)
        one, several, done = self.function.names(3)
        self.lines += [f"br i1 {is_one}, label {one}, label {several}", label(one)]
        loaded = self.load(kind, port, index, self(f"zext i32 {last} to i64"))
        self.lines += [f"br label {done}", label(several)]
        gathered = self.gather(kind, port, index, positions, count)
        self.lines += [f"br label {done}", label(done)]
        return self(f"phi {vector(kind)} [{loaded}, {one}], [{gathered}, {several}]")

    def add_to(self, type: str, address: str, value: str) -> None:
        """Add floats to memory."""
        total = self(f"fadd {type} {self(f'load {type}, ptr {address}, align 4')}, {value}")
        self.lines.append(f"store {type} {total}, ptr {address}, align 4")

    def add_at(self, kind: str, port: int, positions: str, lengths: str, value: str) -> None:
        """Add floats at the positions that lie within their `lengths`."""
        own, (is_inside, inside) = vector(kind), self._below(positions, lengths)
        value = self(f"select {FLAGS} {is_inside}, {own} {value}, {own} zeroinitializer")
        (is_one, last), (one, several, done) = self._only_position(positions, lengths), self.function.names(3)
        self.lines += [f"br i1 {is_one}, label {one}, label {several}", label(one)]
        self.add_to(own, self._address(kind, port, 0, self(f"zext i32 {last} to i64")), value)
        self.lines += [f"br label {done}", label(several)]
        pointers = self._pointers(kind, port, 0, inside)
        total = own, self(f"fadd {own} {self._gathered(kind, pointers)}, {value}")
        name = f"llvm.masked.scatter.{suffix(kind)}.v{LANES}p0"
        self.call("void", name, total, pointers, ("i32", "4"), (FLAGS, literal(True, BOOL)))
        self.lines += [f"br label {done}", label(done)]

    def _lane_by_lane(self, name: str, kind: str, flags: str, *operands: str) -> str:
        """A loop that calls a function of C's, and is skipped if no lane is flagged."""
        floats = vector(kind)
        before, body, after, lane, later, filled = self.function.names(6)
        merge = f"phi {floats} [zeroinitializer, {before}], [{filled}, {body}]"
        self.lines += [f"br label {before}", label(before)]
        bits = self(f"bitcast {FLAGS} {flags} to i{LANES}")
        is_wanted = self(f"icmp ne i{LANES} {bits}, 0")
        self.lines += [f"br i1 {is_wanted}, label {body}, label {after}", label(body)]
        self.lines.append(f"{lane} = phi i32 [0, {before}], [{later}, {body}]")
        so_far = self(merge)
        scalars = [(kind, self(f"extractelement {floats} {x}, i32 {lane}")) for x in operands]
        found = self.call(kind, f"{name}f" if kind == FLOAT else name, *scalars)
        self.lines.append(f"{filled} = insertelement {floats} {so_far}, {kind} {found}, i32 {lane}")
        self.lines.append(f"{later} = add i32 {lane}, 1")
        goes_on = self(f"icmp ult i32 {later}, {LANES}")
        self.lines += [f"br i1 {goes_on}, label {body}, label {after}", label(after)]
        return self(merge)

    def compute(self, x: Node, args: Sequence[str]) -> str:
        """A node that depends on nothing but its `args`."""
        own = vector(x.kind)
        match x.op:
            case "constant":
                return literal(x.number, x.kind)
            case "select":
                return self(f"select {FLAGS} {args[0]}, {own} {args[1]}, {own} {args[2]}")
            case "shuffle":
                return self.shuffle(x.kind, 1, args[0], x.data)
            case "cast":
                return self(f"{x.data} {vector(x.args[0].kind)} {args[0]} to {own}")
            case "intrinsic":
                name = f"llvm.{x.data}.{suffix(x.kind)}"
                return self.call(own, name, *((own, arg) for arg in args))
            case "libm":
                return self._lane_by_lane(x.data, x.kind, *args)
        op, kind = "add" if x.op == "slot" else x.op, x.args[0].kind
        op = _ON_OTHERS[kind].get(op, op) if kind in _ON_OTHERS else _ON_FLOATS.get(op, f"f{op}")
        return self(f"{op} {vector(kind)} {args[0]}, {args[1]}")
