"""Ops on one element or item at a time."""
