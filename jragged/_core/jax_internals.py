"""Everything that jragged assumes about JAX beyond its public API, each with its reason.

`tests/core/test_jax_internals.py` has a test for each assumption, so a JAX that differs fails there first. No other module
may import `jax._src`.
"""

from __future__ import annotations

import ast
import functools
import operator
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any, TypeAlias

import jax
from jax._src import config, core, dtypes
from jax._src.export import shape_poly
from jax._src.interpreters import pxla
from jax._src.numpy import array_methods, einsum, indexing
from jax._src.random import core as random
from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives
from jax.interpreters import partial_eval

# ---------------------------------------------------------------------------------------------------------------------
# Symbolic dimensions
# ---------------------------------------------------------------------------------------------------------------------

Dimension: TypeAlias = shape_poly._DimExpr
"""The class of a symbolic dimension. Only a subclass can see the comparisons that code makes with a size."""

Expression: TypeAlias = "int | str | tuple[Any, ...]"
"""A number, the name of a symbol, or a tuple of an operation's name and its operands."""


def expression_of(dimension: Any) -> Expression:
    """A dimension as a tree, whose operations are `Add Sub Mult Pow USub min max floordiv mod power`.

    JAX has no public way to take a dimension apart. But it prints one as Python, save that `^` is the power.
    """
    return _parse(str(dimension)) if isinstance(dimension, Dimension) else int(dimension)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Expression:
    def convert(node: Any) -> Expression:
        match node:
            case ast.BinOp():
                return type(node.op).__name__, convert(node.left), convert(node.right)
            case ast.UnaryOp():
                return type(node.op).__name__, convert(node.operand)
            case ast.Call():
                return convert(node.func), *map(convert, node.args)
            case ast.Name():
                return node.id
        return node.value

    return convert(ast.parse(text.replace("^", "**"), mode="eval").body)


def evaluator(dimension: Any) -> Callable[[Mapping[str, int]], int]:
    """Gives the value of `dimension` from those of its symbols. It rests on the same printed form."""
    code = compile(str(dimension).replace("^", "**"), "<size>", "eval")
    return functools.partial(eval, code, {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min})


def recast(dimension: Any, kind: type) -> Any:
    """`dimension` as a `kind`, which is `Dimension` or a subclass. JAX's arithmetic always gives the base class."""
    return kind(dimension._sorted_terms, dimension.scope)


def bounds(dimension: Any) -> tuple[float, float]:
    """The least and the greatest value that JAX can prove for `dimension`. It is public only in newer JAX."""
    return shape_poly._bounds_decision(dimension, shape_poly.BoundsPrecision.BEST)


def power(base: Any, exponent: Any) -> Any:
    """`base ** exponent`. For a symbolic exponent JAX would give an int32 array, in which `2 ** n` wraps.

    Its algebra treats an operation that it does not know as one more symbol, and prints it as a call.
    """
    if not isinstance(exponent, Dimension):
        return base ** max(exponent, 0)
    return Dimension._from_operation("power", base, exponent, scope=exponent.scope)


def at_most_one(symbol: Any) -> Any:
    """`min(symbol, 1)`, left as it is. `jax.core.min_dim` would make it 1, which is wrong for an empty row."""
    return Dimension._from_operation("min", symbol, 1, scope=symbol.scope)


def is_uneven_reshape(error: Exception) -> bool:
    """Whether `error` says that the size for a -1 in a shape cannot be shown to be whole. Only its text tells."""
    return "Cannot divide evenly" in str(error)


def mixes_scopes(error: Exception) -> bool:
    """Whether `error` says that dimensions of two scopes have met. Only its text tells."""
    return "Invalid mixing of symbolic scopes" in str(error)


