"""Writes the program of one GPU thread as LLVM's assembly.

Python runs once, and each operation on a `Value` appends an instruction. So `if` and `for` unroll, and
`Program.when` and `Program.loop` branch on the device. Numbers are 32 bits wide, whatever memory holds.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from jragged._core.kernel_sets import Spec

THREADS = 256
WARP = 32
STORED_AS = {"float32": "float", "int32": "i32", "bfloat16": "i16", "bool": "i8"}
_GLOBAL = "ptr addrspace(1)"
_SHARED = "ptr addrspace(3)"
_WHOLE_WARP = -1

Operand: TypeAlias = "Value | int | float"
State: TypeAlias = "Sequence[Value]"


def _operator(on_integers: str, on_floats: str = "", result: str = "") -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        instruction = on_floats if left.type == "float" else on_integers
        return left.program.emit(result or left.type, f"{instruction} {left}, {left.like(right).name}")

    return apply


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A register or a constant. `//`, `%` and `>>` take no negative number."""

    program: Program
    type: str
    name: str

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __lt__ = _operator("icmp slt", "fcmp olt", "i1")
    __le__ = _operator("icmp sle", "fcmp ole", "i1")
    __gt__ = _operator("icmp sgt", "fcmp ogt", "i1")
    __ge__ = _operator("icmp sge", "fcmp oge", "i1")
    equals = _operator("icmp eq", "fcmp oeq", "i1")
    differs = _operator("icmp ne", "fcmp une", "i1")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("Only the device knows this value. Use Program.when.")

    def like(self, other: Operand) -> Value:
        """`other`, with this type if it is a Python number."""
        return other if isinstance(other, Value) else self.program.constant(other, self.type)

    def cast(self, instruction: str, type: str) -> Value:
        return self if type == self.type else self.program.emit(type, f"{instruction} {self} to {type}")

    def choose(self, chosen: Value, other: Operand) -> Value:
        """`chosen` if this flag is set, and otherwise `other`."""
        return self.program.emit(chosen.type, f"select {self}, {chosen}, {chosen.like(other)}")

    def choose_all(self, chosen: State, other: State) -> State:
        return [self.choose(*pair) for pair in zip(chosen, other, strict=True)]

    def min(self, other: Operand) -> Value:
        name = "llvm.minimum.f32" if self.type == "float" else "llvm.smin.i32"
        return self.program.call(self.type, name, self, self.like(other))

    def max(self, other: Operand) -> Value:
        name = "llvm.maximum.f32" if self.type == "float" else "llvm.smax.i32"
        return self.program.call(self.type, name, self, self.like(other))

    def clip(self, least: Operand, most: Operand) -> Value:
        return self.max(least).min(most)

    def exp(self) -> Value:
        return self.program.call("float", "llvm.nvvm.ex2.approx.ftz.f", self * math.log2(math.e))

    def log(self) -> Value:
        return self.program.call("float", "llvm.nvvm.lg2.approx.ftz.f", self) * math.log(2)

    def from_earlier_thread(self, distance: int) -> Value:
        """This value in the thread `distance` before, if that is in the warp. The whole warp must ask."""
        bits = self.program.call(
            "i32", "llvm.nvvm.shfl.sync.up.i32", _WHOLE_WARP, self.cast("bitcast", "i32"), distance, 0
        )
        return bits.cast("bitcast", self.type)

    def count_in_warp(self) -> Value:
        """In how many threads of the warp this flag is set. The whole warp must ask."""
        votes = self.program.call("i32", "llvm.nvvm.vote.ballot.sync", _WHOLE_WARP, self)
        return self.program.call("i32", "llvm.ctpop.i32", votes)


class Buffer:
    """A matrix in global or shared memory, which is indexed by row and column. It starts `start` elements in."""

    def __init__(self, pointer: Value, type: str, width: int, start: Value) -> None:
        self._pointer = pointer
        self._type = type
        self._width = width
        self._start = start

    def _address(self, row: Operand, column: Operand) -> Value:
        index = self._start + self._start.like(row) * self._width + column
        return index.program.emit(self._pointer.type, f"getelementptr {self._type}, {self._pointer}, {index}")

    def load(self, row: Operand, column: Operand = 0) -> Value:
        stored = self._pointer.program.emit(self._type, f"load {self._type}, {self._address(row, column)}")
        if self._type == "i16":
            return (stored.cast("zext", "i32") << 16).cast("bitcast", "float")
        return stored.cast("zext", "i32") if self._type == "i8" else stored

    def store(self, row: Operand, column: Operand, value: Value) -> None:
        if self._type == "i16":
            # A bfloat16 is the upper half of a float, rounded to the nearest even. That could make a NaN a zero.
            bits = value.cast("bitcast", "i32")
            rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            value = value.equals(value).choose(rounded, 0x7FC0).cast("trunc", "i16")
        elif self._type == "i8":
            value = value.differs(0).cast("zext", "i8")
        value.program.lines.append(f"store {value}, {self._address(row, column)}")


