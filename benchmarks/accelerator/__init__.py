"""Counts what XLA's GPU compiler makes of each op, with no GPU. Nothing here runs on one, or is a time."""
