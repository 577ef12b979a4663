"""`python -m benchmarks --device`: checks jragged on JAX's default device, and times it beside its peers there."""
