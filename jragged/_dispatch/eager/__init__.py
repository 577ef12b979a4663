"""Runs an eager op on a CPU without compiling it.

The op is traced once, with symbols for its sizes. Its jaxpr is then run by NumPy and by direct calls of the native
kernels, whatever the sizes are. No op knows of this, and one that cannot be run so is compiled instead.
"""

from jragged._dispatch.eager.calls import Size as Size, plain as plain, run as run, sizes_in as sizes_in
