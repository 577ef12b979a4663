"""What `jragged.vmap` assumes about JAX's traces, its source and the primitives that only it looks into."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import Any

import jax
from jax._src import config, core
from jax._src.nn import functions
from jax._src.numpy import indexing
from jax._src.random import core as random
from jax.extend.core import JaxprEqn, find_top_trace

from jragged._core.jax_internals import open_jaxpr

# ---------------------------------------------------------------------------------------------------------------------
# JAX's source, as it shows in Python's stack
# ---------------------------------------------------------------------------------------------------------------------


JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


# The array libraries, which are written on top of the primitives as a user's code is.
_LIBRARIES = ("numpy", "scipy", "nn", "random", "image", "ops", "third_party")

# Functions in those libraries that compare a size only to take a shortcut to the same result, or to refuse an empty
# array where `jragged.vmap` has an answer. One that is missing here costs a further trace, and never a wrong result.
_SHORTCUTS = frozenset({"_reduction", "_argmax", "_argmin", "_take", "_roll_static", "trapezoid"})


def is_array_function(code: CodeType) -> bool:
    """Whether this is a function of `jnp`, `lax` or their kin that users call by name, and no part of the machinery."""
    is_public = not code.co_name.startswith(("_", "<")) and "." not in code.co_qualname
    folders = tuple(os.path.join(JAX_FOLDER, "_src", name) for name in (*_LIBRARIES, "lax"))
    return is_public and code.co_filename.startswith(folders)


def takes_general_path(frame: FrameType) -> bool:
    """Whether this is code of JAX's that is right for every size if it is told False where a comparison varies.

    JAX's caches, primitives and transformations are written for symbolic sizes: where they cannot prove an equality
    they take the general path, or raise. Functions such as `jnp.cov` are not, and `jnp.array_equiv` catches that error.
    """
    package, *modules = str(frame.f_globals.get("__name__")).split(".")
    if package != "jax" or modules[:1] != ["_src"]:
        return False
    if modules[1] in _LIBRARIES and frame.f_code.co_qualname.partition(".")[0] not in _SHORTCUTS:
        return False
    caller = frame.f_back
    if caller is None or "broadcast" not in frame.f_code.co_qualname + caller.f_code.co_qualname:
        return True
    while caller is not None and caller.f_code.co_filename.startswith(JAX_FOLDER):
        if caller.f_code.co_name == "array_equiv":
            return False
        caller = caller.f_back
    return True


def whole_tracebacks() -> AbstractContextManager[Any]:
    """Keeps JAX's own frames in tracebacks, so that an error can name the function of JAX's that failed."""
    return config.traceback_filtering("off")


def stack_of(equation: JaxprEqn) -> list[tuple[CodeType, int]]:
    """The code and line of each frame that was running when `equation` was made, the innermost first."""
    stack = equation.source_info.traceback
    if stack is None:
        return []
    return [(code, stack.code_addr2line(code, at)) for code, at in zip(*stack.raw_frames(), strict=True)]


# `array[key]` calls the first of these by its name in its module, and every kind of indexing calls the second.
get_item = indexing.rewriting_take
key_as_tuple = indexing.eliminate_deprecated_list_indexing

window_mask = functions._get_window_mask
"""`jax.nn.dot_product_attention` calls this by its name in its module. It loops over the length."""

INDEX_PARSERS = (indexing._parse_indices, indexing.NDIndexer.expand_bool_indices)
"""These refuse a symbolic dimension as an index, and a mask that is being traced."""


# ---------------------------------------------------------------------------------------------------------------------
# The parameters of primitives, which JAX does not document
# ---------------------------------------------------------------------------------------------------------------------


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
# A trace of our own
# ---------------------------------------------------------------------------------------------------------------------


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


def belongs_to(value: Any, trace: Any) -> bool:
    """Whether `value` is a tracer of `trace`."""
    return isinstance(value, core.Tracer) and value._trace is trace


class Interposer(core.Trace):
    """A trace that hands every operation to `route`.

    Attributes:
        parent_trace: The one that was current when this was made.
    """

    def __init__(self) -> None:
        super().__init__()
        self.parent_trace = find_top_trace(())
        self.requires_low = False

    def route(self, bind: Callable[..., Any], operands: Sequence[Any], *, can_repeat: bool) -> Any:
        """The results of an operation. `bind(*operands)` performs it in the current trace.

        Unless `can_repeat`, it runs a user's function, which may close over tracers, and it must be called only once.
        """
        raise NotImplementedError

    def process_primitive(self, primitive: Any, operands: Sequence[Any], params: Any, /) -> Any:
        return self.route(functools.partial(primitive.bind, **params), operands, can_repeat=True)

    def stage_value(self, value: Any) -> Any:
        def bind(value: Any) -> Any:
            with core.take_current_trace() as trace:
                return trace.stage_value(value)

        return self.route(bind, [value], can_repeat=True)

    def cur_qdd(self, value: Any) -> Any:
        return self.parent_trace.cur_qdd(value)

    process_call = _routed("process_call", 1)
    process_shard_map = _routed("process_shard_map", 1)
    process_custom_jvp_call = _routed("process_custom_jvp_call", 2)
    process_custom_vjp_call = _routed("process_custom_vjp_call", 3)


def with_shape(aval: Any, shape: Sequence[Any]) -> Any:
    """The type of an array like this one, which has `shape` and is not sharded."""
    return aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=jax.P(*[None] * len(shape))))
