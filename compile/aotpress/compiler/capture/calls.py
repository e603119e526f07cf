"""Runs the examples, and groups the calls that reach the targets."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...core.accuracy import without_tf32
from ...core.calls.call import Call
from ...core.calls.outputs import split_output
from ...core.modules.forward import ForwardWrapper, forwards_replaced, original_forward
from ...core.modules.structure import Structure
from ...errors import GuardError
from ..placeholders import Placeholders

Example = Callable[[], object]
_MAX_ROUTED = 16
"""Shapes that are kept of an expert's calls in one example. Each call has another."""


@dataclass(frozen=True)
class CapturedCall:
    """One call that a module received. In a `Capture` it has placeholders, and `restored` has the values."""

    path: str
    module: nn.Module
    call: Call
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """What it returned then. The state that it assigned is not kept, since that may be gigabytes."""
    example: int = 0
    """The index of the example that made it."""
    values: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """For each placeholder, its values in the host's memory."""

    @property
    def shapes(self) -> Hashable:
        return tuple(tensor.shape for tensor in self.call.inputs())

    @property
    def routed(self) -> str | None:
        """The path of its tensor, if it has one matrix only, as an expert has of the tokens routed to it."""
        dims = [each.ndim for each in self.call.tensors.values()]
        return next(iter(self.call.tensors)) if dims == [2] else None

    def with_size_arguments(self, paths: Collection[str]) -> CapturedCall:
        return replace(self, call=self.call.with_size_arguments(paths))

    def offloaded(self, placeholders: Placeholders) -> CapturedCall:
        values = {}

        def offload(tensor: Tensor) -> Tensor:
            values[placeholder := placeholders.like(tensor)] = _moved(tensor, torch.device("cpu"))
            return placeholder

        return replace(self._mapped(offload), values=values)

    def restored(self) -> CapturedCall:
        def restore(tensor: Tensor) -> Tensor:
            return _moved(self.values.get(tensor, tensor), tensor.device)

        return replace(self._mapped(restore), values={})

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> CapturedCall:
        outputs = {path: function(each) for path, each in self.outputs.items()}
        return replace(self, call=self.call.mapped(function), outputs=outputs)


@dataclass
class CallGroup:
    """Calls that differ only in sizes and values, to modules that differ only in their weights."""

    fingerprint: str
    code: str
    paths: dict[str, None] = field(default_factory=dict)
    first: dict[Hashable, CapturedCall] = field(default_factory=dict)
    """By shapes."""
    last: dict[Hashable, CapturedCall] = field(default_factory=dict)
    """By shapes: as a rule another block, at another step."""
    unread: frozenset[str] = frozenset()
    """Arguments that the code does not read."""

    @property
    def records(self) -> list[CapturedCall]:
        return list(self.first.values())

    @property
    def module_class(self) -> str:
        return type(self.records[0].module).__name__

    def copy(self, unread: Iterable[str]) -> CallGroup:
        return CallGroup(
            self.fingerprint,
            self.code,
            dict(self.paths),
            dict(self.first),
            dict(self.last),
            frozenset(unread),
        )

    def with_size_arguments(self, paths: Collection[str]) -> CallGroup:
        first, last = (
            {each.shapes: each for each in (record.with_size_arguments(paths) for record in some.values())}
            for some in (self.first, self.last)
        )
        return replace(self, paths=dict(self.paths), first=first, last=last)

    def absorb(self, other: CallGroup) -> None:
        self.paths |= other.paths
        self.first |= {shapes: each for shapes, each in other.first.items() if shapes not in self.first}
        self.last |= other.last

    def add(self, record: CapturedCall) -> None:
        self.paths[record.path] = None
        self.first.setdefault(record.shapes, record)
        self.last[record.shapes] = record


