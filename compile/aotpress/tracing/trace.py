"""One run of a module's own `forward` on fake tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from ..core.calls import Call
from ..core.collector import without_collections
from ..core.forward import original_forward, tracing_in_this_thread
from ..core.lora import without_lora
from ..core.outputs import split_output
from ..errors import GuardError, summary
from ..format.operations import Operations, TraceOptions
from ..format.signature import Signature, all_hold
from . import effects, reads
from .errors import Refusal, located
from .factors import FactorLog
from .fakes import FROM_A_CACHE, Fakes, Unread
from .operations import OperationLog
from .reads import Reads
from .recorder import Recorder
from .sizes import Sizes


class LayerCall(NamedTuple):
    """Of an `nn.Linear`."""

    position: int
    """How many operations came before."""
    read: int
    """The index of the read that finds the layer."""


@dataclass(frozen=True, eq=False)
class Trace:
    """It holds for each module on which `reads` find the same, at all sizes that satisfy `conditions`."""

    reads: Reads
    sizes: Mapping[str, int]
    conditions: tuple[str, ...]
    options: TraceOptions
    failure: str | None
    """Why the trace ended early. The other fields then say how far it got."""
    raised_in: int | None
    """For an exception, the id of the process. A fork, which may have a GPU, tries again."""
    digest: str
    checksums: str
    uses: tuple[int, ...]
    """For each use of a weight, the index of the read that finds it."""
    arguments_read: frozenset[str]
    """The tensors that it looked at in any way, and the `unread` arguments that it read after all."""
    factors: tuple[float, ...]
    """The numbers that a graph takes as inputs. They are no part of `digest`."""
    layer_calls: tuple[LayerCall, ...]
    inspects_layers: bool
    custom_operations: frozenset[str]

    def holds_at(self, sizes: Mapping[str, int]) -> bool:
        return all_hold(self.conditions, sizes)

    def operations(self, inputs: Sequence[int]) -> Operations:
        return Operations(
            digest=self.digest,
            checksums=self.checksums,
            sizes=dict(self.sizes),
            conditions=self.conditions,
            inputs=tuple(inputs),
            options=self.options,
            layer_calls=tuple(each.position for each in self.layer_calls),
        )


def first_trace(
    module: nn.Module, call: Call, signature: Signature, sizes: Mapping[str, int], device: str
) -> Trace:
    """As eager runs, or else as export does: libraries then leave out their caches and checks on values."""
    traces = []
    for compiling in (False, True):
        for autograd in (False, True):
            options = TraceOptions(compiling=compiling, autograd=autograd, positional=call.positional)
            found = trace(module, call, signature, sizes, device, options)
            if not (found.failure or "").startswith(_NEEDS_AUTOGRAD):
                break
        if not found.failure and not any(found.reads.steps[each].path == FROM_A_CACHE for each in found.uses):
            return found
        traces.append(found)
    return next((each for each in traces if not each.failure), found)


def trace(
    module: nn.Module,
    call: Call,
    signature: Signature,
    sizes: Mapping[str, int],
    device: str,
    options: TraceOptions,
    expected: Operations | None = None,
) -> Trace:
    """`call` gives all but the tensors. Whatever state the code changes is put back, and fails the trace."""
    failure, is_error = None, False
    module, symbols, layer_calls = without_lora(module), Sizes(sizes), list[LayerCall]()
    recorder = Recorder(module, lambda read: layer_calls.append(LayerCall(operations.count, read)))
    log, read = recorder.log, set[str]()
    factors = FactorLog(options.factors, log.values, call.scalars)

    def on_factor(number: float) -> Tensor | None:
        if not factors.takes(number):
            return None
        name = f"factor {len(factors.numbers)}"
        operations.name(tensor := fakes.make(name, (), torch.float32, device), name)
        return tensor

    with _isolated(options):
        fakes = Fakes(symbols, device, log, on_factor, options.autograd)
        operations = OperationLog(fakes, symbols, expected.checksums if expected else None)
        tensors = {
            path: fakes.make(path, symbols.shape(spec), getattr(torch, spec.dtype), spec.device)
            for path, spec in signature.tensors.items()
        }
        for path, tensor in tensors.items():
            operations.name(tensor, path)
        unread = {path: Unread(path, read) for path in signature.unread if path not in tensors}
        run, state = call.prepared(original_forward(module), tensors | unread)
        try:
            with fakes, operations, nullcontext() if options.autograd else _BelowAutograd():
                result = recorder.run(run)
            layout, outputs = split_output(state.outcome(result))
            for path in signature.unread:
                if path in tensors and id(tensors[path]) in fakes.touched:
                    Unread(path, read).refuse()
            results: list[Tensor] = list(map(fakes.of, outputs.values()))
            operations.write(_without_classes(layout), results, [fakes.device(each).type for each in results])
        except (Refusal, Exception) as error:  # noqa: BLE001  The model's code may raise anything.
            failure, is_error = (
                _explained(error),
                not isinstance(error, Refusal | GuardOnDataDependentSymNode),
            )

    steps = log.steps
    if changed := effects.undo(steps, log.values):
        first = min(changed)
        failure = f"it changes `{changed[first]}`"
        # Eager will go on to change it. Only a value that is made on first use can end that.
        is_unset = log.values[first] is None or log.values[first] is reads.ABSENT
        steps = steps[: first + is_unset]
    return Trace(
        reads=Reads(steps, module),
        sizes=sizes,
        conditions=symbols.conditions(),
        options=options.model_copy(update={"factors": tuple(factors.indices)}),
        failure=failure,
        raised_in=os.getpid() if is_error else None,
        digest=operations.digest,
        checksums=operations.checksums,
        uses=() if failure else tuple(operations.uses),
        arguments_read=frozenset(
            read | {path for path, each in tensors.items() if id(each) in fakes.touched}
        ),
        factors=tuple(factors.numbers),
        layer_calls=tuple(layer_calls),
        inspects_layers=recorder.inspects_layers,
        custom_operations=frozenset(operations.custom),
    )


_NEEDS_AUTOGRAD = "it runs autograd"
_BelowAutograd = torch._C._AutoDispatchBelowAutograd
"""There, composite operations such as attention arrive whole, and not as this device would carry them out."""


@contextmanager
def _isolated(options: TraceOptions) -> Iterator[None]:
    """From the modes of the caller, such as those of ZeroGPU's main process, and from other compilers."""
    compiler: Any = torch.compiler
    with ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(_pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(without_collections())
        stack.enter_context(tracing_in_this_thread())
        stack.enter_context(compiler.set_stance("force_eager"))
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        if options.autograd:
            is_recording = torch.is_grad_enabled()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(is_recording))
        if options.compiling:
            for flag in ("_is_compiling_flag", "_is_exporting_flag"):
                stack.callback(setattr, compiler, flag, getattr(compiler, flag))
                setattr(compiler, flag, True)
        yield


def _without_classes(layout: Any) -> str:
    """A script's classes move to another module when it is imported."""
    value = str(layout.value).rpartition(":")[2] if layout.kind == "record" else repr(layout.value)
    return f"{layout.kind} {value} {[(key, _without_classes(node)) for key, node in layout.items]}"


def _explained(error: BaseException) -> str:
    if isinstance(error, GuardOnDataDependentSymNode):
        return located("it branches on a tensor's values", error)
    if isinstance(error, GuardError | Refusal):
        return located(str(error), error)
    problem = _NEEDS_AUTOGRAD if "require grad" in str(error) else "it cannot be traced"
    return located(f"{problem} ({summary(error)})", error)