@functools.cache
def admit_dimension_type(kind: type[Dimension]) -> None:
    """Let a subclass of `Dimension` go wherever an int can. Nothing changes for values of any other class.

    JAX looks the class of a scalar up in tables, by identity. And its indexing takes no dimension at all, with no
    table to add one to, so `row[n - 1]` needs a wrapper that makes the index an array first.
    """
    core.pytype_aval_mappings[kind] = core.pytype_aval_mappings[Dimension]
    dtypes.register_weak_scalar_type(kind)
    dtypes.python_scalar_types.add(kind)
    dtypes.python_scalar_types_to_dtypes[kind] = dtypes.python_scalar_types_to_dtypes[Dimension]
    dtypes.register_canonicalize_value_handler(kind, None)
    einsum._poly_einsum_handlers[kind] = einsum._poly_einsum_handlers[Dimension]
    as_tuple = indexing.eliminate_deprecated_list_indexing

    def with_arrays(index: Any) -> tuple[Any, ...]:
        return tuple(jax.numpy.asarray(part) if type(part) is kind else part for part in as_tuple(index))

    indexing.eliminate_deprecated_list_indexing = with_arrays  # type: ignore[assignment]


get_item = indexing.rewriting_take
"""`array[key]` calls this by its name in its module. Nothing public sees a mask before JAX refuses it."""


# ---------------------------------------------------------------------------------------------------------------------
# JAX's source, as it shows in Python's stack
# ---------------------------------------------------------------------------------------------------------------------

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep

# The array libraries, which are written on top of the primitives as a user's code is.
_LIBRARIES = tuple(
    os.path.join(JAX_FOLDER, "_src", name) for name in ("numpy", "scipy", "nn", "random", "image", "ops", "third_party")
)

# Functions in those libraries that compare a size only to take a shortcut to the same result, or to refuse an empty
# array where `jragged.vmap` has an answer. One that is missing here costs a further trace, and never a wrong result.
_SHORTCUTS = frozenset({"_reduction", "_argmax", "_argmin", "_take", "_roll_static"})


def is_array_function(code: CodeType) -> bool:
    """Whether this is a function of `jnp`, `lax` or their kin that users call by name, and no part of the machinery."""
    is_public = not code.co_name.startswith(("_", "<")) and "." not in code.co_qualname
    return is_public and code.co_filename.startswith((*_LIBRARIES, os.path.join(JAX_FOLDER, "_src", "lax")))


def branches_on_sizes(frame: FrameType) -> bool:
    """Whether the result of this code of JAX's may depend on how the comparison of sizes that it is making comes out.

    That of `jnp.array_equal` or `jnp.cov` does. The primitives and the transformations are written for symbolic sizes:
    where they cannot prove an equality they take the general path, or raise. `jnp.array_equiv` catches that error.
    """
    code = frame.f_code
    if code.co_filename.startswith(_LIBRARIES) and code.co_qualname.partition(".")[0] not in _SHORTCUTS:
        return True
    caller: FrameType | None = frame
    while "broadcast" in code.co_qualname and caller and caller.f_code.co_filename.startswith(JAX_FOLDER):
        if caller.f_code.co_name == "array_equiv":
            return True
        caller = caller.f_back
    return False


def whole_tracebacks() -> AbstractContextManager[Any]:
    """Keeps JAX's own frames in tracebacks, so that an error can name the function of JAX's that failed."""
    return config.traceback_filtering("off")


def stack_of(equation: JaxprEqn) -> list[tuple[CodeType, int]]:
    """The code and line of each frame that was running when `equation` was made, the innermost first."""
    stack = equation.source_info.traceback
    if stack is None:
        return []
    return [(code, stack.code_addr2line(code, at)) for code, at in zip(*stack.raw_frames(), strict=True)]


def comes_from_indexing(equation: JaxprEqn) -> bool:
    """Whether a `dynamic_slice` was written as `row[i]`.

    Nothing else tells it from a call of `lax.dynamic_slice`, or from `row.at[i].get(mode="clip")`.
    """
    codes = [code for code, _ in stack_of(equation)]
    is_explicit = any(code is array_methods._IndexUpdateRef.get.__code__ for code in codes)
    return not is_explicit and any(code.co_filename == indexing.__file__ for code in codes)


