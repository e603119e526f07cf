"""All the Triton. Only a GPU's torch brings it, so a kernel is imported where it is called.

Outside `attention`, the kernels are fusions for which Inductor's own reach half of the memory bandwidth, and
they use no feature of one GPU architecture. A tensor that a kernel does not need is passed as None, since
Inductor would write another tensor once more for each place that it takes.
"""
