"""Keeps pickles loading when functions move between files.

A model that holds `jragged.softmax` is pickled with the name of that function's module.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Mapping
from typing import Any

# The modules under `jragged._ops` that version 0.1.0 wrote into pickles.
_RELEASED = (
    "buffers", "build", "combine", "compare", "concatenate", "elementwise", "fill", "filter", "leave", "mapping",
    "order", "records", "reduce", "reshape", "running", "slicing", "take", "take_along",
)  # fmt: skip


def keep_loading(public: Mapping[str, Any]) -> None:
    """Make new pickles name the `public` functions as `jragged.<name>`, and let older ones find them."""
    for function in filter(inspect.isfunction, public.values()):
        function.__module__ = "jragged"
    for name in _RELEASED:
        module = types.ModuleType(f"jragged._ops.{name}")
        vars(module).update(public)
        sys.modules[module.__name__] = module