# ---------------------------------------------------------------------------------------------------------------------
# The parameters of primitives, which JAX does not document
# ---------------------------------------------------------------------------------------------------------------------


def open_jaxpr(jaxpr: Any) -> Any:
    """The equations and variables of a jaxpr. Some primitives, in some versions, wrap them with their constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def body_of_call(params: Mapping[str, Any]) -> Any:
    """The function that `jit`, `checkpoint`, `custom_jvp` or `custom_vjp` calls. They name it in two ways."""
    return params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried. Newer JAX keeps a tree, not counts."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def solver(params: Mapping[str, Any]) -> Callable[..., Any]:
    """What a `custom_linear_solve` computes. It takes the constants of four functions, and then the right-hand side."""
    counts, solve = params["const_lengths"], params["jaxprs"].solve
    first = counts.matvec + counts.vecmat
    return lambda *xs: jax.core.eval_jaxpr(
        solve.jaxpr, solve.consts, *xs[first : first + counts.solve], *xs[sum(counts) :]
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def gamma_by_keys(keys: Any, a: Any, log_space: bool) -> Any:
    """What `random_gamma` draws once it has split its key. Given a key for each element, it would split those again."""
    one = functools.partial(random._gamma_one, log_space=log_space)
    return jax.vmap(one)(keys.ravel(), a.ravel()).reshape(a.shape)


@gamma_by_keys.defjvp
def _gamma_jvp(log_space: bool, primals: Any, tangents: Any) -> Any:
    drawn = gamma_by_keys(*primals, log_space)
    return drawn, tangents[1] * random._gamma_grad(drawn, primals[1], log_space=log_space)


def platforms_of_branches(params: Mapping[str, Any]) -> list[tuple[str, ...]] | None:
    """For a `cond` that `lax.platform_dependent` made, the keywords that name each branch. Otherwise None."""
    platforms = params.get("branches_platforms")
    return None if platforms is None else [names or ("default",) for names in platforms]


def applies_a_function(params: Mapping[str, Any]) -> bool:
    """Whether a `scatter` is `x.at[...].apply(f)`. It is the primitive of `set` too, which computes nothing."""
    return params["update_jaxpr"] is not None and bool(params["update_jaxpr"].eqns)


COMPOSITE = "call_hi_primitive"
"""In newer JAX, the one primitive behind `jnp.searchsorted`, `jnp.nonzero` and others. A parameter says which."""


def name_of(equation: JaxprEqn) -> str:
    """The name by which a user would know the primitive of `equation`."""
    name = equation.primitive.name
    return type(equation.params["_prim"]).__name__.lower() if name == COMPOSITE else name


def expansion(equation: JaxprEqn) -> Callable[..., Any] | None:
    """For a composite of `jnp`'s, a function of its operands that computes it from plain primitives. Otherwise None.

    A composite from elsewhere may have a derivative that is not that of its expansion.
    """
    if equation.primitive.name != COMPOSITE or not type(equation.params["_prim"]).__module__.startswith(
        "jax._src.numpy"
    ):
        return None
    return functools.partial(equation.primitive.to_lojax, **equation.params)


def without_shardings(params: Mapping[str, Any]) -> dict[str, Any]:
    """`params` for operands of another rank. A sharding has an entry for each axis, and None lets JAX work it out."""
    return {name: None if name in ("sharding", "out_sharding") else value for name, value in params.items()}


# ---------------------------------------------------------------------------------------------------------------------
# Recognising JAX's own functions in a jaxpr, by the names and files that `debug_info` keeps for error messages
# ---------------------------------------------------------------------------------------------------------------------


def is_jax_code(function: Any) -> bool:
    """Whether a jaxpr, or a derivative rule in an equation, was written in JAX's own source."""
    return JAX_FOLDER in (open_jaxpr(function).debug_info.func_src_info or "")


