"""Attention in a graph: the choice of kernel, and the 8-bit kernel with its reference."""
