"""The class, and what all ops share: structure, capacity, broadcasting and eager dispatch."""

from jragged._ragged.array import Axis, Capacity, Fill, Ragged, Values, is_ragged, levels, slot_count, stack_ndim, wrap
from jragged._ragged.pickling import with_spares as with_spares

__all__ = ["Axis", "Capacity", "Fill", "Ragged", "Values", "is_ragged", "levels", "slot_count", "stack_ndim", "wrap"]
