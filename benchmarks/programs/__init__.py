"""The users' programs that the groups `fusion` and `models` time."""
