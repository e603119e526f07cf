"""What a package computes in: the registries of schemes, attention backends and precisions."""
