"""Overrides for the functions of JAX that cannot be traced on a row. Importing a file registers its own."""

from jragged._vmap.overrides import along, new_lengths  # noqa: F401
from jragged._vmap.overrides.registry import standing_in as standing_in
from jragged._vmap.tracing import indexing  # noqa: F401
