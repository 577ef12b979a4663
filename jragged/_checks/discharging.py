"""Takes the checks out of a traced function, so that it returns the record of its first failure.

The function's jaxpr is run again, equation by equation. Only those that hold something of jragged's are changed, so
whatever else JAX can trace passes through. A loop carries the record, and a branch or a call returns it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.sharding import AbstractMesh, PartitionSpec, Sharding

from jragged._checks import checks, failures
from jragged._checks.failures import Message
from jragged._core import jax_internals, jaxprs, lowering, meshes, placement
from jragged._core.jaxprs import AnyJaxpr, Equation

R = TypeVar("R")

Outcome = tuple[list[Any], Array | None]
"""Results, and a record unless nothing was checked."""


def _is_ours(equation: JaxprEqn, *, only_checks: bool) -> bool:
    if equation.primitive.name.startswith("jragged_"):
        return equation.primitive is checks.check_p if only_checks else "settings" in equation.params
    inner = (own for jaxpr in jaxprs_in_params(equation.params) for own in jaxpr.eqns)
    return any(_is_ours(own, only_checks=only_checks) for own in inner)


def _has_loop(equation: JaxprEqn) -> bool:
    inner = (own for jaxpr in jaxprs_in_params(equation.params) for own in jaxpr.eqns)
    return equation.primitive.name == "while" or any(map(_has_loop, inner))


def _earlier(record: Array | None, later: Array | None) -> Array | None:
    if record is None or later is None:
        return later if record is None else record
    return failures.earlier(record, later)


def _as_carry(record: Array | None) -> Array:
    """A record of one type whatever was checked: inside `shard_map`, it varies over every axis."""
    record = failures.no_failure() if record is None else record
    missing = set(jax.sharding.get_abstract_mesh().manual_axes) - lowering.varying_axes(record)
    return lax.pcast(record, tuple(missing), to="varying") if missing else record


@dataclasses.dataclass
class _Collector:
    """Runs jaxprs. Each method named for a primitive takes its equation and operands, and gives an `Outcome`.

    Attributes:
        keeps: Whether the checks also stay in the program. Otherwise nothing in it raises or poisons.
        messages: Those of the checks met so far, by code.
    """

    keeps: bool
    messages: dict[int, Message] = dataclasses.field(default_factory=dict)

    def run(self, jaxpr: AnyJaxpr, *operands: Any) -> Outcome:
        record = None
        mesh = jax.sharding.get_abstract_mesh()

        def apply(equation: Equation, operands: list[Any]) -> list[Any]:
            nonlocal record
            # An op on an Explicit mesh was traced with Auto axes. Its record must leave those to meet the others.
            with equation.ctx.manager:
                results, own = self._rule(equation)(equation, *operands)
                if own is not None and jax.typeof(own).sharding.mesh not in (mesh, AbstractMesh((), ())):
                    own = checks.first_of(own)
            record = _earlier(record, own)
            return results

        # A check in dead code must not count. JAX leaves that of a while loop to XLA, so it goes at every level.
        return jaxprs.eval_jaxpr(jaxpr, operands, apply), record

    def _rule(self, equation: Equation) -> Callable[..., Outcome]:
        name = equation.primitive.name
        if not _is_ours(equation, only_checks=self.keeps):
            return self._unchanged
        if name in jaxprs.PLAIN_CALLS:
            return self._plain_call
        if name in jaxprs.REMAT_CALLS:
            return self._remat_call
        if name in jaxprs.CUSTOM_CALLS:
            return self._custom_call
        return getattr(self, f"_{name}", self._other)

    def _carrying(self, jaxpr: AnyJaxpr, *operands: Any) -> tuple[list[Any], Array]:
        results, record = self.run(jaxpr, *operands)
        return results, _as_carry(record)

    def _unchanged(self, equation: Equation, *operands: Any) -> Outcome:
        return jaxprs.bind(equation, operands), None

    def _other(self, equation: Equation, *operands: Any) -> Outcome:
        """A kernel, or a primitive with a function inside that is not known here. Checks in that stay as they are."""
        if self.keeps or "settings" not in equation.params:
            return self._unchanged(equation, *operands)
        # After a failure the program runs on, and its kernels must not raise at what they meet.
        params = {**equation.params, "settings": equation.params["settings"]._replace(checks=False)}
        return jax_internals.bind_again(equation, operands, params), None

    def _jragged_check(self, equation: Equation, *arrays: Array) -> Outcome:
        params, record = equation.params, None
        if params["role"] == checks.EARLY:
            self.messages.update({check.message.code: check.message for check in params["checks"]})
            [record] = jax_internals.bind_again(equation, arrays, {**params, "role": checks.RECORD})
        if params["role"] == checks.RECORD or (self.keeps and params["role"] == checks.EARLY):
            return self._unchanged(equation, *arrays)[0], record
        return lowering.vary_together(failures.no_failure(), arrays[0])[:1], record

    def _jragged_failure(self, equation: Equation, offsets: Array) -> Outcome:
        [records], _ = self._other(equation, offsets)
        return [records], checks.first_of(records)

    _jragged_damage = _jragged_failure

    def _jragged_poison(self, equation: Equation, array: Array, record: Array) -> Outcome:
        return [array], None

    def _plain_call(self, equation: Equation, *operands: Any) -> Outcome:
        def constrained(arrays: Sequence[Any], name: str) -> list[Any]:
            pairs = zip(arrays, equation.params.get(name, [None] * len(arrays)), strict=True)
            return [lax.with_sharding_constraint(x, to) if isinstance(to, Sharding) else x for x, to in pairs]

        results, record = self._body(equation, *constrained(operands, "in_shardings"))
        return constrained(results, "out_shardings"), record

    def _body(self, equation: Equation, *operands: Any) -> Outcome:
        return self.run(jaxprs.body_of(equation), *operands)

    def _remat_call(self, equation: Equation, *operands: Any) -> Outcome:
        params = equation.params
        if params["differentiated"] and params["prevent_cse"] is not False:
            # A new checkpoint has no barrier until it is differentiated, and XLA would undo the recomputation.
            return self.run(params["jaxpr"], *lax.optimization_barrier(list(operands)))
        body = functools.partial(self.run, params["jaxpr"])
        return jax.checkpoint(body, policy=params["policy"], prevent_cse=params["prevent_cse"] is not False)(*operands)

    def _custom_call(self, equation: Equation, *operands: Any) -> Outcome:
        """The function's body with its checks taken out, and the derivative that its author gave it."""
        function = jax.custom_jvp(functools.partial(self._body, equation))

        @function.defjvp
        def jvp(primals: Any, tangents: Any) -> tuple[Outcome, Any]:
            if self.keeps and _has_loop(equation):
                # The rule computes the results too. XLA would merge other work that is done twice, but not a loop.
                rule = jax.make_jaxpr(functools.partial(jaxprs.custom_jvp, equation))(primals, tangents)
                found, record = self.run(rule, *primals, *tangents)
                results, tangents_out = found[: len(equation.outvars)], found[len(equation.outvars) :]
            else:
                (results, record), tangents_out = function(*primals), jaxprs.custom_jvp(equation, primals, tangents)[1]
            return (results, record), (tangents_out, jax.tree.map(jax.custom_derivatives.zero_from_primal, record))

        return function(*operands)

    def _cond(self, equation: Equation, index: Array, *operands: Any) -> Outcome:
        branches = [functools.partial(self._carrying, branch) for branch in equation.params["branches"]]
        platforms = jax_internals.platforms_of_branches(equation.params)
        if platforms is None:
            return lax.switch(index, branches, *operands)
        named = {name: branch for branch, names in zip(branches, platforms, strict=True) for name in names}
        return lax.platform_dependent(*operands, **named)

    def _scan(self, equation: Equation, *operands: Any) -> Outcome:
        params, (nconstants, ncarries) = equation.params, jax_internals.scan_counts(equation.params)
        constants, carry = operands[:nconstants], list(operands[nconstants : nconstants + ncarries])

        def step(state: Any, items: Any) -> Any:
            results, record = self.run(params["jaxpr"], *constants, *state[0], *items)
            return (results[:ncarries], _earlier(state[1], record)), results[ncarries:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        (carry, record), outputs = lax.scan(
            step, (carry, _as_carry(None)), operands[nconstants + ncarries :], **options
        )
        return carry + outputs, record

    def _while(self, equation: Equation, *operands: Any) -> Outcome:
        params = equation.params
        a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def tested(carry: list[Any], record: Array | None) -> tuple[Array, list[Any], Array]:
            [goes_on], own = self.run(params["cond_jaxpr"], *operands[:a], *carry)
            return jnp.asarray(goes_on), carry, _as_carry(_earlier(record, own))

        def step(state: Any) -> Any:
            goes_on, old, record = state
            new, own = self.run(params["body_jaxpr"], *operands[a:b], *old)
            if goes_on.ndim:  # The loop has been mapped, and the members that have finished keep their values.
                flags = [lax.broadcast_in_dim(goes_on, x.shape, range(goes_on.ndim)) for x in old]
                new = [*map(lax.select, flags, new, old)]
            return tested(new, _earlier(record, own))

        # What follows a failure is unspecified, and might never end the loop.
        def goes_on(state: Any) -> Array:
            is_alone = not lowering.varying_axes(state[2])
            return state[0].any() & (state[2][0] == 0) if is_alone else state[0].any()

        _, carry, record = lax.while_loop(goes_on, step, tested(list(operands[b:]), None))
        return carry, record

    def _shard_map(self, equation: Equation, *operands: Any) -> Outcome:
        options = jax_internals.shard_map_options(equation.params)
        # Each device gives its own record, so they need not meet inside.
        options["out_specs"] = list(options["out_specs"]), PartitionSpec(tuple(sorted(options["axis_names"])))

        def on_each_device(*operands: Any) -> tuple[list[Any], Array]:
            results, record = self._carrying(equation.params["jaxpr"], *operands)
            return results, record[None]

        with equation.ctx.manager:
            results, records = jax.shard_map(on_each_device, **options)(*operands)
            return results, checks.first_of(records)


def collect(function: Callable[..., R], *arrays: Any, keep: bool = False) -> tuple[R, Array | None, dict[int, Message]]:
    """`function(*arrays)`, the record of its first failure or None if it checks nothing, and its checks' messages.

    As under `jit`, a check counts only if a result depends on it. With `keep`, the early checks also stay in place.
    """
    structures = []

    def flat(*arrays: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(*arrays))
        structures.append(structure)
        return leaves

    traced = jax.make_jaxpr(flat)(*arrays)
    jaxpr = traced.jaxpr.replace(constvars=[], invars=[*traced.jaxpr.constvars, *traced.jaxpr.invars])
    collector = _Collector(keep)
    operands = [*traced.consts, *arrays]
    run: Callable[..., Outcome] = functools.partial(collector.run, jaxpr)
    if meshes.explicit_mesh(operands) and not placement.is_traced(operands):
        run = jax.jit(run)  # Outside jit, JAX cannot run an equation on other axes than those of the current mesh.
    results, record = run(*operands)
    return jax.tree.unflatten(structures[0], results), record, collector.messages
