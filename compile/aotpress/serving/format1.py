"""Gives a graph of package format 1 the operations that its manifest lacks. The usual guard does the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..core import accuracy
from ..core.calls.call import Call
from ..core.modules.structure import Structure
from ..errors import GateError, GuardError, summary
from ..format.graph import ExportedGraph
from ..lora.layers import lora_slots, without_lora
from ..tracing.cache import Tracer, Watch
from ..tracing.operations.log import UNDO
from ..tracing.weights import Weights
from .guard.candidate import Candidate
from .guard.example_call import example_call
from .guard.guard import bare_guard
from .guard.matcher import Run
from .runtime import Binary, CompiledFunction


class Format1Candidate(Candidate):
    """The first trace whose call passes a trial against eager stands for the operations of the build."""

    def __init__(self, graph: ExportedGraph, binary: Binary) -> None:
        super().__init__(graph, binary)
        self._tracer = Tracer(graph.signature, binary.environment.device, scalar_inputs=())
        self._largest = {axis: high for axis, (_, high) in graph.signature.axes.items()}
        self._passed: dict[nn.Module | None, list[Candidate]] = defaultdict(list)
        """One that was built with a LoRA serves only its own module. The others are under None."""

    def require_fit(self, module: nn.Module, watch: Watch, quantizing: bool) -> None:
        _as_built(module, self.graph.fingerprint, self.graph.unquantized_fingerprint * quantizing)

    def prepare(self, module: nn.Module, watch: Watch, both_spellings: bool) -> None:
        with example_call(module, self.graph.signature, self._largest) as call:
            upgraded = self._with_operations(module, call, self._largest, watch)
        upgraded.prepare(module, watch, both_spellings)

    def bind(self, module: nn.Module, call: Call, watch: Watch) -> Run:
        if error := self.graph.signature.mismatch(call.constants, call.tensor_meta()):
            raise error
        sizes = self.graph.signature.sizes(call.tensor_meta())
        for each in (*self._passed[None], *self._passed.get(module, ())):
            if each.graph.operations[0].holds_at(sizes):
                return each.bind(module, call, watch)
        upgraded = self._with_operations(module, call, sizes, watch)
        _require_eagers_result(upgraded, _as_built(module, self.graph.fingerprint)[0], call)
        self._passed[module if upgraded.with_lora else None].append(upgraded)
        return upgraded.bind(module, call, watch)

    def _with_operations(
        self, module: nn.Module, call: Call, sizes: Mapping[str, int], watch: Watch
    ) -> Candidate:
        graph = self.graph
        usual = self._largest if graph.signature.covers(self._largest) else sizes
        trace, snapshot = self._tracer.current(module, call, sizes, usual, None, watch)
        if trace.failure:
            raise trace.failure.after()
        reads = list(dict.fromkeys(trace.uses))
        by_path = {f"{trace.reads.steps[each].path} ({each})": snapshot.values[each] for each in reads}
        weights, (built, structure) = Weights(by_path), _as_built(module, graph.fingerprint)
        used, has_lora = list(weights.tensors.values()), bool(lora_slots(built))
        indices = {id(each): index for index, each in enumerate(used)}
        order = [indices.get(id(each)) for each in structure.bindings.tensors]
        unused = {
            place: each for place, each in enumerate(structure.bindings.tensors) if order[place] is None
        }
        copied = {index: (each, _state(each)) for index, each in enumerate(used) if index not in order}
        arguments = slice(len(used), len(used) + len(graph.signature.inputs))

        def by_place(inputs: list[Tensor]) -> list[Tensor]:
            """The native code takes all the module's tensors, and has its own copy of any from outside."""
            if any(_state(inputs[index]) != state for index, (_, state) in copied.items()):
                raise GuardError("a tensor from outside it has changed since its first call", UNDO)
            # A LoRA's settings are constants of the native code, and no trace reads them.
            rest = _as_built(module, graph.fingerprint)[1].bindings.tensors if has_lora else unused
            taken = (
                rest[place].contiguous() if index is None else inputs[index]
                for place, index in enumerate(order)
            )
            return [*taken, *inputs[arguments]]

        operations = (trace.operations(list(map(reads.index, trace.uses))),)
        changes = {"operations": operations, "weights": tuple(by_path), "weight_layout": weights.layout}
        binary = _Rearranged(self.binary, by_place)
        return Candidate(graph.model_copy(update=changes), binary, binary if has_lora else None)


class _Rearranged(Binary):
    def __init__(self, binary: Binary, arrange: CompiledFunction) -> None:
        self.environment, self._binary, self._arrange = binary.environment, binary, arrange

    def function(self, device: torch.device) -> CompiledFunction:
        native = self._binary.function(device)
        return lambda inputs: native(self._arrange(inputs))


def _require_eagers_result(upgraded: Candidate, module: nn.Module, call: Call) -> None:
    """Each ZeroGPU worker repeats the trial, so the call is cut down where the operations stay the same."""
    signature = upgraded.graph.signature
    sizes = signature.sizes(call.tensor_meta())
    sizes = {axis: min(max(low, 2), sizes[axis]) for axis, (low, _) in signature.axes.items()}
    if signature.covers(sizes) and upgraded.graph.operations[0].holds_at(sizes):
        shapes = signature.shapes(sizes)
        cut = {path: each[tuple(map(slice, shapes[path]))] for path, each in call.tensors.items()}
        call = call.with_tensors(cut) if all(cut[path].shape == shapes[path] for path in cut) else call
    try:
        checks = accuracy.compare("first call", module, call, bare_guard(module, upgraded))
        failure = next((str(check) for check in checks if not check.passed), None)
    except (GateError, RuntimeError) as error:
        failure = summary(error)
    if failure:
        raise GuardError(
            f"its code or its state has changed since the build, and so has its result ({failure})", UNDO
        )


def _as_built(module: nn.Module, *fingerprints: str) -> tuple[nn.Module, Structure]:
    """`module` without its LoRAs, or with them if the graph was built for those very ones."""
    for each in dict.fromkeys((without_lora(module), module)):
        if (structure := Structure(each)).digest in fingerprints:
            if structure.hooked:
                raise GuardError(f"`{structure.hooked}` has a forward hook, which a graph would skip", UNDO)
            return each, structure
    raise GuardError("it has other attributes than in the build", UNDO)


def _state(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
