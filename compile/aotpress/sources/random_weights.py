"""Models with seeded random weights, laid out exactly as `from_pretrained` would lay them out."""

from __future__ import annotations

import inspect
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import tokenizers
import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from ..config import suggestion
from ..core import locks
from ..errors import ConfigError
from ..precision.emulation import is_emulating
from .components import library_class

BYTE_TOKENIZER = "ByteTokenizer"
_MAX_DRAWN = 2**22
"""A CPU draws on one core, which takes minutes for a whole model. So a larger weight repeats its values."""
_PERIOD = 65521
"""A prime, so that its rows differ."""


def make(spec: Any, dtype: torch.dtype, device: str) -> Any:
    """A table with a `class` becomes an object of that class. Other values stay as they are."""
    if not (isinstance(spec, dict) and "class" in spec):
        return spec
    arguments = {key: make(value, dtype, device) for key, value in spec.items() if key != "class"}
    if spec["class"] == BYTE_TOKENIZER:
        return _byte_tokenizer(**arguments)
    cls = library_class(spec["class"])
    if issubclass(cls, transformers.PreTrainedModel):
        return random_module(lambda: cls(cls.config_class(**arguments)), dtype, device)
    if issubclass(cls, diffusers.ConfigMixin):
        known = inspect.signature(cls).parameters
        for name in arguments.keys() - known.keys() if "kwargs" not in known else ():
            raise ConfigError(f"{cls.__name__} takes no `{name}`. {suggestion(name, known)}")
    if issubclass(cls, nn.Module):
        return random_module(lambda: cls(**arguments), dtype, device)
    return cls(**arguments)


def random_like(cls: Any, folder: Path, dtype: torch.dtype, device: str) -> nn.Module:
    """A saved module, from its config file alone."""
    if issubclass(cls, transformers.PreTrainedModel):
        return random_module(lambda: cls(cls.config_class.from_pretrained(folder)), dtype, device)
    return random_module(lambda: cls.from_config(cls.load_config(folder)), dtype, device)


def weight_bytes(parts: Iterable[Any]) -> int:
    """The size of the modules among `parts`, which are on the meta device. Quantised ones are left out."""
    modules = [each for each in parts if isinstance(each, nn.Module)]
    for module in modules:
        if isinstance(module, transformers.PreTrainedModel):
            module.tie_weights()
    return sum(
        weight.nbytes
        for module in modules
        if not hasattr(getattr(module, "config", None), "quantization_config")
        for weight in module.parameters()
    )


def random_module(construct: Callable[[], nn.Module], dtype: torch.dtype, device: str) -> nn.Module:
    """The weights are made where they are needed: the usual initialisation takes minutes at full size."""
    with locks.empty_weights, init_empty_weights(include_buffers=False), _default_dtype(dtype):
        module = construct()
    precise = set(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
    if not isinstance(module, transformers.PreTrainedModel) or dtype == torch.float16:
        precise |= set(getattr(module, "_keep_in_fp32_modules", None) or ())

    state, home = {}, "cpu" if is_emulating() else device  # a generator would reach the real CUDA
    for name, tensor in module.state_dict().items():
        wanted = torch.float32 if precise & set(name.split(".")) else dtype
        value = _random(name, tensor.shape, wanted, home) if tensor.is_meta and device != "meta" else tensor
        state[name] = value.to(wanted) if value.is_floating_point() else value
    module.load_state_dict(state, assign=True)
    return module.to(device).eval()


def _random(name: str, shape: torch.Size, dtype: torch.dtype, device: str) -> Tensor:
    """Nothing starts at zero: a modulation weight that does would hide the branch that it scales."""
    generator, count = torch.Generator(device).manual_seed(zlib.crc32(name.encode())), math.prod(shape)
    is_repeated = device == "cpu" and count > _MAX_DRAWN
    noise = torch.randn((_PERIOD,) if is_repeated else shape, device=device, generator=generator)
    if (fan_in := math.prod(shape[1:])) > 1:
        noise.mul_(fan_in**-0.5)
    else:
        noise.mul_(0.1).add_(name.endswith(("weight", "gamma")))
    return noise.to(dtype).repeat(count // _PERIOD + 1).resize_(shape) if is_repeated else noise


def _byte_tokenizer(special_tokens: list[str] | None = None, **settings: Any) -> Any:
    """One token for each byte, so that there is no vocabulary to download."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {
        token: index for index, token in enumerate(["<pad>", "</s>", *(special_tokens or ()), *alphabet])
    }
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special_tokens or [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", **settings
    )


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
