"""Joins the groups of calls that one graph can serve, because their code does not read where they differ."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from torch import Tensor

from ...core.calls.call import describe_tensor
from .calls import CallGroup, CapturedCall
from .summary import TraceSummary, unread_arguments

_MAX_SAMPLED = 8


def joined(groups: Iterable[CallGroup], device: str) -> list[CallGroup]:
    """New groups, each of which knows the arguments that its code does not read."""
    hosts: list[tuple[Hashable, CallGroup]] = []
    for group in groups:
        unread = set.intersection(
            *(unread_arguments(each.module, each.call, device) for each in _sampled(group))
        )
        group = group.copy(unread)
        kind = _kind(group, device)
        if host := next((each for like, each in hosts if like == kind and _agree(each, group, device)), None):
            host.absorb(group)
        else:
            hosts.append((kind, group))
    return [group for _, group in hosts]


def _sampled(group: CallGroup) -> list[CapturedCall]:
    """From its smallest call to its largest. Each costs several traces, and the gate runs all the others."""
    records = sorted(group.records, key=lambda each: sum(map(Tensor.numel, each.call.inputs())))
    last = len(records) - 1
    return [records[index] for index in {last * step // (_MAX_SAMPLED - 1) for step in range(_MAX_SAMPLED)}]


def _kind(group: CallGroup, device: str) -> Hashable:
    """What has to be equal, and costs no further trace."""
    module, call = group.records[0].module, group.records[0].call
    weights = tuple(map(describe_tensor, TraceSummary.of(module, call, device).uses))
    return group.module_class, group.unread, call.kind(group.unread), weights


def _agree(a: CallGroup, b: CallGroup, device: str) -> bool:
    for record in (*_sampled(a), *_sampled(b)):
        first, second = (
            TraceSummary.of(each.records[0].module, record.call, device, a.unread) for each in (a, b)
        )
        if first.trace.failure or second.trace.failure or first.sharing_key() != second.sharing_key():
            return False
    return True
