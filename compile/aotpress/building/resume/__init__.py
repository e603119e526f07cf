"""What a GPU call leaves for the next one, beside the graphs in their cache."""
