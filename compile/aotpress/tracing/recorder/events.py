"""Python's trace function: decides which frames to follow, and steps through their instructions."""

from __future__ import annotations

import inspect
import logging
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ...errors import summary
from ...precision.linear import LINEARS
from ..errors import Refusal, is_the_models, quoted_line
from ..operations.fakes import Fakes, is_fake
from ..reads.arguments import ArgumentLog
from ..reads.log import ReadLog
from . import allowed, frames
from .callees import Callees
from .calls import PYTHON, Calls, OnResult
from .frames import home
from .instructions import Interpreter, instructions
from .questions import Questions
from .reflection import Reflection
from .signals import DeferredSignals
from .uses import Uses, is_in_torch

_MODULE_ATTRIBUTE = nn.Module.__getattr__.__code__
_LINEAR = nn.Linear.forward.__code__
_IS_COMPILING = (torch.compiler.is_compiling.__code__, torch.compiler.is_exporting.__code__)
_WRAPS_IS_COMPILING = re.compile(r"_?is_\w*(compiling|exporting|tracing)")
_LEVELS = {
    getattr(logging.Logger, name).__code__: getattr(logging, name.upper())
    for name in ("debug", "info", "warning", "error", "critical")
}
_ABOUT_A_LOGGER = {
    each.__code__: each for each in (logging.Logger.isEnabledFor, logging.Logger.getEffectiveLevel)
}
_BEHIND_FAKES = re.compile(r"torch|(aotpress\.tracing|torch\.fx|torch\._subclasses)\..*")

Callback = Callable[[FrameType, str, Any], Any]


