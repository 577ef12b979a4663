"""The error for a row function that cannot be rewritten."""

from __future__ import annotations

WAY_OUT = "To run it on padded rows instead, use jax.vmap on jragged.to_padded(x) and jragged.padding_mask(x)."


class NoRuleError(NotImplementedError):
    """A rule gives the reason, and the interpreter adds the primitive and the user's line on the way out."""

    def __init__(self, reason: str = "there is no rule for it") -> None:
        super().__init__(reason)
        self.primitive: str | None = None
        self.line: str | None = None

    def __str__(self) -> str:
        subject = "the result of f" if self.primitive is None else f"the primitive '{self.primitive}'"
        place = f" at {self.line}" if self.line else ""
        return f"jragged.vmap: cannot map {subject}{place} over ragged rows: {self.args[0]}. {WAY_OUT}"
