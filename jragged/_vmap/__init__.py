"""`jragged.vmap`: traces a function of one row with a symbolic length, and runs its jaxpr on all rows at once.

| part | job |
|---|---|
| `api`, `calling`, `arguments` | The options, a call and its rows of rows, and the mapped arrays |
| `mapping` | Traces `f` and runs it, or leaves it to `by_length`, which traces it for each length |
| `staging`, `namesakes/` | Make lengths that depend on the data, and stand in for functions that need an int |
| `flat` | `jragged.map_flat`, which runs the same rules on all items as one row |
| `tracing/` | Makes a jaxpr for each region of lengths in which the function does one thing |
| `program`, `results` | Give each jaxpr its rows, and merge what they return |
| `interpreter` | Walks a jaxpr. `batch`, `values`, `steps` and `sizes` are what it works with |
| `patterns/` | Recognises softmax and attention, which have kernels |
| `rules/` | Says what each primitive does to a `Value`, with the help of `lookup`, `pairs` and `recurrence` |
"""

from jragged._vmap import rules  # noqa: F401
from jragged._vmap.api import vmap
from jragged._vmap.flat import map_flat

__all__ = ["map_flat", "vmap"]
