"""What is read of a pure function that is not followed. It is pure until something replaces its parts."""

from __future__ import annotations

from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from ...core.values import ABSENT
from ..reads import steps
from ..reads.log import ReadLog
from .frames import home


class Callees:
    def __init__(self, log: ReadLog) -> None:
        self.codes: set[CodeType] = set()
        """The code of the functions that are known only because a pure one names them."""
        self._log = log
        self._done: set[CodeType] = set()

    def read(self, frame: FrameType) -> None:
        code = frame.f_code
        self._read_closures(code)
        if (home(frame), code.co_name) == ("inspect", "signature"):
            self._read_signature(frame.f_locals["obj"])
        if code.co_argcount and code.co_varnames[0] == "self":
            self._note(self._log.class_attribute(type(frame.f_locals["self"]), code.co_name))
        if code not in self._done:
            self._done.add(code)
            self._read_names(frame)

    def _read_closures(self, code: CodeType) -> None:
        """A decorator keeps the model's function there."""
        for function in self._log.functions.get(code, ()):
            for cell, name in zip(function.__closure__ or (), code.co_freevars, strict=True):
                if callable(steps.field(cell, "cell_contents")):
                    self._log.unwrap(self._log.cell(cell, f"{name} in {code.co_name}"))

    def _read_names(self, frame: FrameType) -> None:
        log, names = self._log, frame.f_code.co_names
        modules = (each for each in map(frame.f_globals.get, names) if type(each) is ModuleType)
        holders = [log.namespace(log.root(each, each.__name__)) for each in modules]
        for name in names:
            for holder in (log.root(frame.f_globals, home(frame)), *holders):
                if type(holder.get(name)) in (FunctionType, BuiltinFunctionType):
                    self._note(log.entry(holder, name))
            if hasattr(Tensor, name):
                log.class_attribute(Tensor, name)

    def _read_signature(self, function: Any) -> None:
        log = self._log
        while function is not ABSENT:
            log.unwrap(function)
            function = getattr(function, "__func__", getattr(function, "func", function))
            if type(function) is not FunctionType:
                function = log.class_attribute(log.class_of(function), "__call__")
            if not (type(function) is FunctionType and log.is_known(function)):
                return
            log.enter(function)
            log.entry(log.namespace(function), "__signature__")
            function = log.entry(log.namespace(function), "__wrapped__")

    def _note(self, function: object) -> None:
        if type(function) is FunctionType:
            self.codes.add(function.__code__)
