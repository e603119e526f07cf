"""Skips a denoiser's blocks with diffusers' MagCache hooks. They add the residual; a plan says when."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from ...errors import GuardError, summary

_HOOKS = ("mag_cache_leader_block_hook", "mag_cache_block_hook")


class StepCache:
    """It takes the place of the hooks' own state, which other threads and later requests would share."""

    _context = "aotpress"
    """The hooks ask whether there is one."""

    def __init__(self, new_state: Callable[[], Any]) -> None:
        self._new_state = new_state
        self._thread = threading.local()

    def get_state(self) -> Any:
        return getattr(self._thread, "state", None) or self._new_state()

    def reset(self) -> None:
        """Nothing outlasts a call."""

    def run(self, denoise: Callable[[], Any], residual: Tensor | None = None) -> tuple[Any, Tensor | None]:
        """The result, and what the blocks added. With a `residual`, that is added in their place."""
        self._thread.state = state = self._new_state()
        state.previous_residual = residual
        try:
            return denoise(), state.previous_residual
        finally:
            del self._thread.state


@contextmanager
def step_cache(denoiser: nn.Module) -> Iterator[StepCache]:
    """Raises GuardError if the denoiser cannot have one."""
    try:
        from diffusers.hooks.mag_cache import MagCacheConfig, MagCacheState, apply_mag_cache
    except ImportError:
        raise GuardError("this diffusers has no MagCache", "Upgrade diffusers.") from None
    blocks = [block for each in denoiser.children() if isinstance(each, nn.ModuleList) for block in each]
    if not blocks:
        raise GuardError(f"{type(denoiser).__name__} has no list of blocks")
    if any(
        hook._is_stateful for registry in _registries([denoiser, *blocks]) for hook in registry.hooks.values()
    ):
        raise GuardError("the program has enabled a cache of its own", "Drop one of the two.")
    with ExitStack() as stack:
        stack.callback(_remove_hooks, blocks)
        # By these ratios a residual never changes, so the hooks reuse any that they are given.
        always = MagCacheConfig(threshold=0, retention_ratio=0, num_inference_steps=2, mag_ratios=[1.0, 1.0])
        try:
            apply_mag_cache(denoiser, always)
        except ValueError as error:
            raise GuardError(f"diffusers' hooks do not know its blocks ({summary(error)})") from None
        hooks = [each.hooks[name] for each in _registries(blocks) for name in _HOOKS if name in each.hooks]
        if not hooks:
            raise GuardError(f"diffusers' hooks find no blocks in {type(denoiser).__name__}")
        cache = StepCache(MagCacheState)
        for hook in hooks:
            hook.state_manager = cache
        yield cache


def _registries(modules: list[nn.Module]) -> list[Any]:
    return [vars(each)["_diffusers_hook"] for each in modules if "_diffusers_hook" in vars(each)]


def _remove_hooks(blocks: list[nn.Module]) -> None:
    for registry in _registries(blocks):
        for name in _HOOKS:
            registry.remove_hook(name, recurse=False)
