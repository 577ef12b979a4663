"""The three mappers: of one element, of one row, and of all items at once."""

from jragged._ops.elements.mapping import map_elements
from jragged._vmap import map_flat, vmap

__all__ = ["map_elements", "map_flat", "vmap"]
