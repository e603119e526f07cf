"""Lets an example reach its decoder in the time of one denoising step."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...core.calls.call import Call
from ...core.modules.forward import forwards_replaced, original_forward
from ...core.modules.structure import Structure
from ...errors import GuardError

_copied = partial(tree_map_only, Tensor, torch.clone)


def predicting_once(denoisers: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """A call of known shapes gets the first one's prediction, also from another expert of that structure.

    The latents are then about those of a sample of one step, which some schedulers cannot make.
    """
    predictions: dict[Hashable, Any] = {}

    def once(module: nn.Module) -> Callable[..., Any]:
        forward, signature = module.forward, inspect.signature(original_forward(module))
        digest = Structure(module).digest

        @wraps(forward)
        def predict(*args: Any, **kwargs: Any) -> Any:
            if (digest, key := _key(signature, args, kwargs)) in predictions:
                return _copied(predictions[digest, key])
            result = forward(*args, **kwargs)
            if key and key == _key(signature, args, kwargs):  # or it has filled a cache among its arguments
                predictions[digest, key] = _copied(result)
            return result

        return predict

    return forwards_replaced({each: once(each) for each in denoisers})


def _key(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
    """None for a call that may do more than predict: it may carry state, or be differentiated."""
    try:
        call = Call.bind(signature, args, kwargs)
    except GuardError:
        return None
    return None if call.contained() or torch.is_grad_enabled() else call.key()
