"""How a `Ragged` prints."""

from __future__ import annotations

from jragged._ragged import Ragged


def text(x: Ragged) -> str:
    """The `repr`."""
    return f"Ragged(offsets={x.offsets!r}, values={x.values!r})"
