"""Times what a visitor of a Space waits for, through the real packing and worker of `spaces`."""
