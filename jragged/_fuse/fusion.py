"""One fusion: the equations that define it, the loop that runs it, and its derivatives."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from jragged import _kernels as K
from jragged._core import dtypes, jax_internals, jaxprs
from jragged._core.jaxprs import Equation
from jragged._core.kernel_sets import Spec
from jragged._core.options import use_checks
from jragged._fuse import along, assembly, conversions, dense, functions, graph, instructions, machine, segments
from jragged._fuse.dense import Nodes
from jragged._fuse.graph import INT, KINDS, Buffer, Node, UnfusibleError
from jragged._fuse.offsets import Origins
from jragged._fuse.partition import ROWS, SHARED, Group, Member, variables
from jragged._fuse.products import Pairs
from jragged._kernels.kernel import jvp_of

LONGEST = 2**14
"""A longer row would keep one lane of one thread busy. If there is one, the fusion runs by its definition."""

_LONGEST_SEQUENTIAL = 2**24  # For work whose definition is slower than one lane. Scratch memory is 16 such rows.
_LONGEST_ALONG = 2**18  # For a loop that gives a long row all lanes.
_SEQUENTIAL = ("recurrence", "pairs")
_SORTING, _STEP = 400, 20  # The cost of sorting a row, and of moving one position of it, in nodes.
_MOST_AXES, _MOST_ARRAYS, _MOST_NODES = 10, 128, 5000


class _Translation:
    """The nodes of a fusion's variables at a live slot, or without `rules` at a spare one."""

    def __init__(
        self, members: Sequence[Member], operands: Sequence[Any], axes: Sequence[Any], rules: segments.Rules | None
    ) -> None:
        self._operands, self._axes, self._rules = {x: i for i, x in enumerate(operands)}, list(axes), rules
        self._known: dict[tuple[Any, Any], Nodes] = {}
        for member in members:
            results = zip(member.equation.outvars, member.results, strict=True)
            self._known.update(zip(results, self._apply(member), strict=True))

    def role(self, context: Any) -> str:
        return context if isinstance(context, str) else str(self._axes.index(context))

    def read(self, x: Any, context: Any) -> Nodes:
        shape, dtype = dense.shrunk(x.aval.shape, context != SHARED), x.aval.dtype
        if isinstance(x, Literal):
            if shape:
                raise UnfusibleError("a literal that is no scalar")
            return dense.constants(x.val, dtype)
        if (x, context) in self._known:
            return self._known[x, context]
        if x not in self._operands:
            raise UnfusibleError("an array that it uses both entry by entry and whole")
        buffer = Buffer(self._operands[x], self.role(context), int(np.prod(shape)))
        return dense.each(lambda i: graph.load(buffer, i, KINDS[dtype]), np.arange(buffer.width).reshape(shape))

    def _apply(self, member: Member) -> Sequence[Nodes]:
        equation, axes = member.equation, [self._axes.index(axis) for axis in member.axes]
        params, context = equation.params, member.results[0]
        shapes = [
            dense.shrunk(x.aval.shape, own != SHARED) for x, own in zip(equation.outvars, member.results, strict=True)
        ]
        arrays = [self.read(x, own) for x, own in zip(equation.invars, member.operands, strict=True) if own is not None]
        if member.is_kernel:
            if self._rules and (use := member.use) and use.signature:
                return self._rules.on_product(equation, axes, use.pairs.outer, use.signature, arrays)
            if self._rules:
                return self._rules.apply(equation, axes, arrays)
            numbers = zip(shapes, segments.in_spare_slots(equation), equation.outvars, strict=True)
            return [dense.constants(np.full(shape, number), x.aval.dtype) for shape, number, x in numbers]
        if axes:
            start, length, total = (graph.of_axis(what, axes[0]) for what in ("start", "length", "total"))
            found = total if context == SHARED else start + length if params["start_indices"][0] else start
        elif equation.primitive.name == "iota" and params["dimension"] == 0 and context != SHARED:
            axis = self._axes.index(context)
            found = graph.slot(axis) if self._rules else graph.node("spare", INT, data=axis, depth=1)
            found = conversions.narrowed(found, params["dtype"])
        else:
            return dense.apply(equation, arrays, shapes)
        return [np.full(shapes[0], found, object)]


