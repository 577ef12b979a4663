"""Keeps pickles loading when functions move between files.

A model that holds `jragged.softmax` is pickled with the name of that function's module.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from jragged._checks import failures

# The modules under `jragged._ops` that version 0.1.0 wrote into pickles, and that are gone.
_OPS = (
    "buffers", "build", "combine", "compare", "concatenate", "elementwise", "fill", "filter", "leave", "mapping",
    "order", "records", "reduce", "reshape", "running", "slicing", "take", "take_along",
)  # fmt: skip


def name_after(module: str, public: Iterable[Any]) -> None:
    """Make new pickles name these functions and classes by the public `module`, and not by their file."""
    for value in public:
        value.__module__ = module


def keep_loading(public: Mapping[str, Any]) -> None:
    """Make new pickles name the `public` functions as `jragged.<name>`, and let older ones find them."""
    name_after("jragged", filter(inspect.isfunction, public.values()))
    for name in (*(f"_ops.{name}" for name in _OPS), "_ragged.array", "_vmap.api"):
        module = types.ModuleType(f"jragged.{name}")
        vars(module).update(public)
        sys.modules[module.__name__] = module
    sys.modules["jragged._core.failures"] = failures  # A pickled `CheckResult` names its messages' class there.
