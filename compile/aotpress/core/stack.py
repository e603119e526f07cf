"""Python's stack of frames."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_WORDS = 2**16
"""With the frame's header this is just over 512 KiB, so CPython takes a chunk of 1 MiB."""


def in_one_chunk(function: Callable[P, T]) -> Callable[P, T]:
    """For deep recursion, as sympy's. All the frames below it get the rest of one large frame's chunk.

    CPython keeps frames in chunks of 16 KiB, and maps and unmaps one whenever a call crosses into it.
    """

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    run.__code__ = run.__code__.replace(co_stacksize=_WORDS)
    return wraps(function)(run)
