"""The arguments of a mapped function: as whole arrays, and as one row of each."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jragged._array import Ragged, is_ragged, stack_ndim, wrap
from jragged._array.structure import map_fields, require_ragged
from jragged._core import dtypes
from jragged._dispatch.stacks import lengths
from jragged._vmap.tracing.search import Leaf


@dataclasses.dataclass(frozen=True, eq=False)
class Nested:
    """One row whose items are rows themselves. It holds no items, since all work on those is done for all rows at once.

    Attributes:
        lengths: Those of its inner rows.
        whole: The array that it is a row of.
        number: The place of that among the nested arguments.
    """

    lengths: Array
    whole: Ragged
    number: int


def mapped_flags(in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[bool]:
    """For each leaf of the arguments, with a `Ragged` as one leaf, whether it is mapped."""
    flags: list[bool] = []

    def add(axis: Any, tree: Any) -> None:
        flags.extend([axis is not None] * len(jax.tree.leaves(tree, is_leaf=is_ragged)))

    try:
        jax.tree.map(add, (in_axes, 0), (args, kwargs), is_leaf=lambda axis: axis is None)
    except ValueError:
        raise ValueError(
            f"jragged.vmap: in_axes is {in_axes!r}, which does not match the {len(args)} positional arguments. "
            "Give 0, or a tuple with an entry for each."
        ) from None
    return flags


class Arguments:
    """The mapped arrays of one call, grouped by their offsets. `derived` is what `staging` has added to those `given`.

    Attributes:
        sources: How many sets of offsets the given ones have.
        nested: Each field that is ragged itself, inside the rows of its argument.
    """

    def __init__(self, given: Sequence[Any], derived: Sequence[Any] = ()) -> None:
        ragged = [require_ragged("vmap", x) for x in given if is_ragged(x)]
        if not ragged:
            raise TypeError("jragged.vmap: no mapped argument is a Ragged. Use jragged.asarray, or jax.vmap.")
        self.rows = (*max(ragged, key=stack_ndim).offsets.shape[:-1], ragged[0].nrows)
        self.leaves: list[Leaf] = []
        self.dense: list[Any] = []
        self.nested: list[Ragged] = []
        self._trees, self._groups = (given, derived), list[tuple[Ragged, list[Array]]]()
        for x in given:
            (self._add_ragged if is_ragged(x) else self._add_dense)(x)
        self.sources = len(self._groups)
        for x in jax.tree.leaves(derived, is_leaf=is_ragged):
            self._add_ragged(x)

    def _add_ragged(self, x: Ragged) -> None:
        fields = jax.tree.leaves(x.values, is_leaf=is_ragged)
        arrays = [lengths(field) if is_ragged(field) else field for field in fields]
        self.nested += [wrap(field, x.offsets) for field in fields if is_ragged(field)]
        if x.nrows != self.rows[-1]:
            raise ValueError(
                f"jragged.vmap: one argument has {self.rows[-1]} rows and another {x.nrows}. They must agree."
            )
        # Arrays with the very same offsets are known to have equal rows, so they need one length and no check.
        shares = [first.offsets is x.offsets and first.capacity == x.capacity for first, _ in self._groups]
        if not any(shares):
            self._groups.append((x, []))
        source = [*shares, True].index(True)
        self._groups[source][1].extend(arrays)
        self.leaves += [Leaf(source, array.shape[stack_ndim(x) + 1 :], array.dtype) for array in arrays]

    def _add_dense(self, x: Any) -> None:
        if not isinstance(x, (Array, np.ndarray, jax.ShapeDtypeStruct)) or x.shape[: len(self.rows)] != self.rows:
            found = f"has shape {x.shape}" if hasattr(x, "shape") else f"is a {type(x).__name__}"
            raise ValueError(
                f"jragged.vmap: a mapped argument {found}, but needs an entry for each row: an array whose shape "
                f"begins with {self.rows}. To share it among the rows, give it None in in_axes."
            )
        self.dense.append(x)
        dtype = dtypes.canonical(x.dtype) if isinstance(x, np.ndarray) else x.dtype
        self.leaves.append(Leaf(None, x.shape[len(self.rows) :], dtype))

    @property
    def ragged(self) -> list[Ragged]:
        """For each source of offsets, a record of its arrays."""
        # A record's fields are sorted by name, so the names are padded to keep the order.
        return [wrap({f"{i:06}": a for i, a in enumerate(arrays)}, first.offsets) for first, arrays in self._groups]

    def one_row(self, arrays: Sequence[Array], kind: type[Nested]) -> Any:
        """The given and the derived arguments, from an array for each of the `leaves`."""
        supply, nested = iter(arrays), enumerate(self.nested)

        def of_field(field: Any) -> Any:
            return kind(next(supply), *next(nested)[::-1]) if is_ragged(field) else next(supply)

        return map_fields(lambda x: map_fields(of_field, x.values) if is_ragged(x) else next(supply), self._trees)
