"""Imports what builds need while the maintainer is still choosing.

That takes ten seconds and more. After the click it would slow every tab and age the ZeroGPU token, and in a
worker it would cost quota.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module

from ..config import Config
from ..core.collector import freeze_once


class Preloader:
    def __init__(self, configs: Iterable[Config]) -> None:
        self._pipelines = {config.pipeline for config in configs if config.pipeline}
        self._lock = threading.Lock()
        """Two threads that import these libraries at once find them half made."""
        self._asked = False

    def load_soon(self) -> None:
        if not self._asked:
            self._asked = True
            threading.Thread(target=self.load, daemon=True).start()

    def load(self) -> None:
        with self._lock, suppress(Exception):  # the build that needs a broken library says so
            import_module("..building.run_build", __package__)
            for name in self._pipelines:
                getattr(import_module("diffusers"), name, None)
            freeze_once()
