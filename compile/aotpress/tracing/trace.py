"""One run of a module's own `forward` on fake tensors."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..core.calls.call import Call
from ..core.calls.containers import items_of
from ..core.calls.layouts import Layout
from ..core.calls.outputs import split_output
from ..core.modules.forward import original_forward
from ..core.stack import in_one_chunk
from ..core.values import NUMBERS
from ..errors import GuardError
from ..format.operations import Operations, TraceOptions
from ..format.signature import Signature, all_hold
from ..lora.layers import without_lora
from .errors import NEEDS_AUTOGRAD, ConcurrentChange, Refusal, Write, explained
from .isolation import isolated, leaving_modes_as_they_are
from .operations.fakes import Fakes, Unread, address
from .operations.log import OperationLog
from .operations.results import Placement, placements
from .operations.scalar_inputs import ScalarInputLog
from .operations.sizes import Sizes
from .reads.arguments import ArgumentLog, Assumption
from .reads.log import ReadLog
from .reads.snapshot import Snapshot
from .reads.steps import Reads
from .reads.variables import Variables
from .recorder.events import Recorder
from .recorder.signals import DeferredSignals


class LayerCall(NamedTuple):
    """One call of an `nn.Linear`."""

    position: int
    """How many operations came before."""
    read: int
    """The index of the read that finds the layer."""


@dataclass(frozen=True)
class Subject:
    """What is traced: a module, on a kind of call."""

    module: nn.Module
    call: Call
    """It gives all but the tensors."""
    signature: Signature
    device: str
    spelling: int
    layouts: Mapping[str, Layout] | None = None
    """The layouts of the arguments that are not contiguous. With None, weights count as contiguous."""


def stride_axis(path: str, dim: int) -> str:
    """Among the sizes of a trace, the name of a stride that the sizes do not give."""
    return f"stride_{path.encode().hex()}_{dim}"


@dataclass(frozen=True, eq=False)
class Trace:
    """It holds for each module on which `reads` find the same, at all sizes that satisfy `conditions`."""

    reads: Reads
    variables: Variables
    assumptions: tuple[Assumption, ...]
    sizes: Mapping[str, int]
    conditions: tuple[str, ...]
    options: TraceOptions
    failure: GuardError | None
    """Why the trace ended early. The other fields then say how far it got."""
    raised_in: int | None
    """For an exception, the id of the process. A fork, which may have a GPU, tries again."""
    was_disturbed: bool
    """By another thread, so that it holds for no module."""
    spelling: int
    digest: str
    checksums: str
    uses: tuple[int, ...]
    """For each use of a weight, the index of the read that finds it."""
    arguments_read: frozenset[str]
    """The tensors that it looked at in any way, and the `unread` arguments that it read after all."""
    placements: tuple[Placement, ...]
    reads_strides: bool
    may_copy: bool
    """Whether other strides could make a result a view that is a copy here, or the reverse."""
    layer_calls: tuple[LayerCall, ...]
    inspects_layers: bool
    custom_operations: frozenset[str]
    asks_if_compiling: str | None
    """The line of the model's own code that does."""

    def holds_at(self, sizes: Mapping[str, int]) -> bool:
        return all_hold(self.conditions, sizes)

    def scalar_inputs(self, snapshot: Snapshot, call: Call) -> tuple[float, ...] | None:
        """The numbers that a graph takes as inputs now. None if the code would take another path."""
        if (found := snapshot.numbers()) is None:
            return None
        found.update(call.scalars.items())
        return self.variables.scalar_inputs_for(found)

    def operations(self, inputs: Sequence[int]) -> Operations:
        return Operations(
            spelling=self.spelling,
            digest=self.digest,
            checksums=self.checksums,
            sizes=dict(self.sizes),
            conditions=self.conditions,
            inputs=tuple(inputs),
            options=self.options,
            layer_calls=tuple(each.position for each in self.layer_calls),
        )


def first_trace(
    subject: Subject, sizes: Mapping[str, int], scalar_inputs: tuple[int, ...] | None = None
) -> Trace:
    """As eager runs, or else as export does: libraries then leave out their caches and checks on values."""
    traces = []
    for compiling in (False, True):
        for autograd in (False, True):
            options = TraceOptions(
                compiling=compiling,
                autograd=autograd,
                positional=subject.call.positional,
                factors=scalar_inputs,
            )
            found = trace(subject, sizes, options)
            if not str(found.failure).startswith(NEEDS_AUTOGRAD):
                break
        if found.was_disturbed or not (found.failure or any(map(found.reads.is_from_a_cache, found.uses))):
            return found
        traces.append(found)
    return next((each for each in traces if not each.failure), traces[0 if found.asks_if_compiling else -1])


def trace(
    subject: Subject, sizes: Mapping[str, int], options: TraceOptions, expected: Operations | None = None
) -> Trace:
    """It ends before the code changes anything that existed before the call."""
    found = _trace(subject, sizes, options, expected)
    if found.failure or not found.asks_if_compiling:
        return found
    # A graph is what the code does while it is exported, and eager has to do the same.
    other = _trace(
        subject, sizes, found.options.model_copy(update={"compiling": not options.compiling}), None
    )
    if not other.failure and other.digest == found.digest and not options.compiling:
        return found
    failure = GuardError(
        f"it does something else while it is compiled, at {found.asks_if_compiling}",
        "Make the same operations whatever `torch.compiler.is_compiling()` says.",
    )
    return replace(found, failure=failure, uses=(), was_disturbed=other.was_disturbed)


