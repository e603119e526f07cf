"""What a trace has assumed about its arguments, beyond the signature. It only had stand-ins for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from ...core.calls.call import Call
from ..errors import running_line
from .snapshot import Snapshot

Holds = Callable[[Call, Snapshot], bool]


class Assumption(NamedTuple):
    holds: Holds
    reason: str
    """Why a call for which it does not hold runs eager."""


class ArgumentLog:
    def __init__(self) -> None:
        self.assumptions: dict[tuple[object, ...], Assumption] = {}
        self._stand_ins: dict[int, tuple[str, object]] = {}

    def add(self, stand_ins: Mapping[str, object]) -> None:
        """The tensors or the containers that the code gets, by path."""
        self._stand_ins |= {id(each): (path, each) for path, each in stand_ins.items()}

    def path(self, value: object) -> str | None:
        return self._stand_ins.get(id(value), (None,))[0]

    def lacks(self, tensor: object, name: str) -> None:
        self._assume(tensor, _lacks, name, f"has the attribute `{name}`, which its code reads")

    def needs_no_gradient(self, tensor: object) -> None:
        self._assume(tensor, _needs_no_gradient, None, "requires a gradient, which its code asks about")

    def is_no_parameter(self, tensor: object) -> None:
        self._assume(tensor, _is_no_parameter, None, "is a parameter, which its code asks about")

    def differs(self, value: object, other: str | int | None) -> None:
        """From the argument at a path, from what a read has found, or with None from any of those."""
        self._assume(value, _differs, other, "is an object that its code compares it with")

    def _assume(self, value: object, check: Callable[..., bool], detail: object, otherwise: str) -> None:
        if (path := self.path(value)) and (key := (check, path, detail)) not in self.assumptions:
            reason = f"argument `{path}` {otherwise}{running_line()}"
            self.assumptions[key] = Assumption(partial(check, path, detail), reason)


def _lacks(path: str, name: str, call: Call, _: Snapshot) -> bool:
    return not hasattr(call.at(path), name)


def _needs_no_gradient(path: str, _: None, call: Call, __: Snapshot) -> bool:
    return not call.at(path).requires_grad


def _is_no_parameter(path: str, _: None, call: Call, __: Snapshot) -> bool:
    return type(call.at(path)).__name__ != "Parameter"


def _differs(path: str, other: str | int | None, call: Call, snapshot: Snapshot) -> bool:
    value = call.at(path)
    if other is None:
        return id(value) not in snapshot.ids and sum(each is value for each in call.tensors.values()) == 1
    return value is not (call.at(other) if isinstance(other, str) else snapshot.values[other])
