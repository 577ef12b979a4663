"""Layer 1: options, run-time checks, placement and dtypes."""
