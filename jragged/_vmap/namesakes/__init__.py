"""Stand-ins for functions of JAX that cannot be traced on a row. Importing a file registers its own."""

from jragged._vmap.namesakes import along, indexing, new_lengths  # noqa: F401
from jragged._vmap.namesakes.registry import standing_in as standing_in
