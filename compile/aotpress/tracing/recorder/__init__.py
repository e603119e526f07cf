"""Follows the Python code of a `forward`: logs what it reads, and stops it before it does anything else."""
