"""The gate, and the figures of a graph that has passed it."""
