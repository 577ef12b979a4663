"""Moves arrays from a mesh's Explicit axes to Auto ones.

On an Explicit axis the sharding is part of an array's type, and JAX wants it spelled out for each gather, scatter and
loop. Ops are full of those, so they run with Auto axes, where XLA works the shardings out. `_dispatch/on_mesh.py` does
that, and gives the results their types back.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType


def is_explicit(leaf: Any) -> bool:
    """Whether `leaf` is an array on a mesh that has Explicit axes."""
    return isinstance(leaf, jax.Array) and bool(jax.typeof(leaf).sharding.mesh.explicit_axes)


def explicit_mesh(leaves: Iterable[Any]) -> AbstractMesh | None:
    """The current mesh, or without one that of `leaves`, if it has Explicit axes."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.empty:
        return mesh if mesh.explicit_axes else None
    return next((jax.typeof(leaf).sharding.mesh for leaf in leaves if is_explicit(leaf)), None)


def auto_mesh(mesh: AbstractMesh) -> AbstractMesh:
    """`mesh` with its Explicit axes made Auto."""
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
