"""Reads a LoRA in any layout, by letting diffusers load it into a copy of the pipeline without weights."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core import locks
from ..core.modules.components import components, named_modules
from ..errors import LoraError
from ..hub import requests
from ..precision.linear import SETTINGS, QuantizedLinear
from .layers import Adapter

_NAME = "converted"
_LEFT_OUT = (
    *("fuse_lora", "load_lora_adapter"),
    *("forward", "__getstate__", "_hf_hook", "_old_forward", "_diffusers_hook", *SETTINGS),
    *("peft_config", "_hf_peft_config_loaded", "_prepare_lora_hotswap_kwargs", "_compiled_call_impl"),
)
_DOWN = re.compile(r"(lora_A|down)(\.\w+)?\.weight$")
_OTHER_CURE = "Load it with `load_lora_weights`."


def converted(pipe: Any, source: str, options: Mapping[str, Any]) -> dict[str, Adapter]:
    """By the paths that the layers have without peft's."""
    twin, keys = copy.copy(pipe), list[str]()
    with torch._C.DisableTorchFunction():  # ZeroGPU's emulation refuses to look at a packed weight
        vars(twin).update({name: _without_weights(each) for name, each in components(pipe).items()})
    before = _weights(twin)

    def read(*args: Any, **kwargs: Any) -> Any:
        request = partial(pipe.lora_state_dict, *args, **kwargs)
        found = request() if Path(source).is_dir() else requests.call(f"read {source}", request)
        keys.extend(found[0] if isinstance(found, tuple) else found)
        after_the_download.close()  # in case it reads twice
        after_the_download.enter_context(locks.empty_weights)
        return found

    vars(twin)["lora_state_dict"] = read
    with ExitStack() as after_the_download:
        twin.load_lora_weights(source, adapter_name=_NAME, low_cpu_mem_usage=True, **options)
    if not before.items() <= _weights(twin).items():
        raise LoraError("it also replaces weights of the model, as a Control LoRA does", _OTHER_CURE)
    layers = {path: each for path, each in named_modules(twin).items() if _is_pefts(each)}
    adapters = {path: _adapter(path, layer) for path, layer in layers.items()}
    if not adapters or len(adapters) < (count := len(list(filter(_DOWN.search, keys)))):
        share = f"{len(adapters)} of its {count}" if adapters else "none of its"
        raise LoraError(f"this pipeline has {share} layers", "Use a LoRA that was trained for this model.")
    return adapters


def unwrapped(layer: Any) -> Any:
    """The model's own layer, where peft has put one of its own."""
    return layer.get_base_layer() if _is_pefts(layer) else layer


def _is_pefts(layer: nn.Module) -> bool:
    return "base_layer" in layer._modules and hasattr(layer, "get_base_layer")


def _adapter(path: str, layer: Any) -> Adapter:
    base = layer.get_base_layer()
    is_a_convolution = isinstance(base, nn.Conv1d | nn.Conv2d | nn.Conv3d) and base.groups == 1
    is_plain = _NAME in getattr(layer, "lora_A", ()) and not layer.lora_variant
    if not (is_plain and (isinstance(base, nn.Linear) or is_a_convolution)):
        raise LoraError(f"at `{path}` it is no plain LoRA, but a DoRA, a LoKr or the like", _OTHER_CURE)
    down, up = layer.lora_A[_NAME], layer.lora_B[_NAME]
    if any(each.is_meta for each in (*down.parameters(), *up.parameters())):
        raise LoraError(f"it lacks a matrix or a bias for `{path}`", "Download it again.")
    return Adapter(down.weight, up.weight, float(layer.scaling[_NAME]), up.bias)


def _without_weights(module: Any) -> Any:
    """Its tensors have their shapes, and one element. On the meta device, peft would drop the LoRA."""
    if module is None:
        return None
    module = unwrapped(module)
    twin = object.__new__(nn.Linear if type(module) is QuantizedLinear else type(module))
    nn.Module.__init__(twin)
    own = {*vars(twin), *_LEFT_OUT} - {"training"}
    vars(twin).update({name: each for name, each in vars(module).items() if name not in own})
    if config := vars(twin).get("_internal_dict"):  # a Control LoRA changes it
        vars(twin)["_internal_dict"] = type(config)(config)
    weights = dict(module._parameters)
    if type(module) is QuantizedLinear:
        weights["weight"] = vars(twin).pop("weight")
    else:
        twin._buffers = {
            name: each if each is None else _one_element(each) for name, each in module._buffers.items()
        }
    for name, each in weights.items():
        twin._parameters[name] = (
            each if each is None else nn.Parameter(_one_element(each), requires_grad=False)
        )
    twin._modules.update({name: _without_weights(child) for name, child in module._modules.items()})
    return twin


def _one_element(tensor: Tensor) -> Tensor:
    """A vector gets them all, so that writing to it is noticed and does not fail."""
    with torch.inference_mode(False):
        shape = tensor.shape if tensor.ndim == 1 else ()
        return torch.zeros(shape, dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _weights(pipe: Any) -> dict[int, tuple[int, int]]:
    """Their addresses and versions."""
    return {
        id(each): (each.data_ptr(), each._version)
        for part in components(pipe).values()
        for each in part.parameters()
    }
