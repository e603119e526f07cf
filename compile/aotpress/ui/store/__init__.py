"""What the page knows of the store."""
