"""The compiler's steps: capture calls, export and compile a graph for each kind, and verify it."""
