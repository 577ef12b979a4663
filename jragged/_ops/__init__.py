"""Layer 4: the op families, written in terms of the kernels."""
