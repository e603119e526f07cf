"""Times a VAE's decoder that runs eager, for which no build has a timing."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...core.modules.forward import is_traced
from ...core.timing import clock
from ..guard.guard import guard_of


@contextmanager
def decoder_timed(pipe: Any) -> Iterator[list[float]]:
    """The list gets the seconds of each call that this thread makes."""
    decoder = getattr(getattr(pipe, "vae", None), "decoder", None)
    thread, starts, seconds = threading.get_ident(), list[float](), list[float]()

    def is_ours() -> bool:
        return not is_traced() and threading.get_ident() == thread

    def start(*_: object) -> None:
        if is_ours():
            starts.append(clock())

    def stop(*_: object) -> None:
        if is_ours():
            seconds.append(clock() - starts.pop())

    if not isinstance(decoder, nn.Module) or any(map(guard_of, decoder.modules())):
        yield seconds
        return
    with decoder.register_forward_pre_hook(start), decoder.register_forward_hook(stop):
        yield seconds
