"""Lets compiled code on a CPU hand a failure to Python, with no library of ours and no host callback.

JAX keeps a program that has a callback out of its persistent cache. If such a program fails, JAX also raises the error
again from `jax.effects_barrier`, and at exit. A handler of XLA's foreign function interface has neither fault. That
interface is a stable C ABI, so `ctypes` can make one. The structures here are the leading fields of those in jaxlib's
`xla/ffi/api/c_api.h`.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import jax
import numpy as np

from jragged._checks import deferred, failures

_HEADER = [("struct_size", c_size_t), ("extension_start", c_void_p)]
_VERSION = 0, 3
_METADATA = 1
_INVALID_ARGUMENT = 3


def _structure(*fields: tuple[str, Any]) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


_Version = _structure(*_HEADER, ("major", c_int), ("minor", c_int))
_Metadata = _structure(("struct_size", c_size_t), ("version", _Version))
_Extension = _structure(
    ("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata))
)
_NewError = _structure(*_HEADER, ("message", c_char_p), ("code", c_int))
_Api = _structure(
    *_HEADER,
    ("version", _Version),
    ("internal", c_void_p),
    ("create_error", ctypes.CFUNCTYPE(c_void_p, POINTER(_NewError))),
)
_Buffer = _structure(*_HEADER, ("dtype", c_int), ("record", POINTER(c_int32 * failures.RECORD)))
_Buffers = _structure(*_HEADER, ("size", c_int64), ("types", c_void_p), ("buffers", POINTER(POINTER(_Buffer))))
_Frame = _structure(
    ("struct_size", c_size_t),
    ("extension", POINTER(_Extension)),
    ("api", POINTER(_Api)),
    ("context", c_void_p),
    ("stage", c_int),
    ("operands", _Buffers),
    ("results", _Buffers),
)


def _handler(react: Callable[[np.ndarray], str | None]) -> Any:
    """A handler that passes its one record through. `react` gets it, and gives the text of an error or None."""

    def handle(pointer: Any) -> int | None:
        frame = pointer.contents
        if frame.extension and frame.extension.contents.type == _METADATA:
            # XLA asks once, at registration, which version of the interface the handler was written for.
            frame.extension.contents.metadata.contents.version = _Version(ctypes.sizeof(_Version), None, *_VERSION)
            return None
        record = frame.operands.buffers[0].contents.record.contents
        frame.results.buffers[0].contents.record[0] = record
        text = react(np.array(record, np.int32))
        if text is None:
            return None
        return frame.api.contents.create_error(
            _NewError(ctypes.sizeof(_NewError), None, text.encode(), _INVALID_ARGUMENT)
        )

    return ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))(handle)


def _raise(record: np.ndarray) -> str:
    error = failures.exception(record)
    return f"{type(error).__name__}: {error}"


def _defer(record: np.ndarray) -> None:
    deferred.defer(record)


RAISE = "jragged_raise_record"
DEFER = "jragged_defer_record"
_HANDLERS = {RAISE: _handler(_raise), DEFER: _handler(_defer)}


@functools.cache
def registered(target: str) -> str:
    """`target`, once XLA knows it."""
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(_HANDLERS[target]), platform="cpu")
    return target
