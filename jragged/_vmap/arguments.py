"""The arguments of a mapped function: as whole arrays, and as one row of each."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jragged._array import Ragged, is_ragged, sharing, stack_ndim, wrap
from jragged._array.structure import map_fields, require_ragged
from jragged._core import dtypes, placement
from jragged._dispatch.stacks import lengths
from jragged._vmap.tracing.attempts import Leaf
from jragged._vmap.tracing.regions import Lengths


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


def mapped_flags(
    in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_leaf: Callable[[Any], bool] = is_ragged
) -> list[bool]:
    """For each leaf of the arguments, whether it is mapped."""
    flags: list[bool] = []

    def add(axis: Any, tree: Any) -> None:
        flags.extend([axis is not None] * len(jax.tree.leaves(tree, is_leaf=is_leaf)))

    try:
        jax.tree.map(add, (in_axes, 0), (args, kwargs), is_leaf=lambda axis: axis is None)
    except ValueError:
        raise ValueError(
            f"jragged.vmap: in_axes is {in_axes!r}, which does not match the {len(args)} positional arguments. "
            "Give 0, or a tuple with an entry for each."
        ) from None
    return flags


def least_lengths(least: int | tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """For each leaf of the arguments, its `min_length`. A tuple has none for the keyword arguments."""
    if isinstance(least, int):
        return [least] * len(jax.tree.leaves((args, kwargs), is_leaf=is_ragged))
    if len(least) != len(args):
        raise ValueError(
            f"jragged.vmap: min_length has {len(least)} entries, but there are {len(args)} positional arguments. Give "
            "one int, or a tuple with an entry for each."
        )
    pairs = zip((*least, 0), (*args, kwargs), strict=True)
    return [own for own, tree in pairs for _ in jax.tree.leaves(tree, is_leaf=is_ragged)]


class Arguments:
    """The mapped arrays of one call, grouped by their offsets.

    Args:
        given: The mapped arguments.
        least: The `min_length` of each.
        derived: The results of the sites.

    Attributes:
        least: The `min_length` of each source of offsets.
        sources: How many sets of offsets the given ones have.
        nested: Each field that is ragged itself, inside the rows of its argument.
    """

    def __init__(self, given: Sequence[Any], least: Sequence[int], derived: Sequence[Any] = ()) -> None:
        ragged = [require_ragged("vmap", x) for x in given if is_ragged(x)]
        if not ragged:
            raise TypeError("jragged.vmap: no mapped argument is a Ragged. Use jragged.asarray, or jax.vmap.")
        self.rows = (*max(ragged, key=stack_ndim).offsets.shape[:-1], ragged[0].nrows)
        self.leaves: list[Leaf] = []
        self.dense: list[Any] = []
        self.nested: list[Ragged] = []
        self.least: tuple[int, ...] = ()
        self._trees = given, derived
        self._groups: list[tuple[Ragged, list[Array]]] = []
        for x, own in zip(given, least, strict=True):
            if is_ragged(x):
                self._add_ragged(x, own)
            else:
                self._add_dense(x)
        self.sources = len(self._groups)
        for x in jax.tree.leaves(derived, is_leaf=is_ragged):
            self._add_ragged(x, 0)

    @property
    def count(self) -> int:
        """The number of rows, in all the members of a stack."""
        return math.prod(self.rows)

    def occurring_lengths(self) -> list[Lengths] | None:
        """The different lengths that the rows have, if those are known."""
        offsets = [first.offsets for first, _ in self._groups]
        if placement.is_traced(offsets):
            return None
        columns = np.broadcast_arrays(*(np.diff(own) for own in jax.device_get(placement.gathered(offsets))))
        return [*map(tuple, np.unique(np.stack(columns, axis=-1).reshape(-1, len(offsets)), axis=0).tolist())]

    def _add_ragged(self, x: Ragged, least: int) -> None:
        fields = jax.tree.leaves(x.values, is_leaf=is_ragged)
        arrays = [lengths(field) if is_ragged(field) else field for field in fields]
        self.nested += [wrap(field, x.offsets) for field in fields if is_ragged(field)]
        if x.nrows != self.rows[-1]:
            raise ValueError(
                f"jragged.vmap: one argument has {self.rows[-1]} rows and another {x.nrows}. They must agree."
            )
        # Arrays with the very same offsets are known to have equal rows, so they need one length and no check.
        origin = sharing.origin(x.offsets)
        shares = [sharing.origin(own.offsets) is origin and own.capacity == x.capacity for own, _ in self._groups]
        if not any(shares):
            self._groups.append((x, []))
            self.least += (0,)
        source = [*shares, True].index(True)
        self.least = (*self.least[:source], max(self.least[source], least), *self.least[source + 1 :])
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
