"""What a program shows as soon as it is lowered: its products, and where a GPU would wait for the host."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
from jax.extend.backend import get_compile_options
from jax.extend.mlir import ir
from jax.interpreters import mlir


@dataclasses.dataclass(frozen=True)
class Product:
    """A matrix product: the types of its two operands and of its sums, and its arithmetic outside any loop."""

    types: tuple[str, ...]
    flops: int


def _inside(operation: Any, enters: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """The operations in the regions of `operation`, and in those of each that `enters` accepts."""
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield inner.operation
                if enters(inner.operation):
                    yield from _inside(inner.operation, enters)


def _is_branch(operation: Any) -> bool:
    return operation.name in ("stablehlo.case", "stablehlo.if")


def _is_dynamic_loop(operation: Any) -> bool:
    """A scan, or a `fori_loop` with static bounds, compares its counter with a constant and does nothing else."""
    if operation.name != "stablehlo.while":
        return False
    *steps, _ = (inner.operation for inner in operation.regions[0].blocks[0])
    steps = [step for step in steps if step.name != "stablehlo.constant"]
    if [step.name for step in steps] != ["stablehlo.compare"]:
        return True
    return getattr(steps[0].operands[1].owner, "name", "") != "stablehlo.constant"


def _inline_calls(main: Any, functions: Any) -> None:
    """jaxlib's own pass for this leaves the calls as they are."""
    while calls := [operation for operation in _inside(main) if operation.name == "func.call"]:
        for call in calls:
            copy = functions[call.attributes["callee"].value].operation.clone(ip=False)
            body = copy.regions[0].blocks[0]
            for argument, operand in zip(body.arguments, call.operands, strict=True):
                argument.replace_all_uses_with(operand)
            *operations, end = body
            for operation in operations:
                operation.move_before(call)
            for result, value in zip(call.results, end.operands, strict=True):
                result.replace_all_uses_with(value)
            call.erase()
            copy.erase()


def _backend(context: Any, optional: bool = False) -> Any:
    """A check's callback asks for its platform's backend, which is not here. The CPU's serves for lowering."""
    return None if optional else jax.devices("cpu")[0].client


class Lowered:
    """`function` lowered for a platform, as one function with every call inlined. It needs no plugin."""

    def __init__(self, function: Callable[..., Any], *operands: Any, platform: str = "cuda") -> None:
        self._operands = operands
        traced = jax.jit(function, keep_unused=True).trace(*operands)
        with mock.patch.object(mlir.ModuleContext, "get_backend", _backend):
            original: Any = traced.lower(lowering_platforms=(platform,)).compiler_ir()
        self._module = ir.Module.parse(str(original), original.context)
        functions = ir.SymbolTable(self._module.operation)
        self._main = functions["main"]
        _inline_calls(self._main, functions)

    def holds(self, text: str) -> bool:
        """Whether `text` occurs in the name of an operation."""
        return any(text in operation.name for operation in _inside(self._main))

    def products(self) -> list[Product]:
        """Every `dot_general`."""
        found = []
        for operation in _inside(self._main):
            if operation.name == "stablehlo.dot_general":
                left, right, result = (value.type for value in (*operation.operands, operation.result))
                numbers = str(operation.attributes["dot_dimension_numbers"])
                axes = "".join(re.findall(r"lhs_contracting_dimensions = \[(.*?)\]", numbers))
                depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes))
                types = tuple(str(array.element_type) for array in (left, right, result))
                found.append(Product(types, 2 * depth * math.prod(result.shape)))
        return found

    def branches(self) -> int:
        """The conditionals that a call meets when its checks pass. Each makes the host wait for its predicate."""
        return sum(map(_is_branch, _inside(self._main, lambda operation: not _is_branch(operation))))

    def trips(self) -> list[int]:
        """How often each loop of unknown length runs on these operands, if all are `fori_loop`s from zero.

        A copy of the program is made to return only the loops' counters, and runs on the CPU. XLA drops all the work
        that those do not depend on.
        """
        if not any(map(_is_dynamic_loop, _inside(self._main))):
            return []
        with self._module.context, ir.Location.unknown():
            module = ir.Module.parse(str(self._module))
            main: Any = ir.SymbolTable(module.operation)["main"]
            counters = [_counter(loop, main) for loop in _inside(main) if _is_dynamic_loop(loop)]
            *_, end = main.entry_block
            ir.Operation.create("func.return", operands=counters, ip=ir.InsertionPoint(end))
            end.erase()
            signature = ir.FunctionType.get(main.type.inputs, [counter.type for counter in counters])
            main.attributes["function_type"] = ir.TypeAttr.get(signature)
            del main.attributes["res_attrs"]
        cpu, options = jax.devices("cpu")[0], get_compile_options(1, 1)
        # On a CPU this pass aborts the process at the form of cumsum that JAX lowers for a GPU.
        options.env_option_overrides = [("xla_disable_hlo_passes", "associative-scan-rewriter")]
        executable = cpu.client.compile_and_load(str(module), [cpu], options)
        return [int(count) for count in executable.execute(jax.device_put(jax.tree.leaves(self._operands), cpu))]


def _counter(loop: Any, main: Any) -> Any:
    """The result of `loop` that its condition compares with a bound."""
    compare, *rest = loop.regions[0].blocks[0]
    if loop.parent != main.operation or len(rest) != 1:
        raise ValueError("Cannot count the trips of a loop that is nested, or is not a fori_loop.")
    return loop.results[ir.BlockArgument(compare.operands[0]).arg_number]
