"""The error for a row function that cannot be rewritten, and what to do about one."""

from __future__ import annotations

MOST_LENGTHS = 513
WAY_OUT = (
    f"Pass max_length=, at most {MOST_LENGTHS - 1}, to have f traced once for each length. Or use jax.vmap on "
    "jragged.to_padded(x) and jragged.padding_mask(x)."
)

# Functions that cannot run on a row of symbolic length, and what does their job.
_SUBSTITUTES = {
    "choice": "jax.random.categorical or jax.random.randint, and index the row with that",
    "psum": "a sum over the axis itself. Equinox's BatchNorm does that if it is given x.T[None] in place of x",
    "squeeze": "squeeze with axis=",
}


def instead_of(function: str | None) -> str | None:
    """A sentence that says what to use in place of the function or primitive of this name, if something is known."""
    other = _SUBSTITUTES.get((function or "").lstrip("_"))
    return None if other is None else f"In its place use {other}."


class NeedsIntError(TypeError):
    """A row function fails only because the length is a symbol."""


class NoRuleError(NotImplementedError):
    """A rule gives the reason, and the interpreter adds the primitive and the user's line on the way out."""

    def __init__(self, reason: str = "there is no rule for it") -> None:
        super().__init__(reason)
        self.primitive: str | None = None
        self.line: str | None = None

    def __str__(self) -> str:
        subject = "the result of f" if self.primitive is None else f"the primitive '{self.primitive}'"
        place = f" at {self.line}" if self.line else ""
        advice = instead_of(self.primitive) or WAY_OUT
        return f"jragged.vmap: cannot map {subject}{place} over ragged rows: {self.args[0]}. {advice}"


class NeedsBoundError(NoRuleError, TypeError):
    """A rule needs a static bound on a length, which concrete rows can supply."""

    def __str__(self) -> str:
        return f"jragged.vmap: {self.args[0]}, at {self.line}. Under jit that needs max_length=, a Python int."
