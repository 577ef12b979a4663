"""Finds fusions of segment kernels and elementwise work in a jaxpr, and compiles each to one loop for the CPU.

| file | job |
|---|---|
| `program.py` | Traces a function, and runs it with its fusions replaced |
| `flatten.py` | Inlines calls, and merges equations that are equal |
| `filters.py` | Turns reductions of filtered rows into masked reductions |
| `products.py` | Finds the Cartesian products that need no buffer |
| `associative.py` | Gives `associative_scan` a form that a loop can do |
| `offsets.py` | Finds which arrays of offsets are the same rows |
| `partition.py` | Decides which equations make a fusion |
| `causes.py` | Says why an equation is in none, for `explain=True` |
| `fusion.py` | One fusion: its definition, its derivatives and its loop |
| `graph.py` | The loop's language: scalars of one row |
| `dense.py`, `functions.py`, `segments.py` | Turn primitives, elementwise work and kernels into that language |
| `elementary.py` | `exp`, `log`, `sin` and their kin, in that language |
| `conversions.py` | Changes of dtype, and the rounding of those that it holds wider |
| `along.py` | A second form of the loop, for long rows |
| `assembly.py`, `instructions.py`, `machine.py` | Write it as LLVM's assembly, and compile that |
"""

from jragged._fuse.associative import scan_in_a_loop as scan_in_a_loop
from jragged._fuse.dense import NARROW as NARROW, has_rule as has_rule
from jragged._fuse.program import is_available as is_available, is_tracing as is_tracing, run as run
from jragged._fuse.segments import is_small_function as is_small_function
