"""How a mapper calls a function whose layers keep state. The mappers know no library: `_interop/flax.py` does."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple

import jax
from jax import Array


class Variable(NamedTuple):
    """A variable that a mapped function has changed.

    Attributes:
        number: Tells it from the others.
        name: What an error calls it.
        kind: A `"shared"` variable must end equal for all rows. A `"counter"` of random draws takes the greatest value
            that any row gives it. A `"mapped"` one has an entry for each row.
    """

    number: int
    name: str
    kind: Literal["shared", "counter", "mapped"]


State = dict[Variable, Any]
"""The new value of each variable that has changed."""


class Mapper(NamedTuple):
    """What a layer may need to know of the mapper that it runs under.

    Attributes:
        number: That of the row or element, or None if all items come at once.
        example_size: Gives an int for a size that may be symbolic. It is None where the function is called only once,
            and on the whole batch, so that a layer needs no example to make its parameters from.
        axis_name: The name of the axis of rows.
    """

    number: Array | None = None
    example_size: Callable[[Any], int] | None = None
    axis_name: Hashable = None


class LayerError(TypeError):
    """A layer cannot do its job under the mapper that it was given to. No further trace would help."""


class Layers:
    """The layers in one call of a mapper. This base class is for a function that has none."""

    can_repeat = True
    """False once the function has done something that a further trace would do again, to another effect."""

    def call(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], mapper: Mapper
    ) -> tuple[Any, State]:
        """`f(*args, **kwargs)` in the mapper's trace, and all that has changed in this or an earlier such call."""
        return f(*args, **kwargs), {}

    def stands_for_a_layer(self, argument: Any) -> bool:
        """Whether `call` will put a layer in the place of `argument`."""
        return False

    def before(self, variable: Variable) -> Any:
        """The value that a variable had before the call, or None if it is new."""

    def update(self, state: State) -> None:
        """Write the values for the whole batch back, in the caller's trace."""


def require_shared(op: str, item: str, is_own: State, advice: str) -> None:
    """Refuse a shared variable with a leaf that is flagged as depending on the `item`."""
    for variable, flags in is_own.items():
        if variable.kind == "shared" and any(jax.tree.leaves(flags)):
            raise LayerError(
                f"jragged.{op}: f updates {variable.name}, and would give it another value for each {item}. {advice}"
            )
