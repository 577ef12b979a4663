"""Ops that join arrays, add or remove axes, or give dense results."""
