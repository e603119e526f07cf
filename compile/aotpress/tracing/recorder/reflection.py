"""Questions about an object's class and identity. A stand-in would answer some otherwise than eager."""

from __future__ import annotations

import abc
from types import FrameType
from typing import Any

from torch import Tensor, nn

from ..errors import Refusal
from ..operations.fakes import Unread
from ..reads import steps
from .questions import Question, Questions
from .uses import Uses, in_eager, is_in_torch


class Reflection:
    def __init__(self, uses: Uses, questions: Questions) -> None:
        self._uses = uses
        self._log = uses.log
        self._arguments = uses.arguments
        self._questions = questions

    def isinstance(self, frame: FrameType, value: Any, classes: Any) -> None:
        cls = type(value)
        if cls is Unread:
            value.refuse()
        self._uses.note_inspection(value, frame)
        for each in steps.leaves([classes]):
            self._log.special_methods(type(each))
            if type(each) is abc.ABCMeta and steps.is_patchable(cls) and in_eager(cls) is cls:
                # `register` changes the answer.
                self._log.ask(
                    Question(issubclass, (cls, each)), f"issubclass({cls.__name__}, {each.__name__})"
                )
        self._uses.look(classes) if type(classes) is tuple else None
        if (real := in_eager(cls)) is cls:
            self._log.class_of(value)
            return
        self._uses.require_as_in_eager(issubclass(cls, classes) == issubclass(real, classes), frame)
        if real is Tensor and issubclass(nn.Parameter, classes) != issubclass(Tensor, classes):
            self._arguments.is_no_parameter(value)

    def type(self, frame: FrameType, value: Any) -> None:
        self._uses.attribute(value, "__class__", frame)

    def id(self, frame: FrameType, value: Any) -> None:
        if frame.f_code is Tensor.__hash__.__code__:  # which only finds the tensor in a set or a dict
            self._arguments.differs(value, None)
        elif path := self._arguments.path(value):
            raise Refusal(f"it takes the `id` of its argument `{path}`")
        elif self._log.is_known(value):
            self._questions.identity(value)
        else:
            self._log.variables.pin(value)

    def hash(self, frame: FrameType, value: Any) -> None:
        self._uses.use(value)
        for each in () if is_in_torch(frame) else steps.leaves([value]):
            self.id(frame, each)

    def compare(self, frame: FrameType, value: Any, *others: Any) -> None:
        """By identity, which `==` and `in` try first."""
        for other in () if is_in_torch(frame) else others:
            for first, second in ((value, other), (other, value)):
                if self._uses.is_a_stand_ins_class(first):
                    is_telling = second is in_eager(first) or second is nn.Parameter
                    self._uses.require_as_in_eager(not is_telling, frame)
                elif first is not second and (
                    type(first) is type(second) or issubclass(type(second), Tensor)
                ):
                    self._differs(first, second)

    def _differs(self, value: Any, other: Any) -> None:
        """A stand-in for an argument is no other object, and the argument itself may be."""
        if path := self._arguments.path(other):
            self._arguments.differs(value, path)
        elif self._log.is_known(other):
            self._arguments.differs(value, self._log.index(other))
