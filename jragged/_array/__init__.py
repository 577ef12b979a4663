"""The `Ragged` class, with its structure, capacity, validity and pickling."""

from jragged._array.ragged import Axis, Capacity, Fill, Ragged, Values, is_ragged, levels, slot_count, stack_ndim, wrap

__all__ = ["Axis", "Capacity", "Fill", "Ragged", "Values", "is_ragged", "levels", "slot_count", "stack_ndim", "wrap"]
