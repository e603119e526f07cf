"""Axes for a pipeline that has no config: from `torch.export.Dim` specs, or from its family's config."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from ..compiler.capture.targets import denoisers
from ..compiler.shapes.dynamic import DimRef, declared_dims
from ..config import Axis, model_files, read_config
from ..core.calls.call import Call
from ..core.modules.components import components
from ..errors import ConfigError
from ..events import Log
from ..format.signature import axis_name

_OPEN_ENDED = 4
"""A range without an end stops this many times away from the warm-up's size: both ends get verified."""


@contextmanager
def denoiser_dims(model: Any) -> Iterator[dict[str, int]]:
    """Collects how many dims each tensor has that the denoisers are called with, by argument."""
    found: dict[str, int] = {}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        found.update({name: each.ndim for name, each in given.items() if isinstance(each, Tensor)})

    with ExitStack() as hooks:
        for denoiser in denoisers(model).values():
            hooks.enter_context(denoiser.register_forward_pre_hook(note, with_kwargs=True))
        yield found


def spec_axes(
    specs: Mapping[str, Any], calls: Sequence[Call], whole: Mapping[str, int], log: Log
) -> dict[str, Axis]:
    """Dims that share a `Dim` become one axis. `whole` is from `denoiser_dims`."""
    for name in (name for name, spec in specs.items() if spec and name in whole):
        dims = {call.tensors[name].ndim for call in calls if name in call.tensors}
        # Dim 1 of a block's tokens is what a spec for the blocks names. In latents it is the channels.
        if dims - {whole[name]} and any(dim > 1 for (_, dim), _ in _dims(name, specs[name])):
            log.warning(
                f"dynamic_shape_specs is set aside for the family's axes: `{name}` has {whole[name]} dims in "
                f"the transformer and {min(dims)} in the blocks, which are what is compiled"
            )
            return {}
    axes: dict[str, Axis] = {}
    for argument, spec in specs.items():
        found = [(ref, dim) for ref, dim in _dims(argument, spec) if _sizes(ref, calls)]
        if not found and spec is not None:
            log.warning(
                f"`{argument}` in dynamic_shape_specs is skipped: no compiled block takes such a tensor"
            )
        for ref, dim in found:
            written, sizes = f"{ref[0]}[{ref[1]}]", _sizes(ref, calls)
            name = "dim_" + axis_name(getattr(dim, "__name__", written)).lower()
            low, high = getattr(dim, "min", None), getattr(dim, "max", None)
            low = low if isinstance(low, int) and low > 0 else max(min(sizes) // _OPEN_ENDED, 1)
            high = high if isinstance(high, int) and high < 2**31 else max(sizes) * _OPEN_ENDED
            known = axes.get(name)
            axes[name] = (
                Axis(dims=(*known.dims, written), range=known.range)
                if known
                else Axis(dims=(written,), range=(low, high))
            )
    return _fitted(axes, calls)


def family_axes(model: Any, calls: Sequence[Call]) -> dict[str, Axis]:
    """Those of the shipped config that has the same class of denoiser, and if possible of pipeline."""
    classes = {type(part).__name__ for part in components(model).values()}
    same_family = [
        config
        for config in map(read_config, model_files())
        if config.model
        and config.axes
        and isinstance(spec := config.random.get("transformer"), dict)
        and spec.get("class") in classes
    ]
    closest = min(same_family, key=lambda config: config.pipeline != type(model).__name__, default=None)
    return (
        _fitted({name: each for name, each in closest.axes.items() if not each.targets}, calls)
        if closest
        else {}
    )


def _fitted(axes: Mapping[str, Axis], calls: Sequence[Call]) -> dict[str, Axis]:
    """The axes that these calls have, widened to hold their sizes."""
    fitted = {}
    for name, axis in axes.items():
        found = ((call, refs[0]) for call in calls if (refs := declared_dims(call, axis)))
        if sizes := [call.tensors[path].shape[dim] for call, (path, dim) in found]:
            fitted[name] = axis.model_copy(
                update={"range": (min(*axis.range, *sizes), max(*axis.range, *sizes))}
            )
    return fitted


def _dims(path: str, spec: Any) -> Iterator[tuple[DimRef, Any]]:
    """A spec is a `Dim` for each dim, by index or in a list, or a container of specs for a container."""
    if spec is None:
        return
    if not isinstance(spec, dict | list | tuple):
        raise ConfigError(
            f"dynamic_shape_specs has {spec!r} for `{path}`. Write it like {{1: Dim('tokens')}}."
        )
    for key, item in spec.items() if isinstance(spec, dict) else enumerate(spec):
        if isinstance(item, dict | list | tuple):
            yield from _dims(f"{path}.{key}", item)
        elif (
            item is not None and not isinstance(item, int) and "STATIC" not in repr(getattr(item, "type", ""))
        ):
            yield (path, key), item


def _sizes(ref: DimRef, calls: Sequence[Call]) -> list[int]:
    path, dim = ref
    tensors = (call.tensors[path] for call in calls if path in call.tensors)
    return [tensor.shape[dim] for tensor in tensors if -tensor.ndim <= dim < tensor.ndim]
