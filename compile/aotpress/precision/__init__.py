"""What a package computes in. Importing the plan and the three registries does not import torch."""
