"""Failures that compiled code could not raise. Each is logged at once, and raised by the next eager call."""

from __future__ import annotations

import logging

import numpy as np

from jragged._checks import failures

_waiting: list[Exception] = []
"""The first failure since one was last raised. A loop may repeat it in every step, so later ones are dropped."""


def defer(record: np.ndarray) -> np.ndarray:
    """Keep the failure in `record`, and give that back. A running program calls this, from a thread of its own."""
    if not _waiting:
        error = failures.exception(record)
        _waiting.append(error)
        logging.getLogger("jragged").error("A check failed in compiled code, whose results are poisoned: %s", error)
    return record


def take() -> Exception | None:
    """The failure that waits, if one does. It then waits no longer."""
    waiting = _waiting[:1]
    _waiting.clear()
    return waiting[0] if waiting else None


def raise_if_any() -> None:
    """Raise the failure that waits."""
    if _waiting and (error := take()) is not None:
        error.add_note("This check failed earlier, in compiled code that could not raise. See jragged.checked.")
        raise error
