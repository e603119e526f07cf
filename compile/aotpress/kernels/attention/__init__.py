"""8-bit attention: the kernels, and the reference that defines what they compute."""
