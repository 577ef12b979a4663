"""Segment kernels for NVIDIA GPUs, written in Python and made into PTX by llvmlite.

| file | job |
|---|---|
| `program.py` | Writes one thread's program as LLVM's assembly |
| `launch.py` | Makes that into PTX, and has XLA launch it |
| `tiles.py` | Gives each block an equal share of the rows and items, and combines items within it |
| `general.py` | The two general kernels, `fold` and `scan`, which carry rows from block to block |
| `kernels.py` | Each kernel of the table, as what it reads, combines and writes |
| `table.py` | Which calls they take |

Nothing here uses atomics or waits for another block, so every sum has a fixed order. `tests/tuned/emulator.py` runs the
same assembly on a CPU.
"""
