"""`jragged.vmap`: traces a function of one row with a symbolic length, and runs its jaxpr on all rows at once.

| part | job |
|---|---|
| `calling`, `arguments`, `state` | A call and its rows of rows, its mapped arrays, and its layers' variables |
| `mapping` | Traces `f`, and chooses how to run it |
| `tracing/` | Makes a jaxpr for each region of lengths in which the function does one thing |
| `overrides/` | Take the place of the few functions of JAX that no tracer can see |
| `program`, `results` | Give each jaxpr its rows, and merge what they return |
| `by_length` | Runs the jaxprs of a function that had to be traced for each length |
| `interpreter/` | Walks a jaxpr |
| `rules/` | Say what each primitive does to a `Value` |
| `flat` | `jragged.map_flat`, which runs the same rules on all items as one row |
| `expressions`, `sizes` | Arithmetic on symbolic sizes |
| `assumptions` | Tests at first use that this JAX behaves as all of that assumes |
"""

from jragged._vmap import rules as rules
from jragged._vmap.arguments import mapped_flags
from jragged._vmap.assumptions import self_test
from jragged._vmap.calling import MappedCall, vmap
from jragged._vmap.flat import map_flat
from jragged._vmap.mapping import Options
from jragged._vmap.overrides import along as along, new_lengths as new_lengths, others as others

__all__ = ["MappedCall", "Options", "map_flat", "mapped_flags", "self_test", "vmap"]
