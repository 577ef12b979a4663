"""Tells which kernels the tuned set really ran, so that no result of the XLA kernels passes for one of its own."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import re
from collections.abc import Iterator

import jragged as jrg


@contextlib.contextmanager
def on_tuned_kernels() -> Iterator[list[str]]:
    """What is compiled inside the block runs on the tuned set. Afterwards the list says where that fell back."""
    logger = logging.getLogger("jragged")
    handler = logging.handlers.BufferingHandler(10**6)
    notes: list[str] = []
    logger.addHandler(handler)
    try:
        with jrg.options(kernels="tuned", explain=True):
            yield notes
    finally:
        logger.removeHandler(handler)
    text = "\n".join(record.getMessage() for record in handler.buffer)
    declined = dict(re.findall(r"^(\w+)\(.* not the tuned kernel: (.*)\.$", text, re.MULTILINE))
    for reason in dict.fromkeys(declined.values()):
        kernels = ", ".join(kernel for kernel in declined if declined[kernel] == reason)
        notes.append(f"tuned fell back to xla for {kernels}: {reason}")
    if not declined and "runs the tuned kernel" not in text:
        notes.append("tuned fell back: it has no kernel for this on this device")