class Fusion:
    """The parameter of the kernel `fused`. Making one raises `UnfusibleError` if a loop cannot, or need not, run it.

    Args:
        group: Its equations.
        origins: Which offsets are the same.
        fuse: `fuse(function)` gives `function()` with a loop for each of its fusions.
    """

    def __init__(self, group: Group, origins: Origins, fuse: Callable[[Callable[[], Any]], Any]) -> None:
        self._fuse, self._contexts, self.results = fuse, list(group.results.values()), list(group.results)
        self.types = [Spec(x.aval.shape, x.aval.dtype) for x in self.results]
        self._axes = list(dict.fromkeys(axis for member in group.members for axis in member.axes))
        self._zeros: dict[Any, dict[Any, None]] = {}
        renamed: dict[int, Equation] = {}
        for member in (member for member in group.members if member.axes):
            atoms = list(member.equation.invars)
            for i in (i for i, context in enumerate(member.operands) if context is None):
                root, zeros = origins[atoms[i]]
                atoms[i] = root
                self._zeros.setdefault(root, {}).update(dict.fromkeys(zeros))
            renamed[id(member.equation)] = member.equation.replace(invars=atoms)
        self._members = [own._replace(equation=renamed.get(id(own.equation), own.equation)) for own in group.members]
        self.equations = list({id(member.equation): member.equation for member in self._members}.values())
        self._kernels = {id(member.equation) for member in self._members if member.is_kernel}
        inside = {x for own in self.equations for x in own.outvars}
        used = dict.fromkeys(x for own in self.equations for x in variables(own.invars))
        self._checks = list(dict.fromkeys(zero for zeros in self._zeros.values() for zero in zeros))
        # A few offsets are small enough to be computed inside too, as an array that all rows share.
        self.operands = list(dict.fromkeys([*(x for x in used if x not in inside), *self._axes, *self._checks]))
        spare = _Translation(self._members, self.operands, self._axes, None)
        self._filled = [
            i
            for i, (x, context) in enumerate(group.results.items())
            if context != ROWS and any(own.number != 0 for own in spare.read(x, context).flat)
        ]
        self._require_gain()
        self.loop = self._loop()
        self._vjps: dict[Any, Any] = {}

    def __repr__(self) -> str:
        return f"fusion_{self.loop.name[:8]}"

    def _require_gain(self) -> None:
        """A loop costs a transposition, so it must save writing a buffer. Filling a result's spare slots costs two."""
        # Each variable's root is the buffer that XLA would hold it in.
        roots = {x: x for x in self.operands}
        for own in self.equations:
            is_view = own.primitive.name in (*dense.MOVES, *functions.IDENTITIES) and id(own) not in self._kernels
            source = roots.get(own.invars[0]) if is_view and variables(own.invars[:1]) else None
            roots.update({x: source or x for x in own.outvars})
        arrays = [pair for member in self._members if member.is_kernel for pair in member.arrays]
        buffers = {roots[x] for x, context in arrays if context not in (ROWS, SHARED) and not isinstance(x, Literal)}
        saved = len(buffers - {roots[x] for x in (*self.operands, *self.results)})
        if saved <= 2 * len(self._filled) and not self._has(*_SEQUENTIAL, "outer", "matmul"):
            raise UnfusibleError("it would save no pass over memory")

    def _has(self, *kernels: str) -> bool:
        return any(segments.name_of(own) in kernels for own in self.equations)

    def _graph(self, rules: segments.Rules) -> dict[Buffer, list[Node]]:
        """The nodes of each result, which last as long as `rules`."""
        live = _Translation(self._members, self.operands, self._axes, rules)
        nodes = [list(live.read(x, context).flat) for x, context in zip(self.results, self._contexts, strict=True)]
        return {Buffer(i, live.role(own), len(nodes[i])): nodes[i] for i, own in enumerate(self._contexts)}

    def _loop(self) -> K.Loop:
        rules, second = segments.Rules(), along.Rules()
        results = self._graph(rules)
        if len(self._axes) > _MOST_AXES or len(assembly.reachable(results)) > _MOST_NODES:
            raise UnfusibleError("it is too large")
        arrays = [(x.aval.shape, context) for member in self._members for x, context in member.arrays]
        widths = {dense.width(shape, context != SHARED) for shape, context in arrays} - {1}
        columns = max(widths) if max(widths, default=0) > dense.NARROW else 0
        if columns and len(widths) > 1:
            raise UnfusibleError(f"it has items of more than {dense.NARROW} elements beside items of another size")
        # The loop waits for the checks by taking their zeros, which is cheaper than adding them to its offsets.
        waits = [Buffer(self.operands.index(x), SHARED, x.aval.size) for x in self._checks]
        reads = list(dict.fromkeys([*assembly.reads_of(results), *waits]))
        writers = [assembly.Writer(len(self._axes), reads, results, has_strides=bool(columns))]
        has_products = any(member.use for member in self._members)
        limit = _LONGEST_SEQUENTIAL if has_products or self._has(*_SEQUENTIAL) else LONGEST
        if any(getattr(own.params.get("scan"), "in_parallel", None) for own in self.equations):
            limit = LONGEST  # In order, a longer row would also lose more digits than it does unfused.
        if not columns:
            with contextlib.suppress(UnfusibleError):
                writers.append(along.Writer(len(self._axes), reads, self._graph(second), second.sources))
                limit = _LONGEST_ALONG
        text = instructions.module([writer.write() for writer in writers])
        spills = max(len(writer.spills) for writer in writers)
        roles = "o" * len(self._axes) + "".join(buffer.role for buffer in (*reads, *results)) + "t" * spills
        if len(roles) > _MOST_ARRAYS:
            raise UnfusibleError("it has too many arrays")
        capacity = max(shape[0] for shape, context in arrays if not isinstance(context, (str, Pairs)))
        return K.Loop(
            hashlib.sha256(text.encode()).hexdigest(),
            functools.partial(machine.MachineCode, text),
            len(writers),
            (*map(self.operands.index, self._axes), *(buffer.position for buffer in reads)),
            roles,
            spills,
            columns,
            limit if capacity < 2**25 else min(limit, 2**16),  # A block's words must fit an int32.
            capacity,
            max(_SORTING // (_STEP + sum(x.depth > 0 for x in assembly.reachable(results))), 1),
        )

    def inputs(self, operands: Sequence[Array]) -> dict[Any, Array]:
        """What the equations take: the operands, with the zeros of their checks added to the offsets."""
        known = dict(zip(self.operands, operands, strict=True))
        for x, zeros in self._zeros.items():
            if zeros:
                known[x] += functools.reduce(jax.lax.add, [known[zero][(0,) * zero.aval.ndim] for zero in zeros])
        return known

    def _evaluate(self, operands: Sequence[Array], *, is_spare: bool) -> list[Array]:
        def apply(own: Equation, operands: list[Any]) -> list[Any]:
            params = own.params
            if is_spare and id(own) in self._kernels:
                numbers = zip(own.outvars, segments.in_spare_slots(own), strict=True)
                return [jnp.full(x.aval.shape, number, x.aval.dtype) for x, number in numbers]
            if "settings" in params and not use_checks():  # `checked` has turned them off for the fusion as a whole.
                params = {**params, "settings": params["settings"]._replace(checks=False)}
            return jax_internals.bind_again(own, operands, params)

        known = self.inputs(operands)
        jaxprs.eval_equations(self.equations, known, apply)
        return [jnp.asarray(x, x.dtype) for x in jaxprs.read(known, self.results)]

    def define(self, *operands: Array) -> list[Array]:
        """The results, by the equations."""
        return self._evaluate(operands, is_spare=False)

    def with_spares(self, operands: Sequence[Array], results: Sequence[Array]) -> list[Array]:
        """The results of the loop, with what the equations would leave in their spare slots."""
        results, spares = list(results), self._evaluate(operands, is_spare=True) if self._filled else []
        for i in self._filled:
            is_live = K.iota(len(results[i])) < operands[self.operands.index(self._contexts[i])][-1]
            results[i] = jnp.where(K.column(is_live, results[i]), results[i], spares[i])
        return results

    def reached(self, moving: tuple[int, ...]) -> tuple[int, ...]:
        """The results that have a tangent if these operands do."""
        found = {self.operands[i] for i in moving}
        for own in self.equations:
            if own.primitive.name != "stop_gradient" and not found.isdisjoint(variables(own.invars)):
                found.update(x for x in own.outvars if dtypes.is_inexact(x.aval.dtype))
        return tuple(i for i, x in enumerate(self.results) if x in found)

    def jvp(self, operands: Sequence[Array], tangents: Mapping[int, Array]) -> list[Array]:
        """Their tangents."""
        given, reached = [tangents.get(i) for i in range(len(operands))], self.reached(tuple(tangents))

        def function() -> list[Array]:
            return jvp_of(lambda *xs: [self.define(*xs)[i] for i in reached], operands, given)[1]

        return self._fuse(function)

    def vjp(self, operands: Sequence[Array], cotangents: Mapping[int, Array], wanted: tuple[int, ...]) -> list[Array]:
        """The cotangents of the `wanted` operands. The program is kept, so that an eager gradient compiles once."""
        if (key := (tuple(cotangents), wanted)) not in self._vjps:

            def function(operands: Sequence[Array], given: Sequence[Array]) -> list[Array]:
                return self._fuse(
                    lambda: K.vjp_of(self.define, operands, dict(zip(key[0], given, strict=True)), wanted)
                )

            self._vjps[key] = jax.jit(function, inline=True)
        return self._vjps[key](list(operands), list(cotangents.values()))
