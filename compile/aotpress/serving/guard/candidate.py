"""A published graph, and how it is bound to one module for calls of one shape."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from ctypes import c_float
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...core.calls.call import Call, autocast
from ...core.calls.containers import require_unshared
from ...core.calls.outputs import output_builder
from ...environment import Environment
from ...errors import GuardError
from ...format.graph import CompiledGraph, ExportedGraph
from ...format.signature import AS_BUILT
from ...tracing.cache import Watch
from ..runtime import Binary, CompiledFunction, unregistered
from .matcher import Matcher, Run
from .results import addresses
from .sparsity import sparsity_of

Fetch = Callable[[str], Path]
"""From the name of one of a package's files to a local copy."""

_MOVE = "Move the whole model to the device, as in the build."
_CONTIGUOUS = torch.contiguous_format
_device_of = attrgetter("device")
_requires_grad = attrgetter("requires_grad")


class Candidate:
    """Shared by all the modules that it may serve."""

    def __init__(self, graph: ExportedGraph, binary: Binary, with_lora: Binary | None = None) -> None:
        self.graph = graph
        self.binary = binary
        self.with_lora = with_lora
        self.matcher = Matcher(graph, binary.environment.device)

    @classmethod
    def of(cls, graph: CompiledGraph, fetch: Fetch, environment: Environment) -> Candidate:
        """Nothing is fetched before `read`, or before a call needs it."""
        files = graph.binaries.items()
        return cls(graph, *(Binary(partial(fetch, file), sha256, environment) for file, sha256 in files))

    @property
    def binaries(self) -> list[Binary]:
        return list(filter(None, (self.binary, self.with_lora)))

    def read(self) -> None:
        for binary in self.binaries:
            binary.read()

    def require_fit(self, module: nn.Module, watch: Watch, quantizing: bool) -> None:
        self.matcher.require_fit(module, watch, quantizing)

    def prepare(self, module: nn.Module, watch: Watch, both_spellings: bool) -> None:
        self.matcher.prepare(module, watch, both_spellings)

    def lora_binary(self) -> Binary:
        if self.with_lora is None:
            raise GuardError(
                "it has an unfused LoRA, and the package was built without a graph for LoRAs",
                "Build it again with `lora = true`, or fuse the LoRA before `load`.",
            )
        return self.with_lora

    def bind(self, module: nn.Module, call: Call, watch: Watch) -> Run:
        """Raises GuardError if the graph may not serve such calls. Either way, `watch` says for how long."""
        graph, call = self.graph, call.with_size_arguments(self.graph.signature.size_arguments)
        if error := graph.signature.mismatch(call.constants, meta := call.tensor_meta()):
            raise error
        if error := unregistered(graph.custom_operations):
            watch.checks.append(lambda _: unregistered(graph.custom_operations) is not None)
            raise error
        lengths = {path: call.tensors[path].contiguous() for path in call.size_arguments}
        sizes = graph.signature.sizes(meta)
        found, by_path, layers = self.matcher.inputs(module, call, sizes, watch)
        weights, paths = list(by_path.values()), sorted(graph.signature.inputs)
        devices = list(map(_device_of, weights))
        watch.checks.append(lambda _: list(map(_device_of, weights)) == devices)
        device = self._device({path: call.tensors[path] for path in paths}, by_path)
        results = self.matcher.results(module, call, sizes, found, watch)
        open_function = cache(lambda binary: self._checked(binary.function(device)))
        open_function(self.binary)
        build_output, dims = output_builder(graph.output, type(module)), graph.signature.sample_dims()
        batch = next((call.tensors[path].shape[dim] for path, dim in dims.items()), 1)
        layouts = [torch.channels_last_3d if path in graph.channels_last else _CONTIGUOUS for path in paths]
        misplaced: dict[Binary, list[int]] = {}  # at one shape, outputs are placed alike each time

        def run(call: Call) -> Any:
            if found.trace.assumptions and (reason := found.unmet(call)):
                raise GuardError(reason, AS_BUILT)
            binary, extras, given_weights = self.binary, list[Tensor](), weights
            if adapters := layers.adapters(device):
                given_weights = layers.with_biases(adapters, weights)
                binary, extras = self.lora_binary(), list(map(_packed, layers.inputs(adapters, device)))
            arguments = list(map((call.tensors | lengths).__getitem__, paths))
            if torch.is_grad_enabled() and any(map(_requires_grad, (*arguments, *given_weights, *extras))):
                raise GuardError("gradients are being recorded", "Call it under `torch.no_grad()`.")
            if graph.sparse_attention:
                extras[:0] = sparsity_of(module, device)
            if graph.factor_count:
                extras[:0] = _scalar_inputs(found.scalar_inputs(call), device)

            def inputs(arguments: Iterable[Tensor]) -> list[Tensor]:
                # Native code does not check strides. For a contiguous tensor this copies nothing.
                return [*map(Tensor.contiguous, given_weights), *map(_packed, arguments, layouts), *extras]

            def compute(inputs: list[Tensor]) -> list[Tensor]:
                if not call.autocast:
                    return open_function(binary)(inputs)
                with autocast(dict.fromkeys(call.autocast)):  # the graph already holds the casts
                    return open_function(binary)(inputs)

            if batch > 1:
                samples = (call.sample(index, dims) | lengths for index in range(batch))
                outputs = [compute(inputs(map(each.__getitem__, paths))) for each in samples]
                return build_output(iter(results.joined(outputs, call)))
            if binary in misplaced:
                return build_output(iter(results.of(compute(inputs(arguments)), misplaced[binary], call)))
            taken = addresses(given := inputs(arguments))
            misplaced[binary] = results.misplaced(first := compute(given), taken)
            return build_output(iter(results.of(first, misplaced[binary], call)))

        return _assigning(run, found.snapshot.ids) if graph.output.kind == "stateful" else run

    def _checked(self, function: CompiledFunction) -> CompiledFunction:
        def checked(inputs: list[Tensor]) -> list[Tensor]:
            *outputs, is_valid = function(inputs)
            if not is_valid:
                raise GuardError("an index is out of range, or an integer is divided by zero")
            return outputs

        return checked if self.graph.checks_values else function

    def _device(self, arguments: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> torch.device:
        """The one device that the graph runs on. Arguments may also be on the CPU, as the signature says."""
        devices = {path: each.device for path, each in arguments.items() if each.device.type != "cpu"}
        for path, weight in weights.items():
            if path not in self.graph.host_weights:
                devices[path] = weight.device
            elif weight.device.type != "cpu":
                raise GuardError(f"`{path}` is on {weight.device}, built for the CPU", _MOVE)
        device = next(iter(devices.values()), torch.device("cpu"))
        for path, other in devices.items():
            if other != device:
                raise GuardError(f"`{path}` is on {other}, and the rest on {device}", _MOVE)
        if device.type not in ("cpu", "cuda"):
            raise GuardError(f"the weights are on {device}", _MOVE)
        return device


def _assigning(run: Run, read: Collection[int]) -> Run:
    """Puts the state that a graph returns into the caller's containers. `read` are the module's own ids."""

    def run_and_assign(call: Call) -> Any:
        require_unshared((state := call.state()).containers, read)
        outcome: Any = run(call)
        state.assign(outcome.assignments)
        return outcome.result

    return run_and_assign


def _scalar_inputs(numbers: Iterable[float] | None, device: torch.device) -> list[Tensor]:
    """Eager rounds a factor to float32 too, and one beyond its range to infinity."""
    if numbers is None:
        raise GuardError("a number that its code reads has changed during the call")
    rounded = (c_float(each).value for each in numbers)
    return [torch.full((), each, dtype=torch.float32, device=device) for each in rounded]


def _packed(tensor: Tensor, layout: torch.memory_format = _CONTIGUOUS) -> Tensor:
    """Kernels also count on 16-byte alignment, which a slice may lack."""
    tensor = tensor.contiguous(memory_format=layout)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
