"""The error for a row function that cannot be rewritten, and what to do about one."""

from __future__ import annotations

WAY_OUT = "To run it on padded rows instead, use jax.vmap on jragged.to_padded(x) and jragged.padding_mask(x)."

# Functions that cannot run on a row of symbolic length, and what does their job.
_SUBSTITUTES = {
    "unique": "jragged.unique, on the whole array",
    "associative_scan": "jragged.associative_scan, on the whole array",
    "permutation": "jragged.random.permutation, on the whole array",
    "dot_product_attention": "jragged.nn.attention, on the whole arrays",
    "convolve": "lax.conv_general_dilated",
    "correlate": "lax.conv_general_dilated",
    "polyfit": "jnp.linalg.solve(a.T @ a, a.T @ y), with a = jnp.vander(x, degree + 1)",
    "lstsq": "jnp.linalg.solve(a.T @ a, a.T @ b)",
    "searchsorted": "(a < v[..., None]).sum(-1)",
    "choice": "jax.random.categorical or jax.random.randint, and index the row with that",
    "psum": "a sum over the axis itself. Equinox's BatchNorm does that if it is given x.T[None] in place of x",
    "squeeze": "squeeze with axis=",
}


def instead_of(function: str | None) -> str | None:
    """A sentence that says what to use in place of the function or primitive of this name, if something is known."""
    other = _SUBSTITUTES.get((function or "").lstrip("_"))
    return None if other is None else f"In its place use {other}."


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
