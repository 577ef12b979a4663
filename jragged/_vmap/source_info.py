"""Whose code a Python frame runs: it decides how a length answers, and which line an error names."""

from __future__ import annotations

import functools
import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from jragged._core.jax_internals import tracing as jax_tracing

Origin = Literal["jax", "jragged", "library", "python", "user"]

_JRAGGED = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep


class Spot(NamedTuple):
    """One instruction of one call."""

    frame: FrameType
    instruction: int


@functools.lru_cache(maxsize=1024)
def origin(filename: str) -> Origin:
    """Whose file this is."""
    if filename.startswith(jax_tracing.JAX_FOLDER):
        return "jax"
    if filename.startswith(_JRAGGED):
        return "jragged"
    if {"site-packages", "dist-packages"}.intersection(filename.split(os.sep)):
        return "library"
    return "python" if filename.startswith((_PYTHON, "<frozen")) else "user"


def is_go_between(frame: FrameType) -> bool:
    """Whether the frame only works for its caller, as the standard library and a dataclass's own methods do."""
    code = frame.f_code
    if code.co_filename == "<string>":
        return code.co_name in ("__eq__", "__hash__")
    return origin(code.co_filename) == "python"


def spots(frame: FrameType | None) -> Iterator[Spot]:
    """Where `frame` is, and where each of its callers is."""
    while frame is not None:
        yield Spot(frame, frame.f_lasti)
        frame = frame.f_back


def spot_outside_jax(frame: FrameType) -> Spot:
    """The call into JAX that led to `frame`."""
    return next(spot for spot in spots(frame) if origin(spot.frame.f_code.co_filename) not in ("jax", "python"))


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
