"""Compile models ahead of time, verify them against eager, and load them in one line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import (
    BuildError,
    ConfigError,
    Error,
    GateError,
    GuardError,
    LoadError,
    LoraError,
    SetupError,
    StoreError,
    needing_extra,
)
from .version import __version__

if TYPE_CHECKING:
    from .api.optimize_pipeline import optimize_pipeline_
    from .api.publish import from_config, publish
    from .building.workflow import Result
    from .guided.sampler import GuidedSampler
    from .lora.files import Lora, prepare_lora
    from .lora.switching import set_loras
    from .serving.checkpoint import from_quantized
    from .serving.estimate.request import RequestEstimate, estimate
    from .serving.load.loader import load, report, unload
    from .serving.report import Report

__all__ = [
    "BuildError",
    "ConfigError",
    "Error",
    "GateError",
    "GuardError",
    "GuidedSampler",
    "LoadError",
    "Lora",
    "LoraError",
    "Report",
    "RequestEstimate",
    "Result",
    "SetupError",
    "StoreError",
    "__version__",
    "estimate",
    "from_config",
    "from_quantized",
    "load",
    "optimize_pipeline_",
    "prepare_lora",
    "publish",
    "report",
    "set_loras",
    "unload",
]

# Resolved on first use: `import aotpress` may come before `import spaces`, so it must not import torch.
_LAZY = {
    "Report": ".serving.report",
    "report": ".serving.load.loader",
    "estimate": ".serving.estimate.request",
    "RequestEstimate": ".serving.estimate.request",
    "load": ".serving.load.loader",
    "unload": ".serving.load.loader",
    "Lora": ".lora.files",
    "prepare_lora": ".lora.files",
    "set_loras": ".lora.switching",
    "from_quantized": ".serving.checkpoint",
    "Result": ".building.workflow",
    "publish": ".api.publish",
    "from_config": ".api.publish",
    "optimize_pipeline_": ".api.optimize_pipeline",
    "GuidedSampler": ".guided.sampler",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needing_extra("build"):
        return getattr(import_module(_LAZY[name], __name__), name)
