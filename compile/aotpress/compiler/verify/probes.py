"""The calls that the gate tries: captured ones, an altered one, and one at each end of each axis."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ...core.calls.outputs import split_output
from ...core.modules.forward import original_forward
from ...core.modules.structure import Structure
from ...errors import GateError
from ...format.graph import CompiledGraph
from ..capture.calls import CapturedCall
from ..shapes.dynamic import corners, resized
from ..shapes.per_sample import independent_samples

_ALTERED_BYTES = 2e9
"""A whole transformer as one target leaves no room for a copy of all its weights."""


@dataclass(frozen=True)
class Probe:
    label: str
    record: CapturedCall
    alter_weights: bool = False

    @property
    def size(self) -> int:
        return sum(map(Tensor.numel, self.record.call.inputs()))

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Probe:
        return replace(self, record=replace(self.record, call=self.record.call.with_tensors(tensors)))

    def weights(self) -> AbstractContextManager[None]:
        if not self.alter_weights:
            return nullcontext()
        bindings = Structure(self.record.module).bindings
        return bindings.replaced(_altered(bindings.tensors))

    def is_finite(self) -> bool:
        """Whether eager's result is."""
        with self.weights(), torch.no_grad():
            outputs = split_output(self.record.call.run(original_forward(self.record.module)))[1]
        return all(each.isfinite().all() for each in outputs.values())


def probes(graph: CompiledGraph, records: Sequence[CapturedCall]) -> Iterator[Probe]:
    signature = graph.signature

    def label(record: CapturedCall, note: str) -> str:
        sizes = (f"{axis}={size}" for axis, size in signature.sizes(record.call.tensor_meta()).items())
        return " ".join((record.path or "the module", *sizes, note))

    yield from (Probe(label(record, f"call {index + 1}"), record) for index, record in enumerate(records))

    # Examples may repeat their inputs, and a weight that is zero switches off all that it multiplies.
    first, last = records[0], records[-1]
    yield _altered_probe(first, label(first, "altered"))

    unverified = {(axis, end) for axis, ends in signature.axes.items() for end in ends}
    for sizes, is_required in _corners(graph):
        if (is_required or unverified & set(sizes.items())) and signature.covers(sizes):
            unverified -= set(sizes.items())
            shapes = {
                path: shape for path, shape in signature.shapes(sizes).items() if path in signature.inputs
            }
            record = CapturedCall(last.path, last.module, resized(last.call, shapes))
            probe = Probe(label(record, "resized"), record)
            is_a_batch = signature.per_sample and sizes[signature.per_sample] > 1
            yield (
                _changed(probe, independent_samples(record.call, signature.sample_dims()))
                if is_a_batch
                else probe
            )
    for record in records:
        unverified -= set(signature.sizes(record.call.tensor_meta()).items())
    if unverified:
        axis, end = min(unverified)
        raise GateError(
            f"{graph.name} does not hold at {axis} = {end}. Add an example of that size, or narrow the range "
            f"to where this is true: {', '.join(signature.conditions) or 'every size is positive'}."
        )


def _corners(graph: CompiledGraph) -> Iterator[tuple[dict[str, int], bool]]:
    """The native code never sees a `per_sample` axis. So one batch for each branch of the code will do."""
    signature, batch = graph.signature, graph.signature.per_sample
    if batch is None:
        yield from corners(signature.axes)
        return
    (low, high), others = (
        signature.axes[batch],
        {axis: ends for axis, ends in signature.axes.items() if axis != batch},
    )
    ends = list(corners(others)) or [({}, True)]
    yield from ((sizes | {batch: low}, is_required) for sizes, is_required in ends)
    for branch in graph.operations:
        batches = (
            sizes | {batch: each}
            for sizes in (*(each for each, _ in ends), branch.sizes)
            for each in (high, max(branch.sizes[batch], 2))
        )
        if fitting := [each for each in batches if signature.covers(each) and branch.holds_at(each)]:
            yield min(fitting, key=lambda each: (-each[batch], math.prod(each.values()))), True


def _altered_probe(record: CapturedCall, label: str) -> Probe:
    """Each tensor is altered in its own way, so that one passed under two names becomes two."""
    apart = {path: _jittered(tensor, seed) for seed, (path, tensor) in enumerate(record.call.tensors.items())}
    probe = Probe(label, CapturedCall(record.path, record.module, record.call), alter_weights=True)
    if (everything := probe.with_tensors(apart)).is_finite():
        return everything
    return _changed(replace(probe, alter_weights=probe.is_finite()), apart)


def _changed(probe: Probe, tensors: Mapping[str, Tensor]) -> Probe:
    """Inputs may depend on each other, as two steps of a schedule do. One that eager needs as is stays."""
    if (everything := probe.with_tensors(tensors)).is_finite():
        return everything
    for path, tensor in tensors.items():
        if (further := probe.with_tensors({path: tensor})).is_finite():
            probe = further
    return probe


def _jittered(tensor: Tensor, seed: int) -> Tensor:
    """Each value shrunk by up to a tenth, which keeps it in any interval around zero."""
    return tensor.detach() * _uniform(tensor, 0.9, 1, seed) if _is_real(tensor) else tensor


def _altered(weights: Sequence[Tensor]) -> list[Tensor]:
    """The smallest first, which are biases and scales, for as long as the budget lasts."""
    altered, spent = list(weights), 0
    for index, weight in sorted(enumerate(weights), key=lambda each: each[1].nbytes):
        if _is_real(weight) and not weight.any():
            fan_in = weight[0].numel() if weight.ndim > 1 and len(weight) else 1
            altered[index] = _uniform(weight, 0, 0.5 / max(fan_in, 1) ** 0.5, index)
        elif (spent := spent + weight.nbytes) <= _ALTERED_BYTES:
            altered[index] = _jittered(weight, index)
    return list(map(_of_the_same_kind, altered, weights))


def _of_the_same_kind(tensor: Tensor, like: Tensor) -> Tensor:
    """The guard would trace the module again for a weight that is no longer a parameter."""
    is_new_parameter = tensor is not like and isinstance(like, nn.Parameter)
    return nn.Parameter(tensor, like.requires_grad) if is_new_parameter else tensor


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1  # FP8 has no arithmetic


def _uniform(like: Tensor, low: float, high: float, seed: int) -> Tensor:
    return torch.empty_like(like).uniform_(
        low, high, generator=torch.Generator(like.device).manual_seed(seed)
    )
