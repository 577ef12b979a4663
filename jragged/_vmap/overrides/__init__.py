"""Overrides for the functions of JAX that fail on a row before any tracer can see them. `registry` tells how."""
