"""Ops that choose or update rows and items."""
