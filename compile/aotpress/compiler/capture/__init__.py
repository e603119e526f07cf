"""Which modules are compiled, the calls that they get, and which of those share a graph."""
