"""The rules, a file for each group of primitives. Importing a file registers its rules."""

from jragged._vmap.rules import (  # noqa: F401
    calls,
    control,
    elementwise,
    filters,
    indexing,
    linalg,
    matmul,
    others,
    random,
    ranking,
    reductions,
    running,
    shapes,
    slicing,
    windows,
)
