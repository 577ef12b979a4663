"""Lets `jax.export` serialize functions that take or return a `Ragged`."""

import jax.export

from jragged._ragged import Ragged

# Serialized functions hold this name, so it must never change.
jax.export.register_pytree_node_serialization(
    Ragged, serialized_name="jragged.Ragged", serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: None
)
