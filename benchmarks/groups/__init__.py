"""The groups of `python -m benchmarks`. Each gives its `cells`."""
