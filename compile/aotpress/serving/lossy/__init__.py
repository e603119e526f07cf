"""Applies a tuned plan to the requests of a pipeline: sparse attention and the step cache."""
