"""The web page."""

import spaces  # noqa: F401  ZeroGPU has to patch torch before anything else uses it.

from .web.page import create_page, launch

__all__ = ["create_page", "launch"]
