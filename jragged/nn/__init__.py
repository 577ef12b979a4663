"""Neural-network layers on packed rows."""

from jragged._pickles import name_after as _name_after
from jragged.nn._attention import attention
from jragged.nn._bags import embedding_bag
from jragged.nn._cache import KVCache

__all__ = ["KVCache", "attention", "embedding_bag"]

_name_after(__name__, [KVCache, attention, embedding_bag])
