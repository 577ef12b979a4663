"""Chooses the line that an error names. Nothing here decides what a function means."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from types import CodeType
from typing import Literal

from jax.extend import source_info_util

from jragged._core.jax_internals import tracing as jax_tracing

Origin = Literal["jax", "jragged", "library", "python", "user"]

_JRAGGED = os.path.dirname(os.path.dirname(__file__)) + os.sep
# An error names the line that calls one of these. Any other installed package may well be the user's own.
_LIBRARIES = ("flax", "equinox", "optax", "haiku", "chex", "einops", "jaxtyping", "numpy", "scipy", "jaxlib")
_PYTHON = sysconfig.get_path("stdlib") + os.sep

# The frames of our tracers lie between the user's line and each equation that it makes.
source_info_util.register_exclusion(os.path.dirname(__file__))
source_info_util.register_exclusion(jax_tracing.__file__)


@functools.lru_cache(maxsize=1024)
def origin(filename: str) -> Origin:
    """Whose file this is."""
    if filename.startswith(jax_tracing.JAX_FOLDER):
        return "jax"
    if filename.startswith(_JRAGGED):
        return "jragged"
    if found := re.search(r"(?:site|dist)-packages[/\\](\w+)", filename):
        return "library" if found[1] in _LIBRARIES else "user"
    return "python" if filename.startswith((_PYTHON, "<frozen")) else "user"


def line_of(code: CodeType, number: int) -> str:
    """A line for an error message: its file, its number, and its text if that can be read."""
    text = linecache.getline(code.co_filename, number).strip()
    return f"{code.co_filename}:{number}" + (f" (`{text}`)" if text else "")


def users_line(stack: Iterable[tuple[CodeType, int]]) -> str | None:
    """The line to blame in a stack that begins with its innermost frame: the user's, or failing that a library's."""
    stack = list(stack)
    for wanted in ("user", "library"):
        for code, number in stack:
            if origin(code.co_filename) == wanted:
                return line_of(code, number)
    return None


def current_line() -> str | None:
    """That line, for the stack of the caller."""
    return users_line((frame.f_code, number) for frame, number in traceback.walk_stack(None))