class Variables:
    """A state that branches and loops may change. LLVM keeps it in registers."""

    def __init__(self, initial: State) -> None:
        self._places = [(value.type, value.program.allocate(value.type)) for value in initial]
        self.set(initial)

    def get(self) -> State:
        return [place.program.emit(type, f"load {type}, {place}") for type, place in self._places]

    def set(self, state: State) -> None:
        for value, (_, place) in zip(state, self._places, strict=True):
            place.program.lines.append(f"store {value}, {place}")


class Program:
    """The instructions so far. The grid's second axis is the member of a stack, which `argument` hides."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._parameters: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = itertools.count()
        self.thread = self.call("i32", "llvm.nvvm.read.ptx.sreg.tid.x")
        self.block = self.call("i32", "llvm.nvvm.read.ptx.sreg.ctaid.x")
        self._member = self.call("i32", "llvm.nvvm.read.ptx.sreg.ctaid.y")

    def constant(self, number: float, type: str = "i32") -> Value:
        text = "0x" + struct.pack(">d", np.float32(number)).hex() if type == "float" else str(int(number))
        return Value(self, type, text)

    def emit(self, type: str, instruction: str) -> Value:
        value = Value(self, type, f"%v{next(self._numbers)}")
        self.lines.append(f"{value.name} = {instruction}")
        return value

    def call(self, type: str, name: str, *operands: Operand) -> Value:
        arguments = [self.constant(0).like(operand) for operand in operands]
        self._declarations[name] = f"declare {type} @{name}({', '.join(value.type for value in arguments)})"
        return self.emit(type, f"call {type} @{name}({', '.join(map(str, arguments))})")

    def allocate(self, type: str) -> Value:
        place = self.emit("ptr", f"alloca {type}")
        self.lines.insert(0, self.lines.pop())
        return place

    def argument(self, array: Spec) -> Buffer:
        """The next parameter, whose rows are the first axis of `array`."""
        pointer = Value(self, _GLOBAL, f"%argument{len(self._parameters)}")
        self._parameters.append(str(pointer))
        return Buffer(pointer, STORED_AS[array.dtype.name], math.prod(array.shape[1:]), self._member * array.size)

    def shared(self, type: str, rows: int, width: int = 1) -> Buffer:
        """Memory that the threads of a block share."""
        name = f"@shared{next(self._numbers)}"
        self._declarations[name] = f"{name} = internal addrspace(3) global [{rows * width} x {type}] undef, align 4"
        return Buffer(Value(self, _SHARED, name), type, width, self.constant(0))

    def barrier(self) -> None:
        """Waits for the whole block, after which each thread sees what the others have written."""
        self._declarations["barrier"] = "declare void @llvm.nvvm.barrier0()"
        self.lines.append("call void @llvm.nvvm.barrier0()")

    @contextlib.contextmanager
    def when(self, flag: Value, *, then: str | None = None) -> Iterator[None]:
        """Runs the body if `flag` is set, and goes on to the label `then` if there is one."""
        number = next(self._numbers)
        self.lines += [f"br {flag}, label %body{number}, label %end{number}", f"body{number}:"]
        yield
        self.lines += [f"br label %{then or f'end{number}'}", f"end{number}:"]

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        counter = Variables([start])
        label = f"loop{next(self._numbers)}"
        self.lines += [f"br label %{label}", f"{label}:"]
        [index] = counter.get()
        with self.when(index < stop, then=label):
            yield index
            counter.set([index + step])

    def only_if(self, flag: Value, compute: Callable[[], State], otherwise: State) -> State:
        """`compute()`, whose loads are made only if `flag` is set. Its results beyond `otherwise` default to zero."""
        start = len(self.lines)
        found = compute()
        body = self.lines[start:]
        del self.lines[start:]
        result = Variables([*otherwise, *(value.like(0) for value in found[len(otherwise) :])])
        with self.when(flag):
            self.lines += body
            result.set(found)
        return result.get()

    def assembly(self) -> str:
        """The module, whose one function is `@kernel`."""
        # Told nothing of how many blocks should fit a multiprocessor, ptxas spills registers to fit more.
        bounds = f'"nvvm.maxntid"="{THREADS}" "nvvm.minctasm"="2"'
        head = f"define ptx_kernel void @kernel({', '.join(self._parameters)}) {bounds} {{"
        return "\n".join([*self._declarations.values(), head, *self.lines, "ret void", "}"])
