"""Runs the passes during a trace, and counts their matches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from . import Passes, applicable
from .base import PassContext
from .history import History

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
"""torch's built-in functions take these for their own."""


class PassManager(TorchFunctionMode):
    """Each call of a torch function goes to the first pass that replaces it, or else runs as it is."""

    def __init__(self, passes: Passes, context: PassContext) -> None:
        super().__init__()
        self._history = History()
        self._passes = {
            name: cls(context, self._history, self._dispatch)
            for name, cls in applicable(passes, context).items()
        }
        self.matches = dict.fromkeys(self._passes, 0)
        """How many operations each pass has replaced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if inspect.isroutine(func) and not inspect.isfunction(func):
            kwargs = {_NUMPY_NAMES.get(key, key): value for key, value in kwargs.items()}
        if "out" in kwargs or getattr(func, "__name__", "") == f"{name}_":  # in place
            return func(*args, **kwargs)
        if (result := self._dispatch(name, *args, **kwargs)) is None:
            result = func(*args, **kwargs)
        if name == "setitem":
            self._history.record(args[0], name, args)
        elif not (args and result is args[0]):  # a cast that did nothing would hide the one that did
            self._history.record(result, name, args, kwargs)
        return result

    def _dispatch(self, function: str, /, *args: Any, **kwargs: Any) -> Any:
        for name, each in self._passes.items():
            handler = getattr(each, f"on_{function}", None)
            if handler and _takes(handler, args, kwargs) and (result := handler(*args, **kwargs)) is not None:
                self.matches[name] += function not in each.uncounted
                return result
        return None


def _takes(handler: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """A call that is spelt in a way that the pass does not know is no match."""
    try:
        inspect.signature(handler).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
