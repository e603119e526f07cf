"""Follows a pipeline's denoising loop. Its progress bar is told of the start, of each step and of the end."""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

from torch import nn

from ...core.modules.forward import forwards_replaced, original_forward

HOOK = "progress_bar"


class DenoiserCall(NamedTuple):
    name: str
    """That of the pipeline's component."""
    module: nn.Module
    step: int
    steps: int
    turn: int
    """How many calls of this denoiser the step has made before it, as for guidance."""
    arguments: dict[str, Any]
    run: Callable[..., Any]
    """Makes the call. Keywords replace arguments."""


Around = Callable[[DenoiserCall], Any]
"""Gives the call's result."""
OnRequest = Callable[[], AbstractContextManager[Around | None]]
"""It is entered for each denoising loop. With None, the loop is left alone."""


class LoopHook:
    """In place of a pipeline's `progress_bar`. Between requests, the modules have nothing of it."""

    def __init__(self, pipe: Any, denoisers: Iterable[str], on_request: OnRequest) -> None:
        self.on_request = on_request
        self._pipe = pipe
        self._denoisers = tuple(denoisers)
        self._replaced = vars(pipe).get(HOOK)

    def install(self) -> LoopHook:
        vars(self._pipe)[HOOK] = self
        return self

    def remove(self) -> None:
        del vars(self._pipe)[HOOK]
        if self._replaced:
            vars(self._pipe)[HOOK] = self._replaced

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the pipeline has no guards, and gets no plan either."""
        return getattr, (self._pipe, HOOK)

    def __call__(self, iterable: Any = None, total: int | None = None) -> Any:
        own = self._replaced or partial(getattr(type(self._pipe), HOOK), self._pipe)
        if iterable is not None or not total:
            return own(iterable=iterable, total=total)
        return _Bar(own(total=total), total, self._loop)

    @contextmanager
    def _loop(self, bar: _Bar) -> Iterator[None]:
        modules = {name: getattr(self._pipe, name, None) for name in self._denoisers}
        with self.on_request() as around:
            forwards = {
                each: bar.wrapped(name, each, around) for name, each in modules.items() if around and each
            }
            with forwards_replaced(forwards):
                yield


class _Bar:
    def __init__(self, bar: Any, steps: int, loop: Callable[[_Bar], AbstractContextManager[None]]) -> None:
        self._bar = bar
        self._step, self._steps = 0, steps
        self._turns = Counter[str]()
        self._loop = loop
        self._stack = ExitStack()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def __enter__(self) -> _Bar:
        with ExitStack() as stack:
            self._bar = stack.enter_context(self._bar)
            stack.enter_context(self._loop(self))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    def update(self, n: int = 1) -> Any:
        self._step += n
        self._turns.clear()
        return self._bar.update(n)

    def wrapped(self, name: str, module: nn.Module, around: Around) -> Callable[..., Any]:
        forward, signature = module.forward, inspect.signature(original_forward(module))
        thread = threading.get_ident()

        @wraps(forward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:  # a sibling pipeline's request
                return forward(*args, **kwargs)
            self._turns[name] += 1
            arguments = signature.bind(*args, **kwargs).arguments

            def run(**changes: Any) -> Any:
                given = [changes.pop(key, each) for key, each in zip(arguments, args, strict=False)]
                return forward(*given, *args[len(given) :], **kwargs | changes)

            return around(
                DenoiserCall(name, module, self._step, self._steps, self._turns[name] - 1, arguments, run)
            )

        return wrapper
