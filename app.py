"""The Space's entry point."""

import sys
from pathlib import Path

import spaces  # noqa: F401  ZeroGPU has to patch torch before anything else uses it.

# A Space installs requirements.txt, but never its own repository.
sys.path.insert(0, str(Path(__file__).parent / "compile"))

from aotpress.ui import create_page, launch

demo = create_page()

if __name__ == "__main__":
    launch(demo)
