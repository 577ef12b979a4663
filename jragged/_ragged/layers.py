"""What jragged knows about the layers of Flax and Equinox, so that they keep their state and are not misused.

It recognises them by their frames on Python's stack, while a mapped function runs. A layer under a `jit` of its own
has no such frame by then. `tests/vmap/test_layer_state.py` tests each name that is used here.
"""

from __future__ import annotations

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import jax
from jax.extend.core import find_top_trace, set_current_trace

from jragged._core import jax_internals, optional

_LIBRARIES = ("flax", "equinox")

_ONE_MASK = (
    "{layer} draws its mask from a key that every {item} shares, so all would get the same one. Call that layer "
    "through jragged.map_flat, or give f one key for each {item} as a mapped argument"
)
_OWN_STATISTICS = (
    "{layer} would take its statistics from one {item} at a time, and not from the batch. Call that layer through "
    "jragged.map_flat, or with use_running_average=True"
)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _in_library(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in _LIBRARIES


def _is_stateful(stack: Sequence[FrameType]) -> bool:
    """Whether the innermost layer in `stack` keeps its state outside the mapped function."""
    if any(_module(frame) == "flax.core.scope" and frame.f_code.co_qualname.startswith("apply.") for frame in stack):
        return False
    return any(_module(frame).startswith("flax.") for frame in stack)


def _name_of(layer: FrameType) -> str:
    return f"{_module(layer).partition('.')[0].capitalize()}'s {layer.f_code.co_qualname.partition('.')[0]}"


class Stateful(jax_internals.Interposer):
    """A trace in which a mapped function may update the NNX variables that it closes over."""

    def __init__(self, op: str, caller: Any) -> None:
        super().__init__(caller)
        self.op = op
        self._entry: FrameType | None = None
        self._variables: dict[int, tuple[Any, Any]] = {}

    def stack(self) -> list[FrameType]:
        """The frames of the mapped function and of what it has called, the innermost first."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        return list(itertools.takewhile(lambda frame: frame is not self._entry, frames))

    def layer(self) -> str | None:
        """The name of the innermost layer of a library that is running, if there is one."""
        calls = (frame for frame in self.stack() if _in_library(frame) and ".nn." in _module(frame) or _is_linen_layer(frame))
        return next(map(_name_of, calls), None)

    def on_alias(self, frame: FrameType) -> None:
        for asker, _ in itertools.islice(traceback.walk_stack(frame), 4):
            variable = asker.f_locals.get("self") if _module(asker) == "flax.nnx.variablelib" else None
            if optional.is_instance(variable, "flax.nnx", "Variable") and id(variable) not in self._variables:
                self._variables[id(variable)] = variable, variable.get_raw_value()  # type: ignore[union-attr]

    def _is_lasting(self, value: Any) -> bool:
        return all(map(self.is_callers, jax.tree.leaves(value)))

    def call(self, f: Callable[..., Any], args: Sequence[Any], advice: str) -> Any:
        """`f(*args)` in this trace. A variable that is left with a value of this trace gets its old one back."""
        self._entry = sys._getframe()
        try:
            with set_current_trace(self):
                results = f(*args)
        finally:
            self._entry, held, self._variables = None, self._variables.values(), {}
            spoiled = [(v, old) for v, old in held if self._is_lasting(old) and not self._is_lasting(v.get_raw_value())]
            for variable, old in spoiled:
                variable.set_raw_value(old, _unsafe_bypass_check=True)
        if spoiled:
            kind = type(spoiled[0][0]).__name__
            raise TypeError(f"jragged.{self.op}: f updates a Flax {kind} that comes from outside it. {advice}")
        return results


def _is_linen_layer(frame: FrameType) -> bool:
    return _module(frame).startswith("flax.linen.") and frame.f_code.co_name == "__call__"


class _Watcher(Stateful):
    """Stands over the trace of a function of one row or element. It leaves Flax's bookkeeping to the caller's trace."""

    def __init__(self, op: str, item: str, caller: Any, mapped: Any, is_sized: Callable[[Any], bool]) -> None:
        super().__init__(op, caller)
        self._item, self._is_sized = item, is_sized
        self.parent_trace = find_top_trace(())
        # Values are kept, so that their ids stay their own.
        self._mapped = {id(x): x for x in jax.tree.leaves(mapped)}
        self._shared_draws: list[FrameType] = []

    def _object(self, problem: str, layer: FrameType, stack: Sequence[FrameType]) -> None:
        """Raise, unless the result is the one that a loop over the rows would give."""
        message = f"jragged.{self.op}: {problem.format(layer=_name_of(layer), item=self._item)}."
        if self._item == "element" or _is_stateful(stack):
            raise MisusedLayerError(message)
        warnings.warn(message, stacklevel=len(stack) + 4)

    def _watch(self, stack: Sequence[FrameType], is_mapped: bool) -> None:
        for callee, frame in itertools.pairwise(stack):
            if not _in_library(frame):
                continue
            name = callee.f_code.co_name
            if name == "bernoulli" and not is_mapped and frame not in self._shared_draws:
                self._shared_draws.append(frame)
            elif is_mapped and frame in self._shared_draws:
                self._shared_draws.remove(frame)
                self._object(_ONE_MASK, frame, stack)
            elif is_mapped and name == "_compute_stats" and frame.f_code.co_qualname == "BatchNorm.__call__":
                self._object(_OWN_STATISTICS, frame, stack)

    def _is_bookkeeping(self, stack: Sequence[FrameType], bind: Callable[..., Any], operands: Sequence[Any]) -> bool:
        """Whether this is work on parameters or keys that outlive the call, and needs nothing from inside it."""
        if not any(_module(frame).startswith(("flax.core.", "flax.nnx.rnglib")) for frame in stack):
            return False
        if not _is_stateful(stack) or not all(map(self.is_callers, operands)):
            return False
        traced = jax.make_jaxpr(lambda: bind(*operands))()
        return not traced.effects and not any(map(self._is_sized, traced.eqns))

    def route(self, bind: Callable[..., Any], operands: Sequence[Any], *, can_repeat: bool) -> Any:
        stack, is_mapped = self.stack(), not can_repeat or any(id(x) in self._mapped for x in operands)
        self._watch(stack, is_mapped)
        is_callers = can_repeat and self._is_bookkeeping(stack, bind, operands)
        with set_current_trace(self.caller if is_callers else self.parent_trace):
            results = bind(*operands)
        if is_mapped:
            self._mapped.update({id(x): x for x in jax.tree.leaves(results)})
        return results


class MisusedLayerError(TypeError):
    """A layer cannot do its job on one row or element at a time."""


def watched(
    op: str, item: str, f: Callable[..., Any], is_sized: Callable[[Any], bool] = lambda equation: False
) -> Callable[..., Any]:
    """`f`, for a trace that has yet to begin. The layers in it keep their state in the trace that is current now.

    Args:
        op: The name for errors.
        item: What `f` gets one of: "row" or "element".
        f: All of its arguments are mapped.
        is_sized: Whether an equation depends on the length of a row.
    """
    if not any(map(optional.is_imported, _LIBRARIES)):
        return f
    caller = find_top_trace(())
    advice = f"Each {item} would give it another value. Return that from f, or call the layer through jragged.map_flat."

    def call(*args: Any) -> Any:
        return _Watcher(op, item, caller, args, is_sized).call(f, args, advice)

    return call
