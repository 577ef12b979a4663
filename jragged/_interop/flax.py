"""Lets the layers of Flax keep their state under jragged's transformations, by Flax's public API alone.

An NNX object is changed in place, which it allows only in the trace that made it. So, as in `nnx.vmap`, the function
gets a copy that is made inside the new trace, and what has changed in the copy is written back.

A Linen module writes to a scope that belongs to the `init` or `apply` around the mapper, and nothing stops it from
leaving a tracer there. An interceptor sees each such module that is called. Under `init` it first calls the module on
an example outside the trace, which makes the parameters. Any variable that the real call then changes is taken out
of the scope, and put back once its value for the whole batch is known.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import find_top_trace, get_opaque_trace_state, set_current_trace

from jragged._array import is_ragged
from jragged._core import dtypes, jax_internals, optional
from jragged._dispatch import dataflow
from jragged._dispatch.state import LayerError, Layers, Mapper, State, Variable

Path = tuple[Any, ...]


def _is_nnx(value: Any) -> bool:
    return optional.is_instance(value, "flax.nnx", "Pytree", "Variable")


def is_leaf(value: Any) -> bool:
    """Whether `value` counts as one argument, though it may be a pytree."""
    return _is_nnx(value) or is_ragged(value)


def _taken_apart(f: Any) -> tuple[list[Any], Callable[[Iterator[Any]], Any]]:
    """The NNX objects that `f` is, belongs to or has been given in advance, and how to make it again from others."""
    if _is_nnx(f):
        return [f], next
    if inspect.ismethod(f) and _is_nnx(f.__self__):
        return [f.__self__], lambda supply: types.MethodType(f.__func__, next(supply))
    if isinstance(f, functools.partial):
        inner, rebuild_inner = _taken_apart(f.func)
        leaves, structure = jax.tree.flatten((f.args, f.keywords), is_leaf=is_leaf)

        def rebuild(supply: Iterator[Any]) -> Any:
            function = rebuild_inner(supply)
            args, kwargs = jax.tree.unflatten(structure, [next(supply) if _is_nnx(x) else x for x in leaves])
            return functools.partial(function, *args, **kwargs)

        if objects := [*inner, *filter(_is_nnx, leaves)]:
            return objects, rebuild
    return [], lambda supply: f


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """Stands among the arguments for an NNX object. If that is mapped, it holds the object's arrays."""

    arrays: Any
    index: int = dataclasses.field(metadata={"static": True})


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, _Placeholder)


def _is_same(a: Any, b: Any) -> bool:
    return [*map(id, jax.tree.leaves(a))] == [*map(id, jax.tree.leaves(b))]


class _Changes:
    """The variables that any trace of one call has changed, and how to write each of them back."""

    def __init__(self) -> None:
        self.variables: dict[Any, Variable] = {}
        self.before: State = {}
        self.writers: dict[Variable, Callable[[Any], None]] = {}

    def note(self, key: Any, name: str, kind: Any, before: Any, write: Callable[[Any], None]) -> None:
        if key not in self.variables:
            self.variables[key] = Variable(len(self.variables), f"the Flax {name}", kind)
            self.writers[self.variables[key]] = write
            self.before[self.variables[key]] = before

    def state(self, values: Mapping[Any, Any]) -> State:
        """Those of `values` that have changed."""
        return {variable: values[key] for key, variable in self.variables.items() if key in values}


class _NnxCopies:
    """Copies of NNX objects, for one trace. Each row or element has random streams of its own in them."""

    def __init__(self, objects: list[Any], mapped: Sequence[int], number: Array | None) -> None:
        self._nnx = nnx = optional.require("vmap", "flax.nnx")
        self._mapped = mapped
        graph, state = nnx.split(objects)
        self._given = {}
        for path, variable in nnx.to_flat_state(state):
            if isinstance(variable, nnx.RngKey) and number is not None and path[0] not in mapped:
                variable = jax.tree.map(functools.partial(dataflow.folded, number=number), variable)
            self._given[path] = variable
        self.objects = nnx.merge(graph, nnx.from_flat_state(self._given), copy=True)

    def state(self, originals: list[Any], changes: _Changes) -> State:
        """The arrays of each variable that has changed."""
        nnx = self._nnx
        before, after = (dict(nnx.to_flat_state(nnx.state(own))) for own in (originals, self.objects))

        def write(path: Path, structure: Any, arrays: list[Array]) -> None:
            nnx.update(originals, nnx.from_flat_state({path: jax.tree.unflatten(structure, arrays)}))

        for path, variable in after.items():
            if _is_same(variable, self._given.get(path)):
                continue
            kind = "counter" if isinstance(variable, nnx.RngCount) else "shared"
            changes.note(
                key=path,
                name=f"{type(variable).__name__} {'.'.join(map(str, path[1:]))!r}",
                kind="mapped" if path[0] in self._mapped else kind,
                before=jax.tree.leaves(before.get(path)) or None,
                write=functools.partial(write, path, jax.tree.structure(variable)),
            )
        return changes.state({path: jax.tree.leaves(variable) for path, variable in after.items()})