@in_one_chunk
def _trace(
    subject: Subject, sizes: Mapping[str, int], options: TraceOptions, expected: Operations | None
) -> Trace:
    module, call, signature = without_lora(subject.module), subject.call, subject.signature
    symbols, log, arguments, read = Sizes(sizes), ReadLog(module), ArgumentLog(), set[str]()
    scalar_inputs, layer_calls = ScalarInputLog(options.factors, log.values, call.scalars), list[LayerCall]()
    error: BaseException | None = None
    placed, may_copy = tuple[Placement, ...](), False
    for path in signature.factors:
        if type(call.scalars.get(path)) in NUMBERS:
            log.variables.add(call.at(path), path)

    def on_scalar(number: float) -> Tensor | None:
        if not scalar_inputs.takes(number):
            return None
        log.variables.take_as_input(number)
        name = f"factor {len(scalar_inputs.numbers)}"
        operations.name(tensor := fakes.make(name, (), torch.float32, subject.device), name)
        return tensor

    def on_linear(index: int) -> None:
        layer_calls.append(LayerCall(operations.count, index))

    with DeferredSignals() as signals, isolated(options):
        recorder = Recorder(log, arguments, signals, on_linear)
        with_strides = subject.layouts is not None
        fakes = Fakes(symbols, subject.device, log, arguments, on_scalar, options.autograd, with_strides)
        operations = OperationLog(fakes, symbols, expected.checksums if expected else None, subject.spelling)
        tensors = {path: _argument(path, subject, fakes, symbols) for path in signature.tensors}
        for path, tensor in tensors.items():
            operations.name(tensor, path)
        unread = {path: Unread(path, read) for path in signature.unread if path not in tensors}
        run, state = call.prepared(original_forward(module), tensors | unread)
        arguments.add(tensors | state.all_containers)
        try:
            context, below = contextvars.copy_context(), nullcontext if options.autograd else _BelowAutograd
            with leaving_modes_as_they_are(context), fakes, operations, below():
                result = context.run(recorder.run, run)
            layout, outputs = split_output(outcome := state.outcome(result))
            recorder.uses.use(*_constants(outcome))
            for path in signature.unread:
                if path in tensors and id(tensors[path]) in fakes.touched:
                    Unread(path, read).refuse()
            results: list[Tensor] = list(map(fakes.of, outputs.values()))
            operations.write(_without_classes(layout), results, [fakes.device(each).type for each in results])
            placed = tuple(placements(results, tensors, fakes, symbols))
            may_copy = any(address(each) in fakes.maybe_copies for each in results)
        except (Refusal, Exception) as raised:  # noqa: BLE001  The model's code may raise anything.
            error = recorder.error or raised
    if recorder.interruption:
        raise recorder.interruption

    count = error.outdated or len(log.steps) if isinstance(error, Write) else len(log.steps)
    variables, free = log.variables.result(count)
    watched = {each for each in variables.sources() if isinstance(each, int) and each < count}
    is_final = error is None or isinstance(error, Refusal | GuardOnDataDependentSymNode)
    return Trace(
        reads=Reads(log.steps[:count], log.values[:count], free, watched),
        variables=replace(variables, scalar_inputs=()) if error else variables,
        assumptions=tuple(arguments.assumptions.values()),
        sizes=sizes,
        conditions=symbols.conditions(),
        options=options.model_copy(update={"factors": tuple(scalar_inputs.indices)}),
        failure=explained(error) if error else None,
        raised_in=None if is_final else os.getpid(),
        was_disturbed=isinstance(error, ConcurrentChange),
        spelling=subject.spelling,
        digest=operations.digest,
        checksums=operations.checksums,
        uses=() if error else tuple(operations.uses),
        arguments_read=frozenset(
            read | {path for path, each in tensors.items() if id(each) in fakes.touched}
        ),
        placements=placed,
        reads_strides=fakes.reads_strides,
        may_copy=may_copy,
        layer_calls=tuple(layer_calls),
        inspects_layers=recorder.uses.inspects_layers,
        custom_operations=frozenset(operations.custom),
        asks_if_compiling=recorder.asks_if_compiling,
    )


_BelowAutograd = torch._C._AutoDispatchBelowAutograd
"""There, composite operations such as attention arrive whole, and not as this device would carry them out."""


def _argument(path: str, subject: Subject, fakes: Fakes, symbols: Sizes) -> Tensor:
    spec, layout = subject.signature.tensors[path], (subject.layouts or {}).get(path)
    shape = symbols.shape(spec)
    strides = layout.strides(shape, lambda dim: symbols.of(stride_axis(path, dim))) if layout else None
    return fakes.make(path, shape, getattr(torch, spec.dtype), spec.device, strides)


def _constants(value: Any) -> list[Any]:
    """A graph returns them as they were in the build. It also reads the containers on the way."""
    children = items_of(value)
    return [value, *(each for _, child in children or () for each in _constants(child))]


def _without_classes(layout: Any) -> str:
    """A script's classes move to another module when it is imported."""
    value = str(layout.value).rpartition(":")[2] if layout.kind == "record" else repr(layout.value)
    return f"{layout.kind} {value} {[(key, _without_classes(node)) for key, node in layout.items]}"