class Recorder:
    def __init__(
        self,
        log: ReadLog,
        arguments: ArgumentLog,
        signals: DeferredSignals,
        on_linear: Callable[[int], object],
    ) -> None:
        """Before each call of an `nn.Linear`, `on_linear` gets the index of the read that found it."""
        self.uses = uses = Uses(log, arguments)
        self.error: BaseException | None = None
        """The first that no graph can stand for, even if the code has caught it."""
        self.interruption: BaseException | None = None
        """What a signal's handler has raised."""
        self.asks_if_compiling: str | None = None
        """The line of the model's own code that does."""
        self._log = log
        self._signals = signals
        self._on_linear = on_linear
        self._questions = Questions(uses)
        self._calls = Calls(uses, self._questions, reflection := Reflection(uses, self._questions))
        self._interpreter = Interpreter(uses, self._calls, reflection)
        self._callees = Callees(log)
        self._followed: dict[FrameType, OnResult] = {}
        self._skipped: tuple[FrameType, Any] | None = None
        """No frame below this one is looked at. With the cache that gets its result, if one does."""
        self._nested: set[CodeType] = set()
        """The code of the functions that the followed ones may make."""
        self._entered: set[int] = set()
        self._callback: Callback = self._on_event

    def run(self, function: Callable[[], Any]) -> Any:
        if not frames.are_readable():
            raise Refusal("aotpress follows the code of CPython 3.10 to 3.13 only", "Use one of those.")
        self._log.class_attribute(self._log.class_of(self._log.values[0]), "forward")
        self._questions.setting(torch.get_default_dtype)
        try:
            with frames.reporting_instructions(self._callback):
                try:
                    result = function()
                finally:
                    self._close_generators()
                if sys.gettrace() is not self._callback:
                    raise Refusal(
                        "it sets a trace function of its own, as a debugger does", "Leave the debugger."
                    )
        finally:
            self._followed.clear()
        if self.error:
            raise self.error
        return result

    def _close_generators(self) -> None:
        """Or their `finally` blocks would run once nothing observes them."""
        while self.uses.generators:
            with suppress(Refusal, Exception):  # a refusal is kept in `error`
                self.uses.generators.popitem()[1].close()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Callback | None:
        try:
            if self._log.unsettled:
                self._log.settle()
            if event == "opcode":
                self._step(frame)
            elif event == "call":
                return None if self._skipped else self._on_call(frame)
            elif event == "return":
                self._on_return(frame, argument)
            elif event == "exception":
                self._on_exception(frame, argument[1])
        except BaseException as error:
            frame.f_trace = _Resumption(frame, self._callback)  # type: ignore[assignment]
            if not isinstance(error, Exception):
                self.error = self.error or error
                raise
            self.error = self.error or Refusal(f"what it reads cannot be followed ({summary(error)})")
            raise self.error from error
        finally:
            if sys.version_info < (3, 11) and frame.f_code.co_freevars:
                frame.f_locals  # noqa: B018  Python writes this back into the cells, so it has to be current.
        return None

    def _step(self, frame: FrameType) -> None:
        if (before := self._followed.get(frame)) is None:
            return
        if self._signals.pending:
            self._deliver_signals()
        if before.after:
            before.after(frames.operands(frame, 1)[0])
        self._followed[frame] = PYTHON
        if instruction := instructions(frame.f_code).get(frame.f_lasti):
            self._followed[frame] = instruction.handler(self._interpreter, frame, instruction) or PYTHON

    def _deliver_signals(self) -> None:
        try:
            self._signals.deliver()
        except BaseException as error:  # noqa: BLE001  It is raised again once the trace has ended.
            self.interruption = error
            raise Refusal("it was interrupted") from None

    def _on_call(self, frame: FrameType) -> Callback | None:
        log, code, module = self._log, frame.f_code, home(frame)
        caller = self._followed.get(frame.f_back) if frame.f_back else None
        if allowed.is_ours(module):
            return None
        if allowed.is_unobserved(module, code.co_name) or self._is_answered(frame, caller):
            return self._skip(frame)
        for function in log.functions.get(code, ()):
            if id(function) not in self._entered:
                self._entered.add(id(function))
                log.enter(function)
        if caller and caller.cache:
            if not allowed.is_a_known_library(module):
                raise self._questions.filling(caller.cache, code.co_name)
            return self._skip(frame, caller.cache)
        return self._follow(frame) if self._is_followed(frame, caller) else None

    def _is_answered(self, frame: FrameType, caller: OnResult | None) -> bool:
        """Whether a read or two stand for all that the function does."""
        code = frame.f_code
        if code is _MODULE_ATTRIBUTE:
            self._log.registered(frame.f_locals["self"], frame.f_locals["name"])
        elif code in _IS_COMPILING:
            self._note_asker(frame)
        elif caller is None or code not in self._log.functions:
            return False
        elif code in _LEVELS:
            if self._questions.logger(frame.f_locals["self"], logging.Logger.isEnabledFor, _LEVELS[code]):
                raise Refusal("it logs a message")
        elif code in _ABOUT_A_LOGGER:
            logger, *level = _arguments(frame)
            self._questions.logger(logger, _ABOUT_A_LOGGER[code], *level)
        elif allowed.is_setting(home(frame), code.co_name, is_native=False):
            self._questions.setting(self._log.functions[code][0], _arguments(frame))
        else:
            return False
        return True

    def _is_followed(self, frame: FrameType, caller: OnResult | None) -> bool:
        module, code = home(frame), frame.f_code
        is_known = code in self._log.functions or code in self._nested
        is_numerical = allowed.is_numerical(module) and self.uses.known_array(_arguments(frame)) is None
        if is_numerical or allowed.is_pure_python(module, code.co_name):
            if is_known and caller:
                self._calls.hand_over(*_arguments(frame), whole=True)
            self._callees.read(frame)
            return False
        if allowed.is_a_foundation(module):  # it also calls functions for its own ends
            return is_known and bool(
                caller or allowed.holds_layers(module) or code not in self._callees.codes
            )
        if not is_known:
            raise Refusal(f"it runs `{code.co_name}`, which it has from where no read can follow")
        return True

    def _follow(self, frame: FrameType) -> Callback:
        log, code = self._log, frame.f_code
        if code is _LINEAR and type(layer := frame.f_locals["self"]) in LINEARS and log.is_known(layer):
            self._on_linear(log.index(layer))
        if id(code) not in self._entered:
            self._entered.add(id(code))
            self._nested.update(each for each in code.co_consts if type(each) is CodeType)
            log.variables.add_literals(code.co_consts)
        self._followed[frame] = PYTHON
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = self._callback, False, True
        return self._callback

    def _skip(self, frame: FrameType, cache: Any = None) -> Callback:
        self._skipped, frame.f_trace_lines = (frame, cache), False
        return self._callback

    def _note_asker(self, frame: FrameType) -> None:
        """Libraries wrap the question in functions of their own."""
        for asker, line in traceback.walk_stack(frame):
            if not allowed.is_a_known_library(home(asker)) and is_the_models(asker):
                self.asks_if_compiling = self.asks_if_compiling or quoted_line(asker.f_code.co_filename, line)
            if not _WRAPS_IS_COMPILING.fullmatch(asker.f_code.co_name):
                return

    def _on_return(self, frame: FrameType, result: Any) -> None:
        if self._skipped and self._skipped[0] is frame:
            (_, cache), self._skipped = self._skipped, None
            if cache and any(map(is_fake, tree_leaves(result))):  # raising keeps them out of the cache
                raise self._questions.filling(cache, frame.f_code.co_name)
        elif self._followed.pop(frame, None) and frame.f_back and not self._sees_the_result(frame.f_back):
            self.uses.use(result)

    def _sees_the_result(self, caller: FrameType) -> bool:
        """Whether followed code gets it next. Our frames pass it on, unless they have called torch."""
        if followed := self._followed.get(caller):
            return not followed.is_native
        return allowed.is_ours(module := home(caller)) and module != Fakes.__module__

    def _on_exception(self, frame: FrameType, error: BaseException) -> None:
        """The code may catch it and go on, where eager would not have raised."""
        if self._skipped and self._skipped[0] is frame and self._skipped[1]:
            self._questions.filling(self._skipped[1], frame.f_code.co_name)
        if frame in self._followed:
            self._followed[frame] = PYTHON
            modules = (home(each) for each, _ in traceback.walk_tb(error.__traceback__))
            is_of_the_fakes = not is_in_torch(frame) and any(map(_BEHIND_FAKES.fullmatch, modules))
            if is_of_the_fakes or isinstance(error, Refusal):
                self.error = self.error or error


class _Resumption:
    """Python stops tracing when the trace function raises, and drops the frame's `f_trace`, which is this.

    Without it, the `finally` blocks and context managers that the exception passes would run unobserved.
    """

    def __init__(self, frame: FrameType, callback: Callback) -> None:
        self._frame = frame
        self._callback = callback

    def __del__(self) -> None:
        self._frame.f_trace = self._callback
        sys.settrace(self._callback)


def _arguments(frame: FrameType) -> list[Any]:
    names, rest, keywords = inspect.getargs(frame.f_code)
    found = frame.f_locals
    values = [found[name] for name in names if name in found]
    for extra in (found.get(rest or ""), found.get(keywords or "")):
        values += extra.values() if type(extra) is dict else extra if type(extra) is tuple else ()
    return values
