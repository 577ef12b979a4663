"""The functions that a pickled `Ragged` names. Stored pickles hold this module's name, so it must stay."""

from jragged._array.pickling import with_spares
from jragged._array.ragged import wrap

__all__ = ["with_spares", "wrap"]
