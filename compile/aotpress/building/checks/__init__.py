"""What is checked before a build takes any time or money."""
