"""Kernels that work along each row: folds, scans, sorts and their relatives."""
