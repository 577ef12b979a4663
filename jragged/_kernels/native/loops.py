"""Keeps the machine code of each generated loop for as long as a program can call it, and no longer.

A program names its loops, and holds no address, so that it can be cached on disk. Two things keep a loop alive. From
its lowering on, the program holds a `Lease`. And each executable that XLA has loaded is counted by the C++ library,
since JAX may let go of the lowering while the executable is still cached, or even running. A loop with neither is
freed once enough newer ones have been compiled.
"""

from __future__ import annotations

import collections
import ctypes
import threading
import weakref

from jragged._kernels.fused import Code, Loop
from jragged._kernels.native import library

_RECENT = 16  # This many are kept in any case. A function that is traced at another capacity has the same loop.


class Lease:
    """Its loop is not freed while this object lives."""


_lock = threading.Lock()
_compiled: collections.OrderedDict[str, Code] = collections.OrderedDict()  # The last to be asked for is last.
_leases: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()


def lease(loop: Loop) -> Lease:
    """Compile `loop` and give it to the library, unless that has it already."""
    runtime = library.load()
    assert runtime is not None
    with _lock:
        held = _leases.setdefault(loop.name, Lease())
        if loop.name not in _compiled:
            code = loop.compile(library.instruction_set() or "")
            _compiled[loop.name] = code
            for form in range(loop.forms):
                runtime.jragged_add_loop(loop.name.encode(), form, ctypes.c_void_p(code.address(form)))
        _compiled.move_to_end(loop.name)
        for name in list(_compiled)[:-_RECENT]:
            if name not in _leases and runtime.jragged_drop_loop(name.encode()):
                del _compiled[name]
    return held
