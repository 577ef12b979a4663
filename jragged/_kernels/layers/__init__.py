"""Kernels behind the layers of `jragged.nn`."""
