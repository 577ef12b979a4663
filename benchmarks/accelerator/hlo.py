"""Counts launches and bytes in the text of a program that XLA has optimised for a GPU.

At that stage each instruction outside a fusion is a launch, unless it only names memory or directs control.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re

_ONLY_NAMES = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"}
_BY_ELEMENT = {"bitcast", "compare", "select", "convert", "and", "or", "not", "add", "subtract"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
# These write into their first operand. The number says which operand holds the update.
_IN_PLACE = {"scatter": -1, "dynamic-update-slice": 1}


@dataclasses.dataclass(frozen=True)
class Work:
    """Launches and bytes count once for each trip of a loop; the other fields count instructions.

    A call of a library, such as cuBLAS or CUB's radix sort, is one launch.
    """

    launches: int = 0
    bytes: int = 0
    dynamic_loops: int = 0
    conditionals: int = 0
    callbacks: int = 0
    comparison_sorts: int = 0

    def __add__(self, other: Work) -> Work:
        return Work(*map(sum, zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)))

    def repeated(self, trips: int) -> Work:
        return dataclasses.replace(self, launches=self.launches * trips, bytes=self.bytes * trips)


@dataclasses.dataclass(eq=False)
class _Instruction:
    name: str
    kind: str
    size: int
    operands: list[_Instruction]
    attributes: str

    def callees(self, key: str) -> list[str]:
        """The computations that the attributes matching `key` name, alone or in braces."""
        found = re.findall(rf"\b(?:{key})=(\{{[^}}]*|[%\w.-]+)", self.attributes)
        return re.findall(r"[\w.-]+", " ".join(found))


def _size(shape: str) -> int:
    """The bytes of a shape such as `(f32[8,2]{1,0}, pred[])`."""
    total = 0
    for bits, axes in re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape):
        total += int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", axes)))
    return total


def _parse(text: str) -> dict[str, list[_Instruction]]:
    """The computations by name, with the main one as "ENTRY". The last instruction of each is its result."""
    computations: dict[str, list[_Instruction]] = {}
    for is_entry, title, body in re.findall(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
        known: dict[str, _Instruction] = {}
        for line in body.splitlines():
            found = re.fullmatch(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?", line)
            if found is None:
                raise ValueError(f"Cannot read this line of HLO: {line[:200]}")
            name, shape, kind, arguments, attributes = found.groups("")
            operands = [known[operand] for operand in re.findall(r"%([\w.-]+)", arguments)]
            known[name] = _Instruction(name, kind, _size(shape), operands, attributes)
        computations["ENTRY" if is_entry else title] = list(known.values())
    return computations


def _read(fusion: list[_Instruction]) -> int:
    """How many bytes of its parameters the fusion reads. An instruction computes only what its users need."""
    shares = collections.defaultdict(float, {fusion[-1]: 1.0})
    for user in reversed(fusion):
        share = min(shares[user], 1)
        for i, source in enumerate(user.operands):
            if user.kind in _BY_ELEMENT:
                shares[source] += share
            elif i == 0 and user.kind in _READS_A_PART:
                shares[source] += share * user.size / max(source.size, 1)
            elif not (i == 0 and user.kind in _IN_PLACE):
                shares[source] += 1
    return sum(round(min(shares[part], 1) * part.size) for part in fusion if part.kind == "parameter")


def _written(result: _Instruction) -> int:
    if result.kind in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.kind in _IN_PLACE:
        return min(result.size, result.operands[_IN_PLACE[result.kind]].size)
    return result.size


def _launch(instruction: _Instruction, fusion: list[_Instruction]) -> Work:
    """One launch. `fusion` is empty unless the instruction is one."""
    if fusion:
        moved = _written(fusion[-1]) + _read(fusion)
    elif 'custom_call_target="__gpu$xla.gpu.ptx"' in instruction.attributes:
        moved = 0  # segments.py counts what such a kernel asks for.
    else:
        moved = instruction.size + sum(operand.size for operand in instruction.operands)
    calls_back = instruction.kind == "send" or re.search(r'custom_call_target="\w*callback', instruction.attributes)
    sorts = any(part.kind == "sort" for part in (instruction, *fusion))
    return Work(launches=1, bytes=moved, callbacks=int(bool(calls_back)), comparison_sorts=int(sorts))


def count(text: str, thunks: str = "", trips: int = 1) -> Work:
    """The work of one call.

    Args:
        text: The optimised HLO.
        thunks: XLA's list of what it will launch. Only that tells how many passes a comparison sort makes.
        trips: How many trips to assume for each loop of unknown length.
    """
    computations = _parse(text)
    passes = collections.Counter(re.findall(r"profile_annotation=([\w.-]+)", thunks))

    def total(*names: str) -> Work:
        return sum((one(instruction) for name in names for instruction in computations[name]), Work())

    def one(instruction: _Instruction) -> Work:
        if instruction.kind in _ONLY_NAMES or instruction.kind.endswith("-done"):
            return Work()
        if instruction.kind in ("call", "async-start"):
            return total(*instruction.callees("to_apply|calls"))
        if instruction.kind == "while":
            if known := re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes):
                return total(*instruction.callees("body")).repeated(int(known[1]))
            return total(*instruction.callees("body|condition")).repeated(trips) + Work(dynamic_loops=1)
        if instruction.kind == "conditional":
            # A check that passes takes the cheap branch, which holds no callback.
            branches = [total(name) for name in instruction.callees("branch_computations|(?:true|false)_computation")]
            taken = min(branches, key=lambda branch: (branch.callbacks, branch.launches))
            callbacks = sum(branch.callbacks for branch in branches)
            return dataclasses.replace(taken, callbacks=callbacks) + Work(conditionals=1)
        fusion = [part for name in instruction.callees("calls") for part in computations[name]]
        return _launch(instruction, fusion).repeated(max(passes[instruction.name], 1))

    return total("ENTRY")
