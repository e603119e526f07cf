"""Finds where a wrapper of a module's `forward` keeps the function that it wraps.

Step caches and offloading replace `forward`, and call what was there before. A guard that takes that place
works the same whether it came before them or after.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from operator import setitem
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ...errors import GuardError
from .forward import ForwardWrapper, is_own_forward

_MAX_DEPTH = 6
_MAX_OBJECTS = 2000

_WHOLE_BLOCKS = "a cache that skips whole blocks, such as `FirstBlockCacheConfig`"
_INNER_HOOKS = {
    "group_offloading": (
        "is offloaded by itself, and a graph needs all of the block's weights at once",
        'Use `offload_type="block_level"`, or `enable_model_cpu_offload`.',
    ),
    "layerwise_casting": (
        "is cast for each call by `enable_layerwise_casting`, and a graph reads weights as they are stored",
        "Drop that line. A package with `quantize` saves as much memory.",
    ),
    **{
        hook: (f"is cached by {name}, and a graph computes the whole block", f"Use {other}{_WHOLE_BLOCKS}.")
        for hook, name, other in (
            ("taylorseer_cache", "TaylorSeer", "its `use_lite_mode=True`, or "),
            ("pyramid_attention_broadcast", "Pyramid Attention Broadcast", ""),
            ("faster_cache_block", "FasterCache", ""),
        )
    },
}
"""By the name that diffusers registers each under, its cause and its cure."""

Setter = Callable[[Any], object]


def innermost_forwards(module: nn.Module) -> list[Setter]:
    """For each place that holds the module's own `forward`, or a guard, a function that assigns to it."""
    if "forward" not in vars(module):
        return [partial(setitem, vars(module), "forward")]
    found: list[Setter] = []
    level, seen = [vars(module)], set[int]()
    for _ in range(_MAX_DEPTH):
        holders, level = level[:_MAX_OBJECTS], []
        for value, assign in (each for holder in holders for each in _held_by(holder)):
            if assign and is_own_forward(value, module):
                found.append(assign)
            elif id(value) not in seen:
                seen.add(id(value))
                level.append(value)
    return found


def hooked_layer(module: nn.Module) -> GuardError | None:
    """Names a layer inside `module` that diffusers or accelerate has given a hook which no graph can have."""
    for path, layer in list(module.named_modules(prefix="self"))[1:]:
        hooks = [*getattr(vars(layer).get("_diffusers_hook"), "hooks", ())]
        hooks += ["group_offloading"] * getattr(vars(layer).get("_hf_hook"), "offload", False)
        for cause, cure in filter(None, map(_INNER_HOOKS.get, hooks)):
            return GuardError(f"`{path}` {cause}", cure)
    return None


def _held_by(holder: Any) -> Iterator[tuple[Any, Setter | None]]:
    cls = type(holder)
    if cls is CellType:
        if holder != CellType():  # or it is not assigned yet
            yield holder.cell_contents, partial(setattr, holder, "cell_contents")
    elif cls is list:
        yield from ((each, partial(setitem, holder, index)) for index, each in enumerate(holder))
    elif cls is FunctionType:
        yield from ((each, None) for each in holder.__closure__ or ())
    elif cls is MethodType:
        yield from ((holder.__func__, None), (holder.__self__, None))
    elif cls is partial:
        yield from ((each, None) for each in (holder.func, *holder.args, holder.keywords))
    elif not issubclass(cls, nn.Module | Tensor | type | ModuleType | ForwardWrapper):
        entries = holder if cls is dict else getattr(holder, "__dict__", {})
        for key, each in list(entries.items()):
            if key != "__wrapped__":  # which only describes a wrapper, and is not what it calls
                yield each, partial(setitem, entries, key)
