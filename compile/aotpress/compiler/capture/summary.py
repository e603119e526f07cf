"""What traces tell a build about a module: the weights and arguments that it uses, and its operations."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...core.calls.call import Call, autocast
from ...core.modules.structure import Structure
from ...errors import GuardError
from ...format.operations import Operations
from ...format.signature import Signature, is_scalar
from ...tracing.cache import Tracer, Watch
from ...tracing.trace import Trace
from ...tracing.weights import Weights


@dataclass(frozen=True)
class TraceSummary:
    """A trace of one module on one call, with the weights, layers and numbers that it used."""

    trace: Trace
    uses: list[Tensor]
    """The weight of each use."""
    layers: list[nn.Linear]
    """One for each call of a linear layer."""
    scalar_inputs: tuple[float, ...]

    @classmethod
    def of(cls, module: nn.Module, call: Call, device: str, unread: Collection[str] = ()) -> TraceSummary:
        return cls.at(module, call, device, call.signature(unread), {})

    @classmethod
    def at(
        cls, module: nn.Module, call: Call, device: str, signature: Signature, sizes: Mapping[str, int]
    ) -> TraceSummary:
        with torch.no_grad(), autocast(call.autocast):
            found = Tracer(signature, device).current(module, call, sizes, sizes, None, Watch())
        trace, values = found.trace, found.snapshot.values
        layers = [values[each.read] for each in trace.layer_calls]
        return cls(trace, [values[read] for read in trace.uses], layers, found.scalar_inputs(call) or ())

    def weights(self) -> dict[str, Tensor]:
        """Each once, by path, in the order of their first use. Raises GuardError if the trace failed."""
        if self.trace.failure:
            raise self.trace.failure.after()
        found: dict[str, Tensor] = {}
        for read, tensor in dict(zip(self.trace.uses, self.uses, strict=True)).items():
            path = self.trace.reads.steps[read].path
            found[f"{path} ({len(found)})" if path in found else path] = tensor
        return found

    def sharing_key(self) -> object:
        """Equal where one graph serves both."""
        layout = Weights({str(index): each for index, each in enumerate(self.uses)}).layout
        return (self.trace.digest, layout, [each.device for each in self.uses])


def unread_arguments(module: nn.Module, call: Call, device: str) -> set[str]:
    """The tensors, numbers and strings of which the code sees only that they are not None."""
    whole = TraceSummary.of(module, call, device).trace
    if whole.failure:
        return set()
    tensors = call.tensors.keys() - whole.arguments_read
    scalars = {path for path, constant in call.constants.items() if is_scalar(constant)}
    while scalars:
        without = TraceSummary.of(module, call, device, scalars).trace
        if not without.failure and without.digest == whole.digest:
            break
        scalars -= scalars & without.arguments_read or scalars
    return tensors | scalars


def recorded_operations(
    module: nn.Module,
    call: Call,
    device: str,
    signature: Signature,
    weights: Mapping[str, Tensor],
    scalar_inputs: Sequence[float],
    sizes: Iterable[Mapping[str, int]],
) -> Iterator[Operations]:
    """As few as cover all of `sizes`. The first must hold, and the gate finds out if another is missing."""
    indices = {id(tensor): index for index, tensor in enumerate(weights.values())}
    traces: list[Trace] = []
    for each in sizes:
        if any(trace.holds_at(each) for trace in traces):
            continue
        found = TraceSummary.at(module, call, device, signature, each)
        is_alike = set(map(id, found.uses)) == indices.keys() and found.scalar_inputs == tuple(scalar_inputs)
        if not found.trace.failure and is_alike:
            yield found.trace.operations([indices[id(tensor)] for tensor in found.uses])
        elif not traces:
            failure = found.trace.failure or GuardError(
                "it uses other weights or numbers each time that it is called"
            )
            raise failure.after()
        traces.append(found.trace)


def untied(module: nn.Module) -> AbstractContextManager[None]:
    """Each layer with a tensor of its own, so that the graph also serves a model without tied weights."""
    bindings, seen, tensors = Structure(module).bindings, set(), []
    for tensor in bindings.tensors:
        is_parameter = isinstance(tensor, nn.Parameter)
        alias = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor.detach()
        tensors.append(alias if id(tensor) in seen else tensor)
        seen.add(id(tensor))
    return bindings.replaced(tensors)