def _name(function: Any) -> str:
    return open_jaxpr(function).debug_info.func_name


def is_quantile(body: Any) -> bool:
    """Whether this is `jnp.quantile` or `jnp.nanquantile`, which the medians and percentiles call too."""
    return is_jax_code(body) and _name(body).endswith("quantile")


def is_softmax(body: Any) -> bool:
    """Whether this is the `custom_jvp` that `jax.nn.softmax` calls under `jax_softmax_custom_jvp`."""
    return is_jax_code(body) and _name(body) == "_softmax"


def has_users_derivative(equation: JaxprEqn) -> bool:
    """Whether `equation` has a derivative rule that may come from outside JAX, and so may change between calls."""
    if equation.primitive.name != "custom_jvp_call":
        return equation.primitive.name == "custom_vjp_call"
    body, rule = equation.params["call_jaxpr"], equation.params["jvp_jaxpr_fun"]
    # `defjvps` hides the rules that it is given inside a function of JAX's named `jvp`. JAX's `relu` is built that way.
    if _name(rule) == "jvp" and not _name(body).startswith("relu"):
        return True
    return not (is_jax_code(body) and is_jax_code(rule))


# ---------------------------------------------------------------------------------------------------------------------
# What checks need: to know the program that is being lowered, and to take a jaxpr apart
# ---------------------------------------------------------------------------------------------------------------------


def is_exporting(ctx: Any) -> bool:
    """Whether a lowering rule is working for `jax.export`, which refuses callbacks. JAX offers no other sign of it."""
    return ctx.module_context.lowering_parameters.for_export


def is_on_one_device(ctx: Any) -> bool:
    """Whether the program that is being lowered is not partitioned. XLA cannot partition a call with a side effect."""
    return getattr(ctx.module_context.axis_context, "num_devices", None) == 1


def is_partitioned(ctx: Any) -> bool:
    """Whether XLA will divide what is being lowered among devices, as it does unless a `shard_map` has done so."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(size > 1 for name, size in context.mesh.shape.items() if name not in context.manual_axes)
    return not is_on_one_device(ctx)


def without_varying_axes() -> AbstractContextManager[Any]:
    """A context in which `shard_map` tracks no varying axes. Kernels written for Pallas do not declare theirs."""
    return config._check_vma(False)


def without_dead_code(jaxpr: Any) -> Any:
    """The open `jaxpr` with the same inputs, and only the work that its results need, as `jit` would lower it."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def with_needed_inputs(closed: Any) -> tuple[Any, list[bool]]:
    """A closed jaxpr with only the work and the inputs that its results need, and which inputs those are."""
    jaxpr, needed = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
    return ClosedJaxpr(jaxpr, closed.consts), needed


