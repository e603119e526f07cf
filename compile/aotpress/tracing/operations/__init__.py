"""Fake tensors, and the record of the operations that a `forward` makes on them."""
