"""How an op is called: broadcasting, sizing, stacks, compiled calls, and eager calls that compile nothing."""
