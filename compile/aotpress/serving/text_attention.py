"""Keeps cuDNN's attention out of the text encoders that run eager on ZeroGPU.

A worker runs each request in a new thread, and cuDNN makes its plans again for each thread. That takes longer
than all of a small encoder's work.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import nn

from ..core.modules.components import components
from .guard.guard import guard_of

_KEY = "aotpress.text_attention"
_thread = threading.local()


def install(pipe: Any) -> None:
    for encoder in (each for each in _encoders(pipe) if not any(map(guard_of, each.modules()))):
        encoder._forward_pre_hooks[_KEY], encoder._forward_hooks[_KEY] = _switch_off, _switch_back
        encoder._forward_hooks_always_called[_KEY] = True


def remove(pipe: Any) -> None:
    for encoder in _encoders(pipe):
        for hooks in (
            encoder._forward_pre_hooks,
            encoder._forward_hooks,
            encoder._forward_hooks_always_called,
        ):
            hooks.pop(_KEY, None)


def _encoders(pipe: Any) -> list[Any]:
    return [each for name, each in components(pipe).items() if name.startswith("text_encoder")]


def _switch_off(_: nn.Module, __: object) -> None:
    """Unless the program has left torch no other kernel."""
    backends = torch.backends.cuda
    _thread.has_switched = backends.cudnn_sdp_enabled() and backends.math_sdp_enabled()
    if _thread.has_switched:
        backends.enable_cudnn_sdp(False)


def _switch_back(_: nn.Module, __: object, ___: object) -> None:
    if vars(_thread).pop("has_switched", False):
        torch.backends.cuda.enable_cudnn_sdp(True)
