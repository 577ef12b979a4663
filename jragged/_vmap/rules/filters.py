"""`row[mask]`, in the form that the fuser knows. `tracing/indexing.py` binds these primitives."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K
from jragged._array.structure import equal_offsets
from jragged._core.keys import moved
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import Lengthened, rule
from jragged._vmap.interpreter.values import Value, fully_stored, slots_of, stored


def _in_rows(batch: Batch, flags: Value) -> tuple[Array, Array]:
    """The flags of all rows end to end, and their offsets."""
    flags = fully_stored(batch, flags)
    if flags.axes:
        offsets = slots_of(batch, flags).offsets
        return K.zero_spares(jnp.squeeze(flags.data, 1), offsets[-1]), offsets
    data = flags.data if batch.kept is None else K.keep(batch.kept, flags.data)
    return data.ravel(), equal_offsets(batch.nrows, flags.shape[0])


@rule("jragged_filter")
def _filter(batch: Batch, eqn: Equation, flags: Value) -> Lengthened:
    mask, offsets = _in_rows(batch, flags)
    positions = K.compress(K.positions(offsets, len(mask)), mask)
    batch = batch.with_filter(eqn.params["size"], flags.shape[0], K.ranks(mask, offsets), len(mask))
    return Lengthened(batch, Value(positions[:, None], eqn.shape, True, (0,)))


@rule("jragged_chosen")
def _chosen(batch: Batch, eqn: Equation, x: Value, flags: Value, positions: Value) -> Value:
    mask, _ = _in_rows(batch, flags)
    return Value(moved(lambda a: K.compress(a, mask), stored(batch, x, 0).data), eqn.shape, True, (0,))
