"""Lets the layers of Flax keep their state under jragged's transformations."""

from jragged._dispatch.layers import call_in_new_trace

__all__ = ["call_in_new_trace"]
