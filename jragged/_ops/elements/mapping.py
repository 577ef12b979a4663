"""A user's function of one element, mapped over all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from jragged._ragged import Ragged, layers, levels
from jragged._ragged.broadcast import nest, share_rows
from jragged._ragged.closures import call_guarded, fill_spares, run_once
from jragged._ragged.structure import map_stack, require_alike


def map_elements(f: Callable[..., Any], /, *xs: Ragged) -> Any:
    """Apply `f` to each element: `[[f(a, b) for a, b in zip(r, s)] for r, s in zip(x, y)]`.

    An element is what the innermost ragged axis holds: a scalar, an array of the item axes, or a record's dict.

    Args:
        f: Plain JAX code for one element of each of `xs`. It may close over parameters. A dict result becomes a
            record, and a tuple a tuple of `Ragged`.
        xs: Arrays with the same row lengths.

    Examples:
        >>> x = jrg.asarray([[-1.0, 2.0], [3.0]])
        >>> jrg.map_elements(jax.nn.relu, x).tolist()
        [[0.0, 2.0], [3.0]]
    """
    op = "map_elements"
    require_alike(op, f, xs)
    f = layers.watched(op, "element", f)

    def member(*xs: Ragged) -> Any:
        offsets, buffers = share_rows(op, xs, len(levels(xs[0])))
        count = offsets[-1][-1]
        buffers = jax.tree.map(lambda buffer: fill_spares(buffer, count), buffers)
        tree = call_guarded(jax.vmap(f), count, *buffers)
        return jax.tree.map(lambda values: nest(offsets, values), tree, is_leaf=lambda node: isinstance(node, dict))

    return run_once(op, lambda *xs: map_stack(op, member, *xs), *xs)
