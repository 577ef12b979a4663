"""The kernels in pure JAX: their definition, and what runs on GPU and TPU."""
