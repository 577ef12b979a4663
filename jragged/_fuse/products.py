"""Finds the Cartesian products whose pairs are only reduced, so that a loop can visit them and never write them out.

The kernel `partners` says which rows a product is made of. Its *sources* give each pair a value from one member, or
from the row. Its *sinks* reduce pairs. All work between the two is done again inside each sink's loop.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Literal

from jragged import _kernels as K
from jragged._core import jaxprs
from jragged._core.jaxprs import Equation, Jaxpr
from jragged._fuse import dense, flatten, segments
from jragged._fuse.offsets import Origins
from jragged._fuse.segments import Signature, name_of

_OF_PARTNERS = {"partners": Signature("1oooo", "p"), "partner_sums": Signature("poooo", "1")}
_OF_ANY_ROWS = ("expand", "with_row", "reduce", "centered", "argreduce")


class Pairs(NamedTuple):
    """The context of an array that has an entry for each pair: the two axes, and which of them is the outer loop."""

    axes: tuple[Any, Any]
    outer: int = 0


class Use(NamedTuple):
    """An equation on the pairs of a product, and a kernel's signature, in which `p` has an entry for each pair."""

    pairs: Pairs
    signature: Signature | None = None

    @property
    def is_sink(self) -> bool:
        """Whether it reduces them."""
        return self.signature is not None and self.signature.results != "p"


def _rows(jaxpr: Jaxpr, origins: Origins) -> dict[Any, tuple[Pairs, str]]:
    """For each array of offsets that groups pairs: their product, and what each group belongs to, an item or a row."""
    found: dict[Any, tuple[Pairs, str]] = {}
    for own in jaxpr.eqns:
        if name_of(own) in _OF_PARTNERS and not own.params["batch"]:
            left, right, runs, rows = roots = [origins[x].root for x in own.invars[1:]]
            if not any(isinstance(x, Literal) for x in roots) and left.aval.size > 1:
                found |= {rows: (Pairs((left, right)), "r"), runs: (Pairs((left, right)), "0")}
    return found


def _kernel(equation: Equation, owner: str) -> Signature | None:
    """The signature of a source or a sink, or None for any other kernel."""
    name, arrays = name_of(equation), [*equation.invars, *equation.outvars]
    is_narrow = all(dense.width(x.aval.shape, True) <= dense.NARROW for x in arrays)
    if equation.params["batch"] or not is_narrow or not dense.has_kinds(equation, equation.invars):
        return None
    if equation.params.get("op") == "prod" or (name, owner) == ("argreduce", "r"):
        return None
    roles = str.maketrans("0r", "p" + owner)
    return _OF_PARTNERS.get(name) or Signature(*(own.translate(roles) for own in segments.SIGNATURES[name]))


def _on_pairs(equation: Equation, use: Use) -> list[Any]:
    """The operands that have an entry for each pair."""
    flags = [role == "p" for role in use.signature.operands] if use.signature else dense.leading(equation) or []
    return [x for x, flag in zip(equation.invars, flags, strict=False) if flag]


def uses(jaxpr: Jaxpr, origins: Origins) -> dict[int, Use]:
    """By their ids, the sources, the sinks and the equations between them, of each product that needs no buffer."""
    rows, found, failed = _rows(jaxpr, origins), dict[int, Use](), set[Pairs]()
    held: dict[Any, Pairs] = {}
    uniform = set[Any]()  # What is computed from arrays that all entries share.
    for own in jaxpr.eqns if rows else ():
        name, operands = name_of(own), [x for x in own.invars if not isinstance(x, Literal)]
        touched, use = [held[x] for x in operands if x in held], None
        if name in (*_OF_PARTNERS, *_OF_ANY_ROWS) and operands and (root := origins[operands[-1]].root) in rows:
            signature = _kernel(own, rows[root][1])
            use = signature and Use(rows[root][0], signature)
        elif (flags := dense.leading(own)) is not None and name != "iota":
            leads = [x for x, flag in zip(own.invars, flags, strict=False) if flag]
            if not touched and all(not isinstance(x, Literal) and x in uniform for x in leads):
                uniform.update(own.outvars)
            elif touched and all(dense.width(x.aval.shape, True) <= dense.NARROW for x in own.outvars):
                use = Use(touched[0])
        if not use:
            failed.update(touched)
            continue
        found[id(own)], given = use, [x for x in _on_pairs(own, use) if isinstance(x, Literal) or x not in uniform]
        read = [x for x in dense.operands_of(own) if not isinstance(x, Literal) and x in held]
        if read != given or any(pairs != use.pairs for pairs in touched):
            failed.update([use.pairs, *touched])
        held.update(dict.fromkeys([] if use.is_sink else own.outvars, use.pairs))
    failed.update(held[x] for x in jaxpr.outvars if not isinstance(x, Literal) and x in held)
    return {key: use for key, use in found.items() if use.pairs not in failed}


def _with_masks_as_sources(jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """The results of `jaxpr`. A loop knows no pair's slot, so the flags of the live ones are spread from their rows."""
    origins = Origins(jaxpr.invars, jaxpr.eqns)
    rows, totals, slots = _rows(jaxpr, origins), dict[Any, Any](), set[Any]()

    def apply(own: Equation, operands: list[Any]) -> list[Any]:
        name, params = name_of(own), own.params
        first, second, *_ = *(None if isinstance(x, Literal) else x for x in own.invars), None, None
        if name == "slice" and origins[first].root in rows and params["start_indices"] == (len(operands[0]) - 1,):
            totals[own.outvars[0]] = operands[0]
        elif name in ("squeeze", "reshape") and first in totals:
            totals[own.outvars[0]] = totals[first]
        elif name == "iota" and own.outvars[0].aval.ndim == 1:
            slots.update(own.outvars)
        elif second in totals and (name == "zero_spares" or (name == "lt" and first in slots)):
            flags = K.expand(jnp.ones(len(totals[second]) - 1, bool), totals[second], len(operands[0]))
            return [flags if name == "lt" else K.keep(flags, operands[0])]
        return jaxprs.bind(own, operands)

    return jaxprs.eval_jaxpr(jaxpr, operands, apply)


def prepared(jaxpr: Jaxpr, operands: Sequence[Any]) -> tuple[Jaxpr, Sequence[Any]]:
    """A flat jaxpr with the same results, in which `uses` finds all that it can, and its operands."""
    if not any(name_of(own) in _OF_PARTNERS for own in jaxpr.eqns):
        return jaxpr, operands
    after, given = flatten.flattened(*flatten.traced(functools.partial(_with_masks_as_sources, jaxpr, operands)))
    return (after, given) if uses(after, Origins(after.invars, after.eqns)) else (jaxpr, operands)
