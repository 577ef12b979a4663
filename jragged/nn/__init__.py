"""Neural-network layers on packed rows."""

from jragged._pickles import name_after as _name_after
from jragged.nn._activations import gelu, one_hot, relu, sigmoid, silu, softplus
from jragged.nn._attention import attention
from jragged.nn._bags import embedding_bag
from jragged.nn._cache import KVCache

__all__ = ["KVCache", "attention", "embedding_bag", "gelu", "one_hot", "relu", "sigmoid", "silu", "softplus"]

_name_after(__name__, [globals()[name] for name in __all__])
