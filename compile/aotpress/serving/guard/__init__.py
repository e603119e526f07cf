"""What a patched module does on each call."""
