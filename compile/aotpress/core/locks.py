"""Locks that a forked child never finds held."""

from __future__ import annotations

import os
import threading


def process_lock() -> threading.Lock:
    """A fork waits until it is free, so what it protects is whole in the child. It is never collected."""
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


empty_weights = process_lock()
"""Held while modules are made without weights, for which accelerate and peft patch `nn.Module` itself."""
