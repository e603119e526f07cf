"""State that no attribute holds. The guard gets at it by asking again what the code has asked."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ...core.values import ABSENT, LITERALS
from ..errors import Refusal
from ..reads import steps
from .uses import SYMBOLIC, Uses

_NO_CACHE = "Compute the value without the cache, unless one eager call fills that for good."


@dataclass(frozen=True)
class Question:
    """A call that the guard repeats. Equal questions make one read."""

    function: Any
    args: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    def __call__(self, *first: Any) -> Any:
        return self.function(*first, *self.args, **dict(self.keywords))


class Questions:
    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        self._log = uses.log
        self._set_here: set[ContextVar[Any]] = set()

    def setting(
        self, function: Any, args: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None
    ) -> None:
        question = Question(function, tuple(args), tuple((keywords or {}).items()))
        self._uses.use(*(values := (*args, *(keywords or {}).values())))
        if not all(type(each) in LITERALS for each in values):
            raise Refusal(f"it calls `{function.__name__}`, whose answer cannot be guarded")
        answer = self._log.ask(question, f"{function.__name__}()")
        if not all(type(each) in LITERALS or hasattr(each, "__members__") for each in steps.leaves([answer])):
            raise Refusal(f"it calls `{function.__name__}`, whose answer cannot be guarded")

    def cache(self, cache: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[Any], object]:
        """Before a call of an `lru_cache`. What this returns has to be called once that has answered."""
        log, values = self._log, (*args, *keywords.values())
        self._uses.use(*values)
        for each in steps.leaves(values):
            if log.is_known(each):
                self.identity(each)
            elif type(each) not in LITERALS and type(each) not in SYMBOLIC and not isinstance(each, type):
                raise Refusal(
                    f"it uses a {type(each).__name__} of this call as the key of a cache", _NO_CACHE
                )
        question = Question(_cached, tuple(args), tuple(keywords.items()))
        shown = ", ".join(repr(each) if type(each) in LITERALS else "..." for each in values)
        return lambda _: log.result(cache, question, f"{log.path(cache)}({shown})")

    def filling(self, cache: Any, name: str) -> Refusal:
        """Once eager has filled the cache, a trace may succeed."""
        self._log.variables.pin(self._log.result(cache, _size, f"the cache of {name}"))
        return Refusal(f"it fills the cache of `{name}`", _NO_CACHE)

    def identity(self, value: object) -> None:
        """The trace then holds only where the read finds this very object."""
        self._log.variables.pin(self._log.result(value, id, f"id({self._log.path(value)})"))

    def context_variable(self, variable: ContextVar[Any], method: str) -> None:
        """The trace runs in a copy of the context, and has to leave that as it was."""
        if self._log.is_known(variable) and variable not in self._set_here:
            self._log.result(variable, _current)
        if method != "get":
            self._set_here.add(variable)
            self._log.unsettled.clear()

    def logger(self, logger: logging.Logger, method: Callable[..., object], *args: Any) -> object:
        answer = self._log.result(logger, Question(method, args), f"the level of {self._log.path(logger)}")
        self._log.variables.pin(answer)
        return answer

    def warning(self, message: object, category: type | None = None, *_: Any, **__: Any) -> None:
        """Python shows a warning once, and the trace does that. A filter may ask for it on each call."""
        category = type(message) if isinstance(message, Warning) else category or UserWarning
        if self._log.ask(Question(_is_repeated, (category,)), "the filters of warnings"):
            raise Refusal("it gives a warning, and a filter asks for each one")


def _cached(cache: Any, *args: Any, **keywords: Any) -> Any:
    try:
        return cache(*args, **keywords) if _size(cache) else ABSENT
    except Exception:  # noqa: BLE001  The code's own call raises it again.
        return ABSENT


def _size(cache: Any) -> object:
    return cache.cache_info().currsize


def _current(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _is_repeated(category: type) -> bool:
    for action, message, wanted, module, _ in warnings.filters:
        is_each_time = action in ("always", "all", "error")
        if issubclass(category, wanted) and (is_each_time or not (message or module)):
            return is_each_time
    return False
