"""Kernels that move items or whole rows."""
