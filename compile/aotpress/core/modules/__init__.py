"""A model's modules: their paths, their structure, their tensors and their `forward`."""