def _write_linen(module: Any, collection: str, path: Sequence[str], value: Any) -> None:
    """Set a variable, or with None remove it."""
    if value is None:
        functools.reduce(operator.getitem, path[:-1], module.variables[collection]).pop(path[-1])
        return
    for name in reversed(path[1:]):
        value = {name: value}
    module.put_variable(collection, path[0], value)


class _LinenCalls:
    """The calls of Linen modules in one trace.

    Attributes:
        made_a_layer: Whether the function has made a layer in a compact method that is running outside it.
    """

    def __init__(self, caller: Any, mapper: Mapper) -> None:
        self._caller = caller
        self._mapper = mapper
        self._trace = get_opaque_trace_state()
        self._depth = 0
        self._seen: list[Any] = []
        self._watched: list[Any] = []
        self._before: dict[Path, Any] = {}
        self.made_a_layer = False

    def _is_made_here(self, scope: Any) -> bool:
        return scope.trace_level in (self._trace, get_opaque_trace_state())

    def call(self, module: Any, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`method(*args, **kwargs)`, which is the method `name` of `module`."""
        # The `init` or `apply` of a pure model inside the function makes its own scope, and needs no help.
        is_outside = not self._depth and module.scope is not None and not self._is_made_here(module.scope.root)
        is_new = not any(module is other for other in self._seen)
        self._seen += [module] * is_new
        self._depth += 1
        try:
            if is_outside and is_new and self._is_made_here(module.scope):
                self.made_a_layer = True
            if is_outside and name == "setup":
                with set_current_trace(self._caller):
                    return method(*args, **kwargs)
            if is_outside:
                if module.is_initializing() and self._mapper.example_size is not None:
                    self._initialise(module, name, (args, kwargs), self._mapper.example_size)
                self._watched.append(module)
                self._before = {key: value for key, value, _ in _mutable_variables(module)} | self._before
            return method(*args, **kwargs)
        finally:
            self._depth -= 1

    def intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        return self.call(context.module, context.method_name, method, args, kwargs)

    def _initialise(self, module: Any, name: str, arguments: Any, example_size: Callable[[Any], int]) -> None:
        """Make the variables of `module` in the caller's trace, by calling a twin of it on an example.

        The example's floats are NaN, so that a parameter which is computed from the data cannot pass for a good one.
        """

        def example(x: Any) -> Any:
            if jax.export.is_symbolic_dim(x):
                return example_size(x)
            if jax_internals.is_valid_in(x, self._caller):
                return x
            shape = tuple(map(example_size, x.shape))
            if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
                return jnp.broadcast_to(jax.random.key(0, impl=jax.random.key_impl(x)), shape)
            return jnp.full(shape, jnp.nan if dtypes.is_inexact(x.dtype) else 0, x.dtype)

        def call() -> None:
            args, kwargs = jax.tree.map(example, arguments)
            getattr(module.clone(parent=module.scope.rewound()), name)(*args, **kwargs)

        with set_current_trace(self._caller), jax.debug_nans(False):
            jax.vmap(call, axis_size=1, axis_name=self._mapper.axis_name)()

    def restore(self, changes: _Changes) -> State:
        """Give each variable that has changed its old value. The result holds the new ones."""
        after = {key: rest for module in self._watched for key, *rest in _mutable_variables(module)}
        for key, (value, write) in after.items():
            if not _is_same(value, self._before.get(key)):
                changes.note(key, f"variable {'/'.join(key[1:])!r}", "shared", self._before.get(key), write)
                write(self._before.get(key))
        return changes.state({key: value for key, (value, _) in after.items()})


def _mutable_variables(module: Any) -> Iterator[tuple[Path, Any, Callable[[Any], None]]]:
    """For each: a key that is the same from whichever module it is reached, its value, and how to set it."""
    flatten_dict = optional.require("vmap", "flax.traverse_util").flatten_dict
    for collection, variables in list(module.variables.items()):
        if module.is_mutable_collection(collection):
            for path, value in flatten_dict(variables).items():
                key = (id(module.scope.root.variables()), collection, *module.path, *path)
                yield key, value, functools.partial(_write_linen, module, collection, path)


class Modules(Layers):
    """The modules in one call of a transformation.

    Args:
        op: The name for errors.
        f: The function.
        arguments: Its positional and its keyword arguments.
        mapped_flags: Says for each of their leaves, by `is_leaf`, whether it is mapped. By default none is.

    Attributes:
        arguments: Those that were given, with a placeholder for each NNX object.
    """

    def __init__(
        self, op: str, f: Any, arguments: Any, mapped_flags: Callable[[], Sequence[bool]] | None = None
    ) -> None:
        self._op = op
        self._caller = find_top_trace(())
        self._changes = _Changes()
        self._objects, self._rebuild = _taken_apart(f)
        self._is_in_f = bool(self._objects)
        self.arguments = arguments
        if not optional.is_imported("flax.nnx"):
            return
        leaves, structure = jax.tree.flatten(arguments, is_leaf=is_leaf)
        if any(map(_is_nnx, leaves)):
            flags = mapped_flags() if mapped_flags else [False] * len(leaves)
            self.arguments = jax.tree.unflatten(structure, [*map(self._placeholder, leaves, flags)])

    def _placeholder(self, leaf: Any, is_mapped: bool) -> Any:
        if not _is_nnx(leaf):
            return leaf
        self._objects.append(leaf)
        return _Placeholder(leaf if is_mapped else None, len(self._objects) - 1)

    def call(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], mapper: Mapper
    ) -> tuple[Any, State]:
        try:
            return self._with_nnx(f, args, kwargs, mapper)
        except Exception as error:
            is_advised = any(note.startswith("jragged.") for note in getattr(error, "__notes__", ()))
            if optional.is_instance(error, "flax.errors", "TraceContextError") and not is_advised:
                error.add_note(
                    f"jragged.{self._op}: f may only read a module that it closes over. To change one, as dropout and "
                    "batch statistics do, pass it: as f itself, as the owner of the method f, or as an argument."
                )
            raise

    def _with_nnx(self, f: Any, args: Any, kwargs: Any, mapper: Mapper) -> tuple[Any, State]:
        if not self._objects:
            return self._with_linen(f, args, kwargs, mapper)
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=lambda x: _is_placeholder(x) or is_ragged(x))
        mapped = {x.index: x.arrays for x in leaves if _is_placeholder(x) and x.arrays is not None}
        objects = [mapped.get(i, original) for i, original in enumerate(self._objects)]
        copies = _NnxCopies(objects, list(mapped), mapper.number)
        if self._is_in_f:
            f = self._rebuild(iter(copies.objects))
        leaves = [copies.objects[x.index] if _is_placeholder(x) else x for x in leaves]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        results, state = self._with_linen(f, args, kwargs, mapper)
        return results, state | copies.state(self._objects, self._changes)

    def _with_linen(self, f: Any, args: Any, kwargs: Any, mapper: Mapper) -> tuple[Any, State]:
        if not optional.is_imported("flax.linen"):
            return f(*args, **kwargs), {}
        linen = optional.require(self._op, "flax.linen")
        calls = _LinenCalls(self._caller, mapper)
        could_repeat = self.can_repeat
        owner = getattr(f, "__self__", f)
        try:
            with linen.intercept_methods(calls.intercept):
                # The interceptor does not see a method that `nn.remat` or `nn.scan` has transformed.
                if isinstance(owner, linen.Module):
                    results = calls.call(owner, getattr(f, "__name__", "__call__"), f, args, kwargs)
                else:
                    results = f(*args, **kwargs)
        finally:
            state = calls.restore(self._changes)
            self.can_repeat &= not calls.made_a_layer
        if not could_repeat:
            raise LayerError(
                f"jragged.{self._op}: f makes a Linen layer, but must be traced more than once, and each trace would "
                "get parameters of its own. Make the layer before the call, and let f close over it."
            )
        return results, state

    def stands_for_a_layer(self, argument: Any) -> bool:
        return _is_placeholder(argument)

    def before(self, variable: Variable) -> Any:
        return self._changes.before[variable]

    def update(self, state: State) -> None:
        for variable, value in state.items():
            self._changes.writers[variable](value)


def call_in_new_trace(op: str, transform: Callable[..., Any], f: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """`f(*args, **kwargs)` by `transform(function, *trees)`, which gives something of its own and the results."""
    modules = Modules(op, f, (args, kwargs))

    def call(args: Any, kwargs: Any) -> tuple[Any, State]:
        return modules.call(f, args, kwargs, Mapper())

    own, (result, state) = transform(call, *modules.arguments)
    modules.update(state)
    return own, result
