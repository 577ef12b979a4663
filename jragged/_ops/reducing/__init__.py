"""Ops that remove axes by combining elements."""
