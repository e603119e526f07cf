"""Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@contextmanager
def without_collections() -> Iterator[None]:
    """A trace would take a collection's callbacks for the model's code, and a full one takes 0.3 s."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def collect_once() -> None:
    """After imports and a model's loading, a full collection is due. A first call would set it off."""
    gc.collect()


@cache
def freeze_once() -> None:
    """Leaves all that exists now out of later collections. With the libraries, one would take a second."""
    gc.freeze()


@contextmanager
def frozen() -> Iterator[None]:
    """The same for a while, unless that has been done for good: Python can only unfreeze everything."""
    if freeze_once.cache_info().currsize:
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
