"""The language of a loop: the scalars of one row, as a graph in which equal expressions are one node.

A node of depth 0 is the same for a whole row, one of depth 1 has a value at each position, and one of depth 2 at each
pair of positions. Three things relate positions: a `State`, which is carried from one to the next, a read from
`elsewhere`, and `Sums`, which add to elsewhere.
"""

from __future__ import annotations

import dataclasses
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

FLOAT = "float"
DOUBLE = "double"
INT = "i32"
LONG = "i64"
BOOL = "i1"

DTYPES: dict[str, np.dtype] = {
    FLOAT: np.dtype(np.float32),
    DOUBLE: np.dtype(np.float64),
    INT: np.dtype(np.int32),
    LONG: np.dtype(np.int64),
    BOOL: np.dtype(np.bool_),
}
"""The *kinds* that a loop computes in, by LLVM's names, and their dtypes."""

HELD_WIDER: dict[np.dtype, str] = {
    **dict.fromkeys(map(np.dtype, (jnp.bfloat16, np.float16)), FLOAT),
    **dict.fromkeys(map(np.dtype, (np.int8, np.int16, np.uint8, np.uint16)), INT),
    np.dtype(np.uint32): LONG,
}
"""Other dtypes are held in a kind that has all their values. `ports.h` converts them, and `conversions.py` rounds."""

KINDS = {dtype: kind for kind, dtype in DTYPES.items()} | HELD_WIDER
"""The kind for each dtype that a loop can read and write."""

COSTLY = 8
"""A node that takes this many instructions is stored for a later pass, rather than computed again."""


class UnfusibleError(Exception):
    """Says what a loop cannot do."""


class Buffer(NamedTuple):
    """An array that a loop reads or writes.

    Attributes:
        position: Among the operands or the results of the fusion.
        role: `"s"` if all rows share it, `"r"` if it has an entry for each, or else the digit of its items' axis.
        width: The number of nodes in an entry.
    """

    position: int
    role: str
    width: int


def _operator(op: str, *, is_reflected: bool = False) -> Callable[[Any, Any], Node]:
    def method(self: Node, other: Any) -> Node:
        pair = self, other if isinstance(other, Node) else constant(other, self.kind)
        return apply(op, *(pair[::-1] if is_reflected else pair))

    return method


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A scalar. Make one with `node`.

    Attributes:
        step: The first pass over the row in which it can be known. Even passes run forwards and odd ones backwards.
    """

    op: str
    kind: str
    args: tuple[Node, ...]
    data: Any
    depth: int
    step: int
    cost: int

    __add__, __radd__ = _operator("add"), _operator("add", is_reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", is_reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", is_reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", is_reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", is_reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    equals, differs = _operator("eq"), _operator("ne")

    def __invert__(self) -> Node:
        return self ^ -1

    def __neg__(self) -> Node:
        return self * -1

    @property
    def is_float(self) -> bool:
        """Whether it is a float of either width."""
        return self.kind in (FLOAT, DOUBLE)

    @property
    def number(self) -> Any:
        """The value of a constant, or None."""
        return np.frombuffer(self.data, DTYPES[self.kind])[0] if self.op == "constant" else None


_nodes: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


def node(op: str, kind: str, *args: Node, data: Hashable = None, depth: int = 0, step: int = 0, cost: int = 1) -> Node:
    """The one node of this description. Its depth and its step are at least those of its `args`."""
    depth, step = max([depth, *(x.depth for x in args)]), max([step, *(x.step for x in args)])
    cost = min(cost + sum(x.cost for x in args if x.depth), COSTLY)
    return _nodes.setdefault((op, kind, args, data), Node(op, kind, args, data, depth, step, cost))


def constant(number: Any, kind: str) -> Node:
    """A number. It is kept as bytes, in which NaN equals itself and the two zeros differ."""
    return node("constant", kind, data=np.asarray(number).astype(DTYPES[kind]).tobytes())


_COMPARISONS = ("lt", "le", "eq", "ne")
_FOLDED = {"and": operator.and_, "or": operator.or_} | {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", *_COMPARISONS)
}


def apply(op: str, a: Node, b: Node) -> Node:
    """An operation on two nodes of one kind. The masks that keep spare slots out of results vanish here."""
    kind = BOOL if op in _COMPARISONS else a.kind
    if op in _FOLDED and a.op == b.op == "constant":
        with np.errstate(all="ignore"):
            return constant(_FOLDED[op](a.number, b.number), kind)
    if op == "lt" and a.op in ("slot", "spare") and b.op == "total" and a.data == b.data:
        return constant(a.op == "slot", BOOL)
    for known, other in ((a, b), (b, a)):
        if known.op == "constant" and kind == BOOL and op in ("and", "or"):
            return other if known.number == (op == "and") else known
    return node(op, kind, a, b, cost=COSTLY if op == "div" else 1)


def where(flag: Node, a: Any, b: Any) -> Node:
    """`a` if `flag`, or else `b`. One of them may be a number."""
    kind = (a if isinstance(a, Node) else b).kind
    a, b = (x if isinstance(x, Node) else constant(x, kind) for x in (a, b))
    if flag.op == "constant" or a is b:
        return a if a is b or flag.number else b
    return node("select", kind, flag, a, b)


def cast(instruction: str, x: Node, kind: str) -> Node:
    """One of LLVM's conversions."""
    return node("cast", kind, x, data=instruction)


