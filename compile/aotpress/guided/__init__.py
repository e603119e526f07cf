"""CLIP-guided diffusion: the model that aotpress brings itself, since no library has it."""
