"""The calls that the gate tries: captured ones, an altered one, and one at each end of each axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from ...core.calls.call import Call
from ...core.calls.outputs import split_output
from ...core.modules.forward import original_forward
from ...core.modules.structure import Structure
from ...errors import GateError
from ...format.graph import CompiledGraph
from ..capture.calls import CapturedCall
from ..shapes.dynamic import probed_sizes, resized
from ..shapes.per_sample import for_one_sample, independent_samples

_ALTERED_BYTES = 2e9
"""A whole transformer as one target leaves no room for a copy of all its weights."""


@dataclass(frozen=True)
class Probe:
    """Its own tensors are made when it is run, since the GPU has no room for those of all probes."""

    label: str
    source: CapturedCall
    alter_weights: bool = False
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Those to which tensors of the source are resized."""
    change: Callable[[Call], Mapping[str, Tensor]] | None = None
    """It gives other values to some of them."""

    @property
    def size(self) -> int:
        return sum(
            math.prod(self.shapes.get(path, each.shape)) for path, each in self.source.call.tensors.items()
        )

    def call(self) -> Call:
        call = resized(self.source.restored().call, self.shapes)
        return call.with_tensors(self.change(call)) if self.change else call

    def record(self) -> CapturedCall:
        """With the outputs that were captured, if it is that very call."""
        if self.shapes or self.change:
            return CapturedCall(self.source.path, self.source.module, self.call())
        return self.source.restored()

    def weights(self) -> AbstractContextManager[None]:
        if not self.alter_weights:
            return nullcontext()
        bindings = Structure(self.source.module).bindings
        return bindings.replaced(_altered(bindings.tensors))

    def is_finite(self) -> bool:
        """Whether eager's result is."""
        with self.weights(), torch.no_grad():
            outputs = split_output(self.call().run(original_forward(self.source.module)))[1]
        return all(each.isfinite().all() for each in outputs.values())


def probes(graph: CompiledGraph, records: Sequence[CapturedCall]) -> Iterator[Probe]:
    signature = graph.signature

    def label(record: CapturedCall, note: str, sizes: Mapping[str, int] = {}) -> str:
        at = {**signature.sizes(record.call.tensor_meta()), **sizes}
        return " ".join((record.path or "the module", *(f"{axis}={size}" for axis, size in at.items()), note))

    yield from (Probe(label(record, f"call {index + 1}"), record) for index, record in enumerate(records))

    # Examples may repeat their inputs, and a weight that is zero switches off all that it multiplies.
    yield _altered_probe(records[0], label(records[0], "altered"))

    last = records[-1].restored()  # once for all the sizes: a video VAE's call has gigabytes
    unverified = {(axis, end) for axis, ends in signature.axes.items() for end in ends}
    for sizes, is_required in _corners(graph):
        if (is_required or unverified & set(sizes.items())) and signature.covers(sizes):
            unverified -= set(sizes.items())
            probe = Probe(label(last, "resized", sizes), last, shapes=signature.input_shapes(sizes))
            is_a_batch = signature.per_sample and sizes[signature.per_sample] > 1
            yield (
                _changed(probe, partial(independent_samples, dims=signature.sample_dims()))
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
        yield from probed_sizes(signature)
        return
    low, high = signature.axes[batch]
    ends = list(probed_sizes(for_one_sample(signature))) or [({}, True)]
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
    probe = Probe(label, record, alter_weights=True)
    if (everything := replace(probe, change=_apart)).is_finite():
        return everything
    return _changed(replace(probe, alter_weights=probe.is_finite()), _apart)


def _apart(call: Call) -> dict[str, Tensor]:
    """Each tensor is altered in its own way, so that one passed under two names becomes two."""
    return {path: _jittered(tensor, seed) for seed, (path, tensor) in enumerate(call.tensors.items())}


def _changed(probe: Probe, change: Callable[[Call], Mapping[str, Tensor]]) -> Probe:
    """Inputs may depend on each other, as two steps of a schedule do. One that eager needs as is stays."""

    def only(*paths: str) -> Probe:
        return replace(
            probe, change=lambda call: {path: each for path, each in change(call).items() if path in paths}
        )

    if (everything := replace(probe, change=change)).is_finite():
        return everything
    changed: list[str] = []
    for path in change(probe.call()):
        changed += [path] * only(*changed, path).is_finite()
    return only(*changed)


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