@dataclass
class Capture:
    groups: dict[Hashable, CallGroup] = field(default_factory=dict)
    unsupported: dict[str, GuardError] = field(default_factory=dict)
    """By path: why a module's calls cannot be compiled."""
    seen: list[set[tuple[Hashable, ...]]] = field(default_factory=list)
    """For each example, the groups of its calls, each with the shapes seen."""
    awaited: set[tuple[Hashable, ...]] | None = None
    """The running example is stopped once it has made these calls."""
    placeholders: Placeholders = field(default_factory=Placeholders)
    depth: int = 0
    """How many calls of targets are running. Their records still wait for their outputs."""

    @property
    def records(self) -> list[CapturedCall]:
        """One for each group and shape."""
        return [record for group in self.groups.values() for record in group.first.values()]

    @property
    def paths(self) -> set[str]:
        return {path for group in self.groups.values() for path in group.paths} | set(self.unsupported)

    def absorb(self, other: Capture) -> None:
        """`other` is of the same examples, and of other modules."""
        for key, group in other.groups.items():
            self.groups.setdefault(key, group).absorb(group)
        self.seen = [ours | theirs for ours, theirs in zip(self.seen, other.seen, strict=True)]

    def offload(self) -> None:
        """Frees the GPU of the calls that are still there. A video VAE's take gigabytes each."""
        done: dict[int, CapturedCall] = {}
        for records in (each for group in self.groups.values() for each in (group.first, group.last)):
            for shapes, record in records.items():
                if not record.values:
                    done[id(record)] = done.get(id(record)) or record.offloaded(self.placeholders)
                    records[shapes] = done[id(record)]

    def without(self, paths: Collection[str]) -> Capture:
        """Without the groups that have only these modules."""
        unsupported = {path: why for path, why in self.unsupported.items() if path not in paths}
        return replace(self.of(self.paths - set(paths)), unsupported=unsupported)

    def of(self, paths: Collection[str]) -> Capture:
        """The groups that have any of these modules."""
        groups = {
            key: group for key, group in self.groups.items() if not group.paths.keys().isdisjoint(paths)
        }
        return Capture(groups, seen=[{each for each in some if each[0] in groups} for some in self.seen])


class StopExample(BaseException):
    """Ends an example early. Not an Exception, which the model might catch."""


def capture(
    targets: Mapping[str, nn.Module],
    examples: Iterable[Example],
    like: Capture | None = None,
    parts: Collection[str] = (),
) -> Capture:
    """With `like`, an earlier capture of these examples, each stops once it has made the same calls.

    `parts` are those of the targets that stand in for a module around them.
    """
    found = Capture()
    forwards = {
        module: _CapturingForward(module, path, found, path in parts) for path, module in targets.items()
    }
    with forwards_replaced(forwards), torch.no_grad():
        for index, example in enumerate(examples):
            found.seen.append(set())
            found.awaited = like.seen[index] if like else None
            with suppress(StopExample):
                example()
            found.offload()
    # Modules that short runs never reach, such as a second expert, share the graphs of identical ones.
    called = found.paths
    for path, forward in zip(targets, forwards.values(), strict=True):
        for group in found.groups.values() if path not in called else ():
            if (group.fingerprint, group.code) == _digests(forward.structure):
                group.paths[path] = None
    return found


def first_call(module: nn.Module, example: Example) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments, as they were spelt. The example ends there."""
    calls = []

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append((args, kwargs))
        raise StopExample

    with module.register_forward_pre_hook(stop, with_kwargs=True), suppress(StopExample):
        example()
    return calls[0]


class _CapturingForward(ForwardWrapper):
    """It replaces `forward` as the guard will, and so gets exactly the calls that the guard will get."""

    def __init__(self, module: nn.Module, path: str, found: Capture, is_part: bool) -> None:
        self.module = module
        self._is_part = is_part
        self._path = path
        self._found = found
        self._signature = inspect.signature(original_forward(module))
        self.structure = Structure(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        record, known = None, len(self._found.seen[-1])
        try:
            record = self._record(Call.bind(self._signature, args, kwargs))
        except GuardError as error:
            self._found.unsupported[self._path] = error.after()
        self._found.depth += 1
        try:
            with without_tf32():  # as in the gate, which compares with this result
                result = self.__wrapped__(*args, **kwargs)
        finally:
            self._found.depth -= 1
        if record:
            with suppress(GuardError):  # the build will say that no graph can return this
                record.outputs.update({path: _copy(each) for path, each in split_output(result)[1].items()})
        # A later call of known sizes only replaces the one before it, so copying each would be wasted.
        if len(self._found.seen[-1]) > known and not self._found.depth:
            self._found.offload()
        if self._found.seen[-1] == self._found.awaited:
            raise StopExample
        return result

    def _record(self, call: Call) -> CapturedCall:
        if (now := Structure(self.module)).digest != self.structure.digest:
            self.structure = now
        key = (*_digests(self.structure), call.kind())
        group = self._found.groups.setdefault(key, CallGroup(*_digests(self.structure)))
        self._found.seen[-1].add((key, *(each.shape for each in call.inputs())))
        record = CapturedCall(self._path, self.module, call.mapped(_copy), {}, len(self._found.seen) - 1)
        count = sum(each.example == record.example for each in group.first.values())
        if self._is_part and record.routed and count >= _MAX_ROUTED:
            group.paths[self._path] = None
        else:
            group.add(record)
        return record


def _copy(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):  # or it could not be traced
        return tensor.detach().clone()


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, since CUDA copies to and from other pages on one core."""
    if tensor.device == device:
        return tensor
    pinned = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
    return torch.empty_like(tensor, device=device).copy_(pinned)


def _digests(structure: Structure) -> tuple[str, str]:
    return structure.digest, structure.code
