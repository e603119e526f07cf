"""A call of a module and its result, taken apart into tensors and everything else."""
