"""Ops that make a `Ragged` from values, buffers, lengths or fields."""
