"""Times one denoising step of a config's model: eager, its peers, and aotpress."""

from .contenders import DEFAULT, NAMES
from .run import Figure, bench

__all__ = ["DEFAULT", "NAMES", "Figure", "bench"]