def bind_again(equation: JaxprEqn, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    """The results of `equation` on other operands, under the mesh and settings of its trace, as in `eval_jaxpr`."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def shard_map_options(params: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `jax.shard_map` that made an equation."""
    names = {"mesh": "mesh", "in_specs": "in_specs", "out_specs": "out_specs", "check_vma": "check_vma"}
    return {name: params[key] for name, key in (names | {"axis_names": "newly_manual_axes"}).items()}


# ---------------------------------------------------------------------------------------------------------------------
# A trace of our own. Only a trace sees an operation while the code that made it is still running
# ---------------------------------------------------------------------------------------------------------------------


class _Alias(weakref.ref[Any]):
    """A trace's identity, which passes for that of its caller when a library compares opaque trace states.

    Flax NNX updates a variable only in the trace that made it. To `jit`, whose cache has it as a key, it is itself.
    """

    original: Any
    __hash__ = weakref.ref.__hash__

    def __eq__(self, other: object) -> bool:
        asker = sys._getframe(1)
        if self is other or asker.f_code is not core.OpaqueTraceState.__eq__.__code__:
            return self is other
        if (trace := self()) is not None:
            trace.on_alias(asker)
        return bool(core.OpaqueTraceState(self.original) == core.OpaqueTraceState(other))


def _routed(name: str, place: int) -> Any:
    """The method `name` of a trace, whose argument at `place`, after the primitive, is the operands."""

    def process(self: Interposer, primitive: Any, *args: Any, **options: Any) -> Any:
        def bind(*operands: Any) -> Any:
            with core.take_current_trace() as trace:
                return getattr(trace, name)(primitive, *args[:place], operands, *args[place + 1 :], **options)

        results = self.route(bind, args[place], can_repeat=False)
        # JAX insists that a function or its custom rule has run, and not both. But a route may trace the function and
        # then differentiate that trace, so the function's note is taken back.
        if "custom" in name and any(getattr(store, "_store", store) for store in args[1].stores):
            for store in filter(None, args[0].stores):
                store.reset()
        return results

    return process


def is_valid_in(value: Any, trace: Any) -> bool:
    """Whether `value` is concrete, or belongs to `trace` or to one around it."""
    return not isinstance(value, core.Tracer) or value._trace in core.unsafe_get_trace_stack(trace)


def share_a_trace(a: Any, b: Any) -> bool:
    """Whether both are tracers of one trace."""
    return isinstance(a, core.Tracer) and isinstance(b, core.Tracer) and a._trace is b._trace


class Interposer(core.Trace):
    """A trace that hands every operation to `route`.

    Attributes:
        caller: The trace of the code that called jragged.
    """

    def __init__(self, caller: Any) -> None:
        super().__init__()
        self.caller, self.requires_low, self._weakref = caller, False, _Alias(self)
        self._weakref.original = caller._weakref

    def route(self, bind: Callable[..., Any], operands: Sequence[Any], *, can_repeat: bool) -> Any:
        """The results of an operation. `bind(*operands)` performs it in the current trace, once unless `can_repeat`."""
        raise NotImplementedError

    def on_alias(self, frame: FrameType) -> None:
        """Called when the code in `frame`, or its callers, may take this trace for the caller's."""

    def is_callers(self, value: Any) -> bool:
        """Whether `value` is valid in the caller's trace."""
        return is_valid_in(value, self.caller)

    def process_primitive(self, primitive: Any, operands: Sequence[Any], params: Any, /) -> Any:
        return self.route(functools.partial(primitive.bind, **params), operands, can_repeat=True)

    def stage_value(self, value: Any) -> Any:
        def bind(value: Any) -> Any:
            with core.take_current_trace() as trace:
                return trace.stage_value(value)

        return self.route(bind, [value], can_repeat=True)

    def cur_qdd(self, value: Any) -> Any:
        return self.caller.cur_qdd(value)

    process_call = _routed("process_call", 1)
    process_shard_map = _routed("process_shard_map", 1)
    process_custom_jvp_call = _routed("process_custom_jvp_call", 2)
    process_custom_vjp_call = _routed("process_custom_vjp_call", 3)


def with_shape(aval: Any, shape: Sequence[Any]) -> Any:
    """The type of an array like this one, which has `shape` and is not sharded."""
    return aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=jax.P(*[None] * len(shape))))


def weakly_typed(array: Any) -> Any:
    """`array` with the weak type of a Python scalar, which no public function gives."""
    return primitives.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


# ---------------------------------------------------------------------------------------------------------------------
# Eager calls on the host
# ---------------------------------------------------------------------------------------------------------------------

trace_context: Callable[[], Any] = config.trace_context
"""All the settings that a trace depends on, hashable. JAX shows them only to `jit`'s own cache."""


def on_device(array: Any, is_weak: bool, sharding: Any, is_committed: bool) -> Any:
    """A NumPy array as a JAX array on one device. `device_put` cannot make it weakly typed, and is far slower."""
    aval = core.ShapedArray(array.shape, array.dtype, weak_type=is_weak)
    return pxla.batched_device_put(aval, sharding, [array], list(sharding.device_set), committed=is_committed)
