"""The sizes and strides that a graph serves."""
