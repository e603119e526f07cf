"""Reads the adapters out of peft's LoRA layers, and makes sure that peft's code only adds them.

A trace for each LoRA would cost more than a request. So a class of layer is traced once, on a small
specimen in each state, and after that only the state is read.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core.calls.call import Call, is_plain
from ..core.modules.forward import original_forward
from ..errors import GuardError
from ..format.operations import SPELLING, TraceOptions
from ..tracing.cache import tracing_lock
from ..tracing.reads import steps as reads
from ..tracing.reads.snapshot import Snapshot
from ..tracing.trace import Subject, Trace, trace
from .layers import Adapter, is_lora_hook


@dataclass(frozen=True)
class LayerClass:
    """What the traces of one class's specimens showed. It holds while `snapshot` does."""

    failure: str | None
    snapshot: Snapshot
    unexpected: frozenset[str]
    """Attributes that the code looks for, and that a specimen does not have."""

    def adapters(self, layer: Any) -> list[Adapter]:
        """Those that `layer` adds to its base layer's result now. Raises GuardError if it does more."""
        state, children = layer.__dict__, layer._modules
        if self.failure:
            raise GuardError(f"has a LoRA layer whose code aotpress does not know ({self.failure})", _UPGRADE)
        if not state.keys().isdisjoint(self.unexpected) or is_intercepted(layer):
            raise GuardError(
                "has a LoRA layer with a hook, or with settings that aotpress does not know", FUSE
            )
        if state["_disable_adapters"] and state["merged_adapters"]:
            raise GuardError(
                "has a LoRA that is both fused and disabled", "Call `unfuse_lora` before `disable_lora`."
            )
        if state["_disable_adapters"] or state["merged_adapters"]:
            return []
        names, present = state["_active_adapter"], children["lora_A"]._modules
        found = []
        for name in [names] if type(names) is str else names:
            if name in present and not _is_zero((adapter := _adapter(state, name)).scale):
                found.append(adapter)
        return found


FUSE = "Call `fuse_lora` before `load`, which puts it in the weights."
_UPGRADE = "Upgrade aotpress, or pin the peft that it was tested with."
_NONE: Mapping[str, Any] = {}
_classes: dict[type, LayerClass] = {}


def layer_class(cls: type) -> LayerClass:
    known = _classes.get(cls)
    if known is None or not known.snapshot.is_unchanged():
        known = _classes[cls] = _examined(cls)
    return known


def prepare() -> None:
    """Trace now the classes that a LoRA would get, if the program has imported peft."""
    if cls := getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None):
        for each in (cls, *cls.__subclasses__()):
            layer_class(each)


def is_intercepted(module: nn.Module) -> bool:
    state = module.__dict__
    has_hooks = state["_forward_hooks"] and not is_lora_hook(state["_forward_hooks"])
    return bool(has_hooks or state["_forward_pre_hooks"] or "forward" in state)


def _is_zero(scale: float | Tensor) -> bool:
    """A tensor is not asked, since that would wait for the GPU."""
    return not (scale if type(scale) is float else isinstance(scale, Tensor) or scale)


def _adapter(state: dict[str, Any], name: str) -> Adapter:
    """It runs for each layer before each call, so it goes past `nn.Module.__getattr__`."""
    children, scale = state["_modules"], state["scaling"][name]
    down, up = children["lora_A"]._modules[name], children["lora_B"]._modules[name]
    dropout = children["lora_dropout"]._modules[name]
    if state.get("use_dora", _NONE).get(name):
        raise GuardError(f"has the adapter {name!r}, which is a DoRA")
    if variant := state.get("lora_variant", _NONE).get(name):
        raise GuardError(f"has the adapter {name!r}, which is a {type(variant).__name__} and no plain LoRA")
    if not (type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.training)):
        raise GuardError(
            f"has the adapter {name!r}, whose dropout is in training mode", "Call `.eval()` after loading it."
        )
    if is_intercepted(dropout):
        raise GuardError(f"has the adapter {name!r}, whose dropout has a hook")
    if not (
        type(scale) is float
        or (scale.ndim == 0 if isinstance(scale, Tensor) else isinstance(scale, int | float))
    ):
        raise GuardError(f"has the adapter {name!r}, whose scale is no plain LoRA's")
    if _tensor(down, "bias", name) is not None:
        raise GuardError(f"has the adapter {name!r}, which has a bias on its input and is no plain LoRA")
    return Adapter(
        _tensor(down, "weight", name), _tensor(up, "weight", name), scale, _tensor(up, "bias", name)
    )


