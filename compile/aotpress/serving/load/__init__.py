"""What `load` does: it finds the packages that fit a model, and patches its modules."""
