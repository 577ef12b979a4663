"""Options, dtypes, placement, the evaluator of jaxprs, and what we assume about JAX."""
