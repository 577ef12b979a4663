"""What jragged knows about the layers of Flax and Equinox, so that they keep their state and are not misused.

It recognises misuse by their frames on Python's stack, while a mapped function runs. A layer under a `jit` of its own
has no such frame by then. `tests/vmap/test_layer_state.py` tests each name that is used here.
"""

from __future__ import annotations

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import jax
from jax.extend.core import find_top_trace, set_current_trace

from jragged._core import optional
from jragged._core.jax_internals import tracing as jax_tracing

_LIBRARIES = ("flax", "equinox")
_LAYERS = ("flax.linen.", "flax.nnx.nn.", "equinox.nn.")
_BOOKKEEPING = ("flax.core.", "flax.nnx.rnglib")

_ONE_MASK = (
    "{layer} draws its mask from a key that every {item} shares, so all would get the same one. Call that layer "
    "through jragged.map_flat, or give f one key for each {item} as a mapped argument"
)
_OWN_STATISTICS = (
    "{layer} would take its statistics from one {item} at a time, and not from the batch. Call that layer through "
    "jragged.map_flat, or with use_running_average=True"
)


class MisusedLayerError(TypeError):
    """A layer cannot do its job under the mapper that it was given to."""


def _frames(start: FrameType) -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(start))


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_layer(frame: FrameType) -> bool:
    return _module(frame).startswith(_LAYERS) and _module(frame) != "flax.linen.module"


def _name_of(layer: FrameType) -> str:
    return f"{_module(layer).partition('.')[0].capitalize()}'s {layer.f_code.co_qualname.partition('.')[0]}"


def _is_stateful(stack: Sequence[FrameType]) -> bool:
    """Whether Flax is running in `stack`, and not under a pure `init` or `apply` that is in it too."""
    if any(_module(frame) == "flax.core.scope" and frame.f_code.co_qualname.startswith("apply.") for frame in stack):
        return False
    return any(_module(frame).startswith("flax.") for frame in stack)


def _linen_children() -> int:
    """How many layers the Linen module that is running has made so far."""
    if not optional.is_imported("flax.linen"):
        return 0
    module = optional.require("vmap", "flax.linen.module")._context.module_stack[-1]
    return 0 if module is None else len(module._state.children)


class Stateful(jax_tracing.Interposer):
    """A trace in which a mapped function may update the NNX variables that it closes over."""

    def __init__(self, op: str, caller: Any) -> None:
        super().__init__(caller)
        self.op = op
        self._entry: FrameType | None = None
        self._variables: dict[int, tuple[Any, Any]] = {}

    def stack(self) -> list[FrameType]:
        """The frames of the mapped function and of what it has called, the innermost first."""
        return list(itertools.takewhile(lambda frame: frame is not self._entry, _frames(sys._getframe(1))))

    def layer(self) -> str | None:
        """The name of the innermost layer of a library that is running, if there is one."""
        return next(map(_name_of, filter(_is_layer, self.stack())), None)

    def on_alias(self, frame: FrameType) -> None:
        """Note the value of a variable that asks whether it may be updated."""
        for asker in itertools.islice(_frames(frame), 4):
            variable: Any = asker.f_locals.get("self") if _module(asker) == "flax.nnx.variablelib" else None
            if optional.is_instance(variable, "flax.nnx", "Variable") and id(variable) not in self._variables:
                self._variables[id(variable)] = variable, variable.get_raw_value()

    def _lasts(self, value: Any) -> bool:
        return all(map(self.is_callers, jax.tree.leaves(value)))

    def call(self, f: Callable[..., Any], args: Sequence[Any], advice: str) -> Any:
        """`f(*args)` in this trace. A variable that is left with a value of this trace gets its old one back."""
        self._entry = sys._getframe()
        with set_current_trace(self):
            try:
                results = f(*args)
            finally:
                held = list(self._variables.values())
                spoiled = [(x, old) for x, old in held if self._lasts(old) and not self._lasts(x.get_raw_value())]
                for variable, old in spoiled:
                    variable.set_raw_value(old)
                self._entry, self._variables = None, {}
        if spoiled:
            kind = type(spoiled[0][0]).__name__
            raise MisusedLayerError(f"jragged.{self.op}: f updates a Flax {kind} that comes from outside it. {advice}")
        return results


