"""How a config becomes a live model with example runs."""
