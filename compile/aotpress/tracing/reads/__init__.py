"""The state that a `forward` read, and the checks that it is still in place."""
