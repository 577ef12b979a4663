"""Attention and its derivatives in pure JAX.

`in_tiles.py` defines them for rows of any length. `in_whole_rows.py` is the form for accelerators when the rows have a
bound, and `scoring.py` holds what both do with one tile of queries and one of keys.
"""
