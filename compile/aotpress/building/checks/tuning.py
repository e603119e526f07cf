"""Holds the lossy options that a config insists on against the outline of its model."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from ...compiler.capture.targets import denoisers, targets_of
from ...config import Config
from ...errors import ConfigError, GuardError
from ...kernels.attention.calls import Attention
from ...serving.lossy.step_cache import step_cache


def require_options(config: Config, outline: Any) -> None:
    """What only a run can show is refused by the build, before it compiles anything."""
    for option, check in (("cache", _require_cache), ("sparsity", _require_sparsity)):
        try:
            if config.tuning.enabled and getattr(config.tuning, option):
                check(config, outline)
        except GuardError as error:
            raise unavailable(config, option, error.cause) from None


def unavailable(config: Config, option: str, cause: str) -> ConfigError:
    return ConfigError(f"{config.name} cannot have `tuning.{option}`: {cause}. Remove that key.")


def require_blocks(denoiser: str, targets: Collection[str]) -> None:
    """The cache's hooks have to be outside the graphs."""
    if denoiser in targets:
        raise GuardError("its whole denoiser is one graph")


def _require_cache(config: Config, outline: Any) -> None:
    targets = targets_of(outline, config)
    for name, denoiser in denoisers(outline).items():
        require_blocks(name, targets)
        with step_cache(denoiser):
            pass


def _require_sparsity(config: Config, outline: Any) -> None:
    for denoiser in denoisers(outline).values():
        width = getattr(denoiser.config, "attention_head_dim", None)
        if isinstance(width, int) and (backend := config.plan.backend):
            tensor = torch.empty(1, 1, 2, width, dtype=getattr(torch, config.dtype), device="meta")
            if not backend.supports(Attention(tensor, tensor, tensor)):
                raise GuardError(f"the kernel does not take heads of width {width} in {config.dtype}")