def _tensor(layer: Any, attribute: str, name: str) -> Any:
    if type(layer) is not nn.Linear or is_intercepted(layer):
        raise GuardError(f"has the adapter {name!r}, whose layers have hooks or are no plain LoRA's")
    state = layer.__dict__
    tensor = state[attribute] if attribute in state else state["_parameters"].get(attribute)
    if tensor is not None and not is_plain(tensor):
        raise GuardError(f"has the adapter {name!r}, whose matrices are no plain LoRA's")
    return tensor


def _examined(cls: type) -> LayerClass:
    failures, unexpected = [], set[str]()
    steps, all_values = list[reads.Read](), list[Any]()
    for changes in ({}, {"merged_adapters": ["a"]}, {"_disable_adapters": True}):
        specimen = _specimen(cls, changes)
        found = _traced(specimen)
        wanted = _traced(
            _Reference(specimen, LayerClass(None, Snapshot((), ()), frozenset()).adapters(specimen))
        )
        if found.failure or found.digest != wanted.digest:
            failures.append(found.failure.cause if found.failure else "it runs other operations")
        if values := found.reads.values(specimen):
            steps += (each._replace(owner=each.owner + len(all_values)) for each in found.reads.steps)
            all_values += values
            for owner, getter, keys, _ in found.reads.steps:
                if getter is reads.any_of and values[owner] is vars(specimen):
                    unexpected |= keys
        else:
            failures.append("what it reads keeps changing")
    return LayerClass(next(iter(failures), None), Snapshot(steps, all_values), frozenset(unexpected))


def _specimen(cls: type, changes: dict[str, Any]) -> nn.Module:
    """It has just the attributes that `adapters` accounts for. Its matrices differ in shape."""

    def linear(inputs: int, outputs: int, bias: bool = False) -> Any:
        return nn.utils.skip_init(nn.Linear, inputs, outputs, bias, dtype=torch.float32)

    ranks = {"a": 2, "idle": 4, "b": 6}
    layer: nn.Module = object.__new__(cls)
    nn.Module.__init__(layer)
    layer.base_layer = linear(3, 5, bias=True)
    layer.lora_A = nn.ModuleDict({name: linear(3, rank) for name, rank in ranks.items()})
    layer.lora_B = nn.ModuleDict({name: linear(rank, 5, bias=name == "b") for name, rank in ranks.items()})
    layer.lora_dropout = nn.ModuleDict({name: nn.Dropout().eval() for name in ranks})
    vars(layer).update(
        scaling={name: rank / 16 for name, rank in ranks.items()},
        use_dora=dict.fromkeys(ranks, False),
        lora_variant={},
        merged_adapters=[],
        cast_input_dtype_enabled=True,
        _active_adapter=["b", "elsewhere", "a"],
        _disable_adapters=False,
    )
    vars(layer).update(changes)
    return layer


class _Reference(nn.Module):
    def __init__(self, layer: Any, adapters: Sequence[Adapter]) -> None:
        super().__init__()
        self.base, self.adapters = (layer.base_layer.weight, layer.base_layer.bias), adapters

    def forward(self, x: Tensor) -> Tensor:
        linear = nn.functional.linear
        result = linear(x, *self.base)
        for down, up, scale, bias in self.adapters:
            result = result + linear(linear(nn.functional.dropout(x, training=False), down), up, bias) * scale
        return result


def _traced(module: nn.Module) -> Trace:
    x = torch.empty(7, 3, dtype=torch.float32, device="cpu")
    call = Call.bind(inspect.signature(original_forward(module)), (x,), {})
    with tracing_lock, torch.no_grad():
        return trace(
            Subject(module, call, call.signature(), "cpu", SPELLING),
            {},
            TraceOptions(positional=1, factors=()),
        )
