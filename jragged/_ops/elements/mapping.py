"""A user's function of one element, mapped over all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from jragged._array import Ragged, is_ragged, levels
from jragged._array.structure import require_alike
from jragged._dispatch import layers
from jragged._dispatch.broadcast import nest, share_rows, spread_like
from jragged._dispatch.closures import call_guarded, fill_spares, run_once
from jragged._dispatch.stacks import map_stack
from jragged._ops.arguments import as_operand


def map_elements(f: Callable[..., Any], /, *xs: Ragged | ArrayLike) -> Any:
    """Apply `f` to each element: `[[f(a, b) for a, b in zip(r, s)] for r, s in zip(x, y)]`.

    An element is what the innermost ragged axis holds: a scalar, an array of the item axes, or a record's dict.

    Args:
        f: Plain JAX code for one element of each of `xs`. It may close over parameters. A dict result becomes a
            record, and a tuple a tuple of `Ragged`.
        xs: Arrays with the same row lengths. A scalar, an array with an entry for each row, or a `Ragged` with fewer
            ragged axes is given to all the elements that it covers.

    Examples:
        >>> x = jrg.asarray([[-1.0, 2.0], [3.0]])
        >>> jrg.map_elements(jax.nn.relu, x).tolist()
        [[0.0, 2.0], [3.0]]
    """
    op = "map_elements"
    given = [as_operand(op, x) for x in xs]
    rank = max((len(levels(x)) for x in given if is_ragged(x)), default=0)
    deepest = [i for i, x in enumerate(given) if is_ragged(x) and len(levels(x)) == rank]
    require_alike(op, f, [given[i] for i in deepest] or given)
    f = layers.watched(op, "element", f)

    def member(*xs: Any) -> Any:
        offsets, buffers = share_rows(op, [spread_like(op, xs[deepest[0]], x, rank, "an operand") for x in xs], rank)
        count = offsets[-1][-1]
        buffers = jax.tree.map(lambda buffer: fill_spares(buffer, count), buffers)
        tree = call_guarded(jax.vmap(f), count, *buffers)
        return jax.tree.map(lambda values: nest(offsets, values), tree, is_leaf=lambda node: isinstance(node, dict))

    return run_once(op, lambda *xs: map_stack(op, member, *xs), *given)
