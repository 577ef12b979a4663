"""Runs a row function's jaxpr on all rows at once.

| module | job |
|---|---|
| `evaluation` | Walks a jaxpr, and finds the rule for each equation |
| `batch`, `values`, `equations` | What a rule works with: the rows, a variable for all of them, and its equation |
| `softmax`, `attention` | Recognise these in the jaxpr, since they have kernels |
| `collectives` | Reduces over the rows |
| `lookup`, `bounded`, `pairs`, `recurrence` | Help the rules to move items, and with two length axes and scans |
| `deferred_bounds`, `gradient_mask` | Keep discarded items out of the checks, and spare slots out of the gradients |
"""
