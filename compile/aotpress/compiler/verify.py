"""The gate: a saved graph, run through the real loader on inputs that it has never seen, must equal eager."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import GateError, GuardError, LoadError
from ..events import Log
from ..manifest import Check, Graph, Manifest
from ..serving.accuracy import compare
from ..serving.guard import Report
from ..serving.loader import Patcher, unload
from ..serving.structure import Structure, stock_forward
from ..timing import milliseconds
from .axes import resized
from .capture import Capture, Record
from .graphs import admits


@dataclass(frozen=True)
class _Probe:
    label: str
    record: Record
    alter_weights: bool = False


def verify(graph: Graph, package: Manifest, folder: Path, captures: Sequence[Capture], log: Log) -> Graph:
    """`graph` with its figures, or GateError. Inputs come from the first capture that has any for it."""
    records = next(filter(None, (_records(graph, capture) for capture in captures)))
    alone = package.model_copy(update={"graphs": (graph,)})
    checks: list[Check] = []
    for probe in _probes(graph, records):
        for check in _run(probe, alone, folder):
            log.info(f"{graph.name} on {check}")
            if not check.passed:
                raise GateError(f"{graph.name} does not match eager on {check}. Nothing was published.")
            checks.append(check)

    module, call = records[0].module, records[0].call
    with loaded(module, alone, folder, strict=True), torch.no_grad():
        runs = {"eager": lambda: call.run(stock_forward(module)), "aoti": lambda: call.run(module.forward)}
        ms = milliseconds(runs, seconds_per_turn=0.1, turns=3)
    log.info(
        f"{graph.name}: eager {ms['eager']:.2f} ms, AOTI {ms['aoti']:.2f} ms, {ms['eager'] / ms['aoti']:.2f}x"
    )
    return graph.model_copy(
        update={"checks": tuple(checks), "eager_ms": ms["eager"], "compiled_ms": ms["aoti"]}
    )


@contextmanager
def loaded(model: Any, package: Manifest, folder: Path, strict: bool) -> Iterator[Report]:
    """`model` running a package that is not published yet."""
    patcher = Patcher(model)
    patcher.offer(package, folder.joinpath)
    try:
        yield patcher.apply(strict)
    finally:
        unload(model)


def _records(graph: Graph, capture: Capture) -> list[Record]:
    kinds = (
        kind
        for kind in capture.kinds.values()
        if (kind.fingerprint, kind.code) == (graph.fingerprint, graph.code)
    )
    records = {id(record): record for kind in kinds for record in (*kind.first.values(), *kind.last.values())}
    return [record for record in records.values() if admits(graph.signature, record.call)]


def _probes(graph: Graph, records: Sequence[Record]) -> Iterator[_Probe]:
    signature = graph.signature

    def probe(record: Record, note: str = "", alter_weights: bool = False) -> _Probe:
        sizes = (f"{axis}={size}" for axis, size in signature.sizes(record.call.facts()).items())
        return _Probe(
            " ".join(filter(None, (record.path or "the module", *sizes, note))), record, alter_weights
        )

    yield from (probe(record, f"call {index + 1}") for index, record in enumerate(records))

    # Examples may repeat their inputs, and a weight that is zero switches off all that it multiplies.
    first, last = records[0], records[-1]
    yield probe(Record(first.path, first.module, first.call.mapped(_jittered)), "altered", alter_weights=True)

    unverified = {(axis, end) for axis, ends in signature.axes.items() for end in ends}
    for corner in itertools.product(*signature.axes.values()) if signature.axes else ():
        sizes = dict(zip(signature.axes, corner, strict=True))
        shapes = signature.shapes(sizes)
        if all(size > 0 for shape in shapes.values() for size in shape):
            call = resized(last.call, shapes)
            if admits(signature, call):
                unverified -= set(sizes.items())
                yield probe(Record(last.path, last.module, call), "resized")
    for record in records:
        unverified -= set(signature.sizes(record.call.facts()).items())
    if unverified:
        axis, end = min(unverified)
        raise GateError(
            f"{graph.name} does not hold at {axis} = {end}. Narrow the range of that axis to where this is "
            f"true: {', '.join(signature.conditions) or 'every size is positive'}."
        )


def _run(probe: _Probe, package: Manifest, folder: Path) -> list[Check]:
    module, name = probe.record.module, package.graphs[0].name
    structure = Structure(module)
    weights = (
        structure.replaced(list(map(_altered, structure.tensors))) if probe.alter_weights else nullcontext()
    )
    try:
        with weights, loaded(module, package, folder, strict=True) as report:
            checks = compare(probe.label, module, probe.record.call, module.forward)
    except (LoadError, GuardError, GateError) as error:
        raise GateError(f"{name} failed the gate: {error}. Nothing was published.") from error
    if report.compiled_calls != 1:
        raise GateError(f"{name} did not run on {probe.label}, so it is not verified. Nothing was published.")
    return checks


def _jittered(tensor: Tensor) -> Tensor:
    """Each value shrunk by up to a tenth, which keeps it in any interval around zero."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.detach() * torch.empty_like(tensor).uniform_(0.9, 1, generator=_generator(tensor))


def _altered(weight: Tensor) -> Tensor:
    if weight.is_floating_point() and not weight.any():
        fan_in = weight[0].numel() if weight.ndim > 1 and len(weight) else 1
        return torch.empty_like(weight).uniform_(0, 0.5 / max(fan_in, 1) ** 0.5, generator=_generator(weight))
    return _jittered(weight)


def _generator(tensor: Tensor) -> torch.Generator:
    return torch.Generator(tensor.device).manual_seed(tensor.numel())
