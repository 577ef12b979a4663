"""Runs of equations that are recognised as one operation, for which there is a kernel.

A pattern only ever adds a faster way. What is not recognised takes the general rules.
"""
