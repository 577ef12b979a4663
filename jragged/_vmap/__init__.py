"""`jragged.vmap`: traces a function of one row with a symbolic length, and runs its jaxpr on all rows at once.

`tracing` makes the jaxpr, `interpreter` walks it, and `rules` says what each primitive does to a `Value`.
"""

from jragged._vmap import rules  # noqa: F401
from jragged._vmap.api import vmap

__all__ = ["vmap"]
