"""Runs of builds and of Jobs, and their records."""
