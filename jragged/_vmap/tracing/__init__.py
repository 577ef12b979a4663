"""Traces a row function, once for each region of lengths in which it does one thing.

Take this function:

    def f(row):
        return row / row.sum() if row.shape[0] > 1 else row

It is first traced for all rows, with a `Length` for `row.shape[0]`. Some rows are longer than 1 and some are not, so
the comparison has no one answer, and it stops the trace. The rows are then split into regions that do have one, here
`n >= 2`, `n == 1` and `n == 0`, and `f` is traced again for each. Every trace becomes a `Case`. When the program runs,
each row is computed by the case that it belongs to. Most functions ask nothing about the length, and have one case.

| module | job |
|---|---|
| `regions` | What is known about the lengths in a region, and how a question splits it |
| `lengths` | The object that `f` gets for a length |
| `tracer`, `indexing` | The object that `f` gets for an array, and what indexing it means |
| `sites` | Work that must be done outside the trace, for all rows at once |
| `attempts` | Traces `f` for one region |
| `search` | Splits regions until `f` traces in each, or is seen to fail there |
| `cases` | Puts the traces together, and finds the one type that their results take |
| `refusals` | Says why `f` cannot be traced |
"""
