"""The peers' quantised weights. They are torchao's, as their users' are, in the layers that ours are in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..compiler.capture.targets import targets_of
from ..compiler.quantize import quantization_rules
from ..config import Config
from ..core.modules.components import named_modules
from ..errors import SetupError
from ..precision.apply import covered
from ..precision.schemes.base import MIN_AMAX


def torchao_weights(model: Any, config: Config) -> Iterator[tuple[nn.Linear, Tensor]]:
    modules = named_modules(model)
    for layer, name in covered(modules, quantization_rules(config, modules, targets_of(model, config))):
        yield layer, nn.Parameter(_quantized(layer.weight.detach(), name), requires_grad=False)


def _quantized(weight: Tensor, scheme: str) -> Any:
    """It avoids `quantize_`, which changes Inductor's global settings."""
    try:
        from torchao.float8.inference import Float8MMConfig
        from torchao.quantization import Float8Tensor, Int8Tensor, PerRow
        from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs
    except ImportError as error:
        raise SetupError("A quantised peer needs torchao", "Install it: `pip install torchao`.") from error
    if scheme == "int8":
        return Int8Tensor.from_hp(weight, PerRow())
    if scheme != "fp8":
        raise SetupError(f"The peers have no form of the scheme {scheme!r}.")
    activations = QuantizeTensorToFloat8Kwargs(hp_value_lb=MIN_AMAX)
    matmul = Float8MMConfig(use_fast_accum=True)
    return Float8Tensor.from_hp(weight, hp_value_lb=MIN_AMAX, mm_config=matmul, act_quant_kwargs=activations)
