"""Rewrites a jaxpr from a mesh's Explicit axes to Auto ones, which needs the undocumented parameters of its calls."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend import core, linear_util
from jax.interpreters import ad
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jragged._core import jax_internals, placement
from jragged._core.meshes import auto_mesh, is_explicit


def _auto_sharding(sharding: NamedSharding) -> NamedSharding:
    return NamedSharding(auto_mesh(sharding.mesh.abstract_mesh), PartitionSpec(*[None] * len(sharding.spec)))


def _auto_type(aval: Any) -> Any:
    sharding = getattr(aval, "sharding", None)
    if sharding is None or not sharding.mesh.explicit_axes:
        return aval
    return aval.update(sharding=_auto_sharding(sharding))


def _auto_constant(constant: Any) -> Any:
    if not is_explicit(constant) or isinstance(constant, jax.core.Tracer):
        return constant
    mesh = constant.sharding.mesh
    mesh = jax.sharding.Mesh(mesh.devices, mesh.axis_names, auto_mesh(mesh.abstract_mesh).axis_types)
    with placement.outside_traces():
        return jax.device_put(constant, NamedSharding(mesh, constant.sharding.spec))


@functools.lru_cache(maxsize=64)
def _auto_context(context: Any) -> Any:
    """An equation remembers the mesh that it was traced under. Only a new trace can make another such record."""
    with context.manager:
        mesh = jax.sharding.get_abstract_mesh()
        if not mesh.explicit_axes:
            return context
        with jax.sharding.use_abstract_mesh(auto_mesh(mesh)):
            return jax.make_jaxpr(lambda: jax.lax.iota("int32", 1))().eqns[0].ctx


def _auto_rule(thunk: Any, mesh: AbstractMesh) -> Any:
    """A custom derivative is traced when it is first needed, for the types that its function had."""

    def trace(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            jaxpr, constants, *rest = thunk.call_wrapped(*arguments)
        return with_auto_types(jaxpr), [*map(_auto_constant, constants)], *rest

    return linear_util.wrap_init(trace, debug_info=thunk.debug_info)


def _auto_backward(backward: Any, mesh: AbstractMesh, equation: Any) -> Any:
    """The backward rule of a `custom_vjp` must give the types that its function took, so it is traced with those.

    Its last arguments are the cotangents. A residual gets the type of an operand or result that has its shape.
    """
    by_shape = {x.aval.shape: x.aval.sharding.spec for x in [*equation.outvars, *equation.invars]}

    def typed(x: Any, spec: PartitionSpec | None) -> Any:
        if not isinstance(x, jax.Array):
            return x
        return jax.reshard(x, NamedSharding(mesh, by_shape.get(x.shape, PartitionSpec()) if spec is None else spec))

    def run(*arguments: Any) -> Any:
        specs = [None] * (len(arguments) - len(equation.outvars)) + [x.aval.sharding.spec for x in equation.outvars]
        returned: list[Any] = []

        def arrays() -> list[Any]:
            with jax.sharding.use_abstract_mesh(mesh):
                returned.append(backward.call_wrapped(*map(typed, arguments, specs)))
            return [x for x in jax.tree.leaves(returned) if isinstance(x, jax.Array)]

        traced = with_auto_types(jax.make_jaxpr(arrays)())
        found = iter(jax.core.eval_jaxpr(traced.jaxpr, traced.consts))

        def untyped(x: Any) -> Any:
            if isinstance(x, ad.Zero):
                return ad.Zero(_auto_type(x.aval))
            return next(found) if isinstance(x, jax.Array) else x

        return jax.tree.map(untyped, returned[0], is_leaf=lambda x: isinstance(x, ad.Zero))

    return linear_util.wrap_init(run, debug_info=backward.debug_info)


def _auto_parameter(equation: Any, name: str) -> Any:
    value = equation.params[name]
    if name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd"):
        found = [x.aval.sharding.mesh for x in equation.invars if x.aval.sharding.mesh.explicit_axes]
        if found and name == "bwd":
            return _auto_backward(value, found[0], equation)
        return _auto_rule(value, found[0]) if found else value
    if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
        return with_auto_types(value)
    if isinstance(value, NamedSharding) and value.mesh.explicit_axes:
        return None if name in ("sharding", "out_sharding") else _auto_sharding(value)
    if name in ("branches", "jaxprs"):
        parts = [part if part is None else with_auto_types(part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def _has_explicit_types(jaxpr: Any) -> bool:
    variables = [*jaxpr.constvars, *jaxpr.invars, *(out for equation in jaxpr.eqns for out in equation.outvars)]
    if any(_auto_type(variable.aval) is not variable.aval for variable in variables):
        return True
    return any(_auto_context(equation.ctx) is not equation.ctx for equation in jaxpr.eqns)


def with_auto_types(jaxpr: Any) -> Any:
    """`jaxpr`, open or closed, as if it had been traced with Auto axes in the place of Explicit ones.

    A user's function must be traced with Explicit axes, since it may close over arrays that have them. Its jaxpr is
    rewritten and not traced again, so symbolic sizes are asked no new questions. Each `reshard` is dropped.
    """
    inner = jax_internals.open_jaxpr(jaxpr)
    if not _has_explicit_types(inner):
        return jaxpr
    renamed: dict[Any, Any] = {}

    def define(variables: Iterable[Any]) -> list[Any]:
        made = {variable: core.Var(_auto_type(variable.aval)) for variable in variables}
        renamed.update(made)
        return list(made.values())

    def use(variables: Iterable[Any]) -> list[Any]:
        return [
            core.Literal(x.val, _auto_type(x.aval)) if isinstance(x, core.Literal) else renamed[x] for x in variables
        ]

    constvars = define(inner.constvars)
    invars = define(inner.invars)
    equations = []
    for equation in inner.eqns:
        operands = use(equation.invars)
        if equation.primitive.name == "reshard":
            [renamed[equation.outvars[0]]] = operands
            continue
        equations.append(
            equation.replace(
                invars=operands,
                outvars=define(equation.outvars),
                params={name: _auto_parameter(equation, name) for name in equation.params},
                ctx=_auto_context(equation.ctx),
            )
        )
    inner = inner.replace(constvars=constvars, invars=invars, outvars=use(inner.outvars), eqns=equations)
    if constants := getattr(jaxpr, "consts", None):
        return core.ClosedJaxpr(inner, [*map(_auto_constant, constants)])
    return core.ClosedJaxpr(inner, []) if isinstance(jaxpr, core.ClosedJaxpr) else inner