def bits_of(x: Node) -> Node:
    """The bits of a float, as an integer of its width."""
    return cast("bitcast", x, INT if x.kind == FLOAT else LONG)


def from_bits(bits: Node) -> Node:
    """The float that has these bits."""
    return cast("bitcast", bits, FLOAT if bits.kind == INT else DOUBLE)


def shuffled(x: Node, lanes: Sequence[int]) -> Node:
    """These lanes of `x`."""
    return node("shuffle", x.kind, x, data=tuple(lanes))


def intrinsic(name: str, *args: Node) -> Node:
    """One of LLVM's functions that has a vector instruction."""
    return node("intrinsic", args[0].kind, *args, data=name, cost=COSTLY if name == "sqrt" else 1)


def from_libm(name: str, *args: Node, only: Node | None = None) -> Node:
    """A function of C's library, which is called for each lane. With `only`, it is unspecified where that is false."""
    return node("libm", args[0].kind, constant(True, BOOL) if only is None else only, *args, data=name, cost=COSTLY)


def of_axis(what: str, axis: int) -> Node:
    """A row's `"start"` or `"length"`, or the `"total"` of all lengths."""
    return node(what, INT, data=axis)


def position(axis: int, depth: int = 1) -> Node:
    """The position in the row."""
    return node("position", INT, data=(axis, depth), depth=depth)


def slot(axis: int) -> Node:
    """The position in the buffer."""
    return node("slot", INT, of_axis("start", axis), position(axis), data=axis)


def load(buffer: Buffer, index: int, kind: str) -> Node:
    """One element of an entry of `buffer`."""
    return node("load", kind, data=(buffer, index), depth=int(buffer.role.isdigit()))


class Elsewhere(NamedTuple):
    """A read of `source`, which is on `axis`, by a node of this `depth` in a loop over `along`.

    Attributes:
        by: How far past the loop's own position it is, unless the node says where.
        stride: If the node does, how far that moves from one position to the next.
    """

    source: Node
    axis: int
    along: int
    depth: int = 1
    by: int = 0
    stride: int = 1


def elsewhere(read: Elsewhere, *at: Node) -> Node:
    """The value that `read` finds, or that is `at` a position of each row's own. It is unspecified outside the row.

    The row's length may follow that position, if the rows that read inside themselves are likely to agree on it.
    """
    source = read.source
    if not source.depth:
        return source
    return node("elsewhere", source.kind, *at, data=read, depth=read.depth, step=source.step + (source.op != "load"))


@dataclasses.dataclass(eq=False)
class State:
    """Values that are carried along a row.

    Attributes:
        starts: Their values before the first position.
        nexts: Their values after a position, in terms of `carries`.
        folds: If given, their values after each block of positions. It must do no harm to fold twice.
    """

    axis: int
    step: int
    depth: int
    starts: list[Node]
    nexts: list[Node] = dataclasses.field(default_factory=list)
    folds: list[Node] | None = None

    @classmethod
    def after(cls, inputs: list[Node], axis: int, starts: list[Node], reverse: bool | None, depth: int = 1) -> State:
        """A state in the first pass that knows `inputs` and runs the right way. None is either way."""
        step = max((x.step for x in [*inputs, *starts]), default=0)
        return cls(axis, step + (reverse is not None and step % 2 != reverse), depth, starts)

    @property
    def carries(self) -> list[Node]:
        """Their values before a position."""
        return self._nodes("carry", self.depth, self.step)

    @property
    def finals(self) -> list[Node]:
        """Their values after the row. A loop over pairs ends inside the pass that holds it."""
        return self._nodes("final", self.depth - 1, self.step + (self.depth == 1))

    def _nodes(self, op: str, depth: int, step: int) -> list[Node]:
        # The table of nodes would keep a state, and so itself, alive for good. So the fusion owns its states.
        return [
            node(op, x.kind, data=(weakref.ref(self), i), depth=depth, step=step, cost=COSTLY)
            for i, x in enumerate(self.starts)
        ]


@dataclasses.dataclass(eq=False)
class Sums:
    """For each position on `axis`, the sum of what a pass `along` another axis has added there."""

    class Term(NamedTuple):
        """What each position of that pass adds, and where: the `stride` and `at` of a read from `elsewhere`."""

        value: Node
        stride: int
        at: list[Node]

    axis: int
    along: int
    terms: list[Term]

    @property
    def inputs(self) -> list[Node]:
        """The nodes of the terms."""
        return [x for term in self.terms for x in (term.value, *term.at)]

    @property
    def result(self) -> Node:
        """The sum, which is known after that pass."""
        step = max(x.step for x in self.inputs) + 1
        return node("summed", self.terms[0].value.kind, data=weakref.ref(self), depth=1, step=step)