class _Watcher(Stateful):
    """Stands over the trace of a function of one row or element. It leaves Flax's bookkeeping to the caller's trace."""

    def __init__(self, op: str, item: str, caller: Any, mapped: Any, is_sized: Callable[[Any], bool]) -> None:
        super().__init__(op, caller)
        self._item, self._is_sized = item, is_sized
        self.parent_trace = find_top_trace(())
        # The values are kept, so that their ids stay their own.
        self._mapped = {id(x): x for x in jax.tree.leaves(mapped)}
        self._shared_draws: list[FrameType] = []

    def _object(self, problem: str, layer: FrameType, stack: Sequence[FrameType]) -> None:
        """Raise, unless the result is the one that a loop over the rows would give."""
        message = f"jragged.{self.op}: {problem.format(layer=_name_of(layer), item=self._item)}."
        if self._item == "element" or _is_stateful(stack):
            raise MisusedLayerError(message)
        packages = [_module(frame).partition(".")[0] for frame in _frames(sys._getframe())]
        passed = itertools.takewhile({*_LIBRARIES, "jax", "jragged", "contextlib"}.__contains__, packages)
        warnings.warn(message, stacklevel=1 + len(list(passed)))

    def _watch(self, stack: Sequence[FrameType], is_mapped: bool) -> None:
        """Object to batch statistics, and to a mask from a shared key once its layer applies it to mapped data."""
        for callee, frame in itertools.pairwise(stack):
            name = callee.f_code.co_name
            if name == "bernoulli" and not is_mapped and _is_layer(frame):
                self._shared_draws.append(frame)
            elif is_mapped and name != "bernoulli" and frame in self._shared_draws:
                self._shared_draws = [other for other in self._shared_draws if other is not frame]
                self._object(_ONE_MASK, frame, stack)
            elif is_mapped and name == "_compute_stats" and frame.f_code.co_qualname == "BatchNorm.__call__":
                self._object(_OWN_STATISTICS, frame, stack)
            if name == "bernoulli" and is_mapped:  # Only the rate, and not the key, was shared.
                self._shared_draws = [other for other in self._shared_draws if other is not frame]

    def _is_bookkeeping(self, stack: Sequence[FrameType], bind: Callable[..., Any], operands: Sequence[Any]) -> bool:
        """Whether this is work on parameters or keys that outlive the call, and needs nothing from inside it."""
        if not any(_module(frame).startswith(_BOOKKEEPING) for frame in stack):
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


def watched(
    op: str,
    item: str,
    f: Callable[..., Any],
    is_sized: Callable[[Any], bool] = lambda equation: False,
    caller: Any = None,
) -> Callable[..., Any]:
    """`f`, for traces that have yet to begin. The layers in it keep their state in the trace `caller`.

    Args:
        op: The name for errors.
        item: What `f` gets one of: "row" or "element".
        f: All of its arguments are mapped.
        is_sized: Whether an equation depends on the length of a row.
        caller: By default the trace that is current now.
    """
    if not any(map(optional.is_imported, _LIBRARIES)):
        return f
    caller, children = find_top_trace(()) if caller is None else caller, _linen_children()
    advice = f"Each {item} would give it another value. Return that from f, or call the layer through jragged.map_flat."

    def call(*args: Any) -> Any:
        was_repeated = _linen_children() > children
        results = _Watcher(op, item, caller, args, is_sized).call(f, args, advice)
        if was_repeated:
            raise MisusedLayerError(
                f"jragged.{op}: f makes a Linen layer, but must be traced once for each kind of row, and each kind "
                "would get parameters of its own. Make the layer before the call, and let f close over it."
            )
        return results

    return call


def _is_nnx(value: Any) -> bool:
    return optional.is_instance(value, "flax.nnx", "Pytree", "Variable")


def call_in_new_trace(op: str, transform: Callable[..., Any], f: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """`f(*args, **kwargs)` by `transform(function, *trees)`, which gives something of its own and `function(*trees)`.

    NNX's objects are changed in place, which they allow only in the trace that made them. So the function gets copies,
    made inside the new trace, and their final state is written back.
    """
    leaves, structure = jax.tree.flatten((f, args, kwargs), is_leaf=_is_nnx)

    def call(leaves: list[Any]) -> Any:
        f, args, kwargs = jax.tree.unflatten(structure, leaves)
        return f(*args, **kwargs)

    if not (objects := list(filter(_is_nnx, leaves))):
        return transform(call, leaves)
    nnx = optional.require(op, "flax.nnx")
    graph, state = nnx.split(objects)

    def on_copies(state: Any, others: list[Any]) -> tuple[Any, Any]:
        copies = nnx.merge(graph, jax.tree.map(lambda array: array, state))
        supply = iter(copies)
        result = call([next(supply) if _is_nnx(leaf) else other for leaf, other in zip(leaves, others, strict=True)])
        return result, nnx.state(copies)

    own, (result, state) = transform(on_copies, state, [None if _is_nnx(leaf) else leaf for leaf in leaves])
    nnx.update(objects, state)
    return own, result
