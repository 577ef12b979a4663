"""Files, and batches of fixed shape from files or memory."""
