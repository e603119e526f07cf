"""Turns the LoRAs that a module has at the moment of a call into inputs of its graph.

Nothing of a LoRA is kept between calls, so it may be replaced, or overwritten in place, at any time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import GuardError
from ..precision.linear import LINEARS
from ..tracing.reads import steps as reads
from ..tracing.reads.snapshot import Snapshot
from ..tracing.trace import Trace
from .layers import HOOK, MAX_RANK, RANK_STEP, LoraInputs, base_of
from .peft_layers import FUSE, is_intercepted, layer_class

Adapters = dict[nn.Linear, Sequence[Any]]
"""For each layer, its `Adapter`s."""


class LinearLayers:
    """Those that one module's trace called. `expected` says where in the operations the build called them."""

    def __init__(self, trace: Trace, snapshot: Snapshot, expected: Sequence[int]) -> None:
        self._trace = trace
        self._snapshot = snapshot
        self._called: list[nn.Linear] = [snapshot.values[each.read] for each in trace.layer_calls]
        self._is_as_built = [each.position for each in trace.layer_calls] == list(expected)
        # The hooks of the module itself run around its graph.
        inner = dict.fromkeys(each for each in snapshot.values[1:] if type(each) in LINEARS)
        inner.pop(snapshot.values[0], None)
        self._hooks: list[tuple[nn.Linear, Any]] = [(layer, layer._forward_hooks) for layer in inner]
        self._replaced_forwards = {layer for layer in inner if "forward" in vars(layer)}

    def adapters(self, device: torch.device | None = None) -> Adapters:
        """For the layers that have active ones. Raises GuardError if a graph cannot stand for them."""
        places = self._snapshot.layers
        wrappers = {layer: held for mapping, key, layer in places if (held := mapping[key]) is not layer}
        found = {layer: hook.on(device) for layer, hooks in self._hooks if (hook := hooks.get(HOOK))}
        if not (wrappers or found):
            return found
        if self._trace.inspects_layers:
            raise GuardError(
                "it has a LoRA, and its code does more with a linear layer than to call it", FUSE
            )
        is_consistent = all(mapping[key] is wrappers.get(layer, layer) for mapping, key, layer in places)
        classes = {cls: layer_class(cls) for cls in set(map(type, wrappers.values()))}
        for layer, wrapper in wrappers.items():
            try:
                if adapters := classes[type(wrapper)].adapters(wrapper):
                    if is_intercepted(layer) or layer in self._held_elsewhere or not is_consistent:
                        raise GuardError("has a LoRA, and also a hook or a second name")
                    found[layer] = [*found.get(layer, ()), *adapters]
            except GuardError as error:
                raise GuardError(f"`{self._path(layer)}` {error.cause}", error.cure or FUSE) from None
        if found and not (self._is_as_built and self._replaced_forwards.isdisjoint(found)):
            raise GuardError("it has a LoRA, and calls its linear layers otherwise than in the build", FUSE)
        return found

    def with_biases(self, adapters: Adapters, weights: list[Tensor]) -> list[Tensor]:
        """The graph's weights, where a layer's bias also has those of its adapters."""
        sums: dict[int, Tensor] = {}
        for layer, some in adapters.items():
            if not (biased := [each for each in some if each.bias is not None]):
                continue
            if layer not in self._with_own_bias or any(
                each.bias.shape != layer.bias.shape for each in biased
            ):
                raise GuardError(f"`{self._path(layer)}` has a LoRA with a bias, and none of its own", FUSE)
            total = sum((each.bias.float() * each.scale for each in biased), layer.bias)
            sums[id(layer.bias)] = total.to(layer.bias.dtype)
        return [sums.get(id(each), each) for each in weights] if sums else weights

    def inputs(self, adapters: Adapters, device: torch.device) -> list[Tensor]:
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()

        def filled(size: int, value: float, dtype: torch.dtype) -> Tensor:
            if is_capturing:  # a CUDA graph fills its tensors only when it is replayed
                return torch.full((size,), value, dtype=dtype, device=device)
            return _constant(size, value, dtype, device)

        def scales(rank: int, scale: float | Tensor) -> Tensor:
            return (
                scale.to(device, torch.float32).expand(rank)
                if isinstance(scale, Tensor)
                else filled(rank, scale, torch.float32)
            )

        def joined(layer: nn.Linear) -> LoraInputs:
            (outputs, inputs), dtype = self._layouts[layer]
            parts, total = [], 0
            for down, up, scale, _ in adapters.get(layer, ()):
                total += (rank := down.shape[0])
                shapes = (down.shape, up.shape) == ((rank, inputs), (outputs, rank))
                if not (shapes and down.device == up.device == device):
                    raise GuardError(
                        f"`{self._path(layer)}` has a LoRA of another size, or on another device", FUSE
                    )
                if not down.dtype == up.dtype == dtype:
                    down, up = down.to(dtype), up.to(dtype)
                parts.append(LoraInputs(down, up, scales(rank, scale)))
            if total > MAX_RANK:
                raise GuardError(
                    f"`{self._path(layer)}` has LoRAs of rank {total} in all, above {MAX_RANK}", FUSE
                )
            if missing := -total % RANK_STEP if total else RANK_STEP:
                zeros = filled(RANK_STEP * self._widest, 0, dtype)
                down = zeros.as_strided((missing, inputs), (inputs, 1))
                up = zeros.as_strided((outputs, missing), (missing, 1))
                parts.append(LoraInputs(down, up, scales(missing, 0)))
            if len(parts) == 1:
                return parts[0]
            return LoraInputs(*map(torch.cat, zip(*parts, strict=True), (0, 1, 0)))

        return [tensor for layer in self._called for tensor in joined(layer)]

    @cached_property
    def _layouts(self) -> dict[nn.Linear, tuple[torch.Size, torch.dtype]]:
        """The snapshot holds these for as long as this object is in use."""
        return {layer: (layer.weight.shape, layer.weight.dtype) for layer in self._called}

    @cached_property
    def _with_own_bias(self) -> set[nn.Linear]:
        """Those whose bias nothing else uses."""
        uses = Counter(id(self._snapshot.values[read]) for read in self._trace.uses)
        return {layer for layer, calls in Counter(self._called).items() if uses[id(layer.bias)] == calls}

    @cached_property
    def _widest(self) -> int:
        return max(max(shape) for shape, _ in self._layouts.values())

    @cached_property
    def _held_elsewhere(self) -> set[nn.Linear]:
        """Such as in a list, where peft has not replaced them."""
        steps, values = self._trace.reads.steps, self._snapshot.values

        def is_in_a_mapping(step: reads.Read) -> bool:
            return step.getter is reads.entry or (
                step.getter is getitem and isinstance(values[steps[step.owner].owner], dict)
            )

        layers = ((step, each) for step, each in zip(steps, values, strict=True) if type(each) in LINEARS)
        return {layer for step, layer in layers if not is_in_a_mapping(step)}

    def _path(self, layer: nn.Linear) -> str:
        found = zip(self._trace.reads.steps, self._snapshot.values, strict=True)
        return next(step.path for step, value in found if value is layer)


@lru_cache(maxsize=256)
def _constant(size: int, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The copy waits for the GPU, so that any stream may read the result."""
    return torch.full((size,), value, dtype=dtype, device="cpu").to(device)


def uncovered_adapter(module: nn.Module) -> GuardError | None:
    """In the user's terms, what may be behind a trace or a structure that does not fit."""
    for path, each in module.named_modules(prefix="self"):
        home, base = type(each).__module__.split("."), each._modules.get("base_layer")
        if home[:2] == ["peft", "tuners"] and base is not None and base_of(each) is each:
            what = f"a {home[2]} adapter around a {type(base).__name__}"
            return GuardError(f"`{path}` has {what}, which is no plain LoRA on a linear layer", FUSE)
    return None
