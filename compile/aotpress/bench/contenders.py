"""The ways to run a model's blocks. Peers go through their own APIs, as their users would."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ..building.package import build
from ..compiler.capture.calls import CallGroup, capture, first_call
from ..compiler.shapes.dynamic import dynamic_dims
from ..config import Config, read_config
from ..config.precisions import lineage
from ..config.schema import Search, merged
from ..core.calls.call import Call
from ..environment import detect
from ..errors import BuildError
from ..events import Log
from ..lora.layers import lora_removed
from ..precision.attention import FULL
from ..precision.presets import PRECISIONS, split_name
from ..serving.guard.guard import Guard
from ..serving.load.loader import load, report
from ..serving.lossy.plan import plan_of
from ..serving.report import Report
from ..sources.base import Workload
from ..store import Location
from ..store.graphs import GraphCache

POPULAR_FLAGS = {
    "max_autotune": True,
    "coordinate_descent_tuning": True,
    "coordinate_descent_check_all_directions": True,
    "conv_1x1_as_mm": True,
    "epilogue_fusion": False,
    "triton.cudagraphs": True,
}
"""What most Spaces copy."""
_GROUPS = "blocks.json"
"""For each graph of `spaces`, the paths of its blocks."""
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Setup:
    """The model as one contender gets it. Its weights are in the contender's precision already."""

    workload: Workload
    config: Config
    targets: dict[str, nn.Module]
    auxiliary: dict[str, nn.Module]
    """Empty, unless a whole request is timed."""
    step: Callable[[], object]
    folder: Path
    log: Log
    source: Location | None = None
    """A store that has the config's package."""
    lora_rank: int | None = None


class Eager:
    def build(self, setup: Setup) -> None:
        """What can be done once for all processes."""

    def attach(self, setup: Setup) -> None:
        """What each process has to do."""

    def warm_up(self, setup: Setup, request: Callable[[], object]) -> None:
        """All that it does only in its first requests."""
        request()


class TorchCompile(Eager):
    """Regional compilation, as diffusers' `compile_repeated_blocks` does it."""

    def attach(self, setup: Setup) -> None:
        if setup.lora_rank:  # as `enable_lora_hotswap` does, so that another LoRA needs no recompilation
            from peft.utils.hotswap import prepare_model_for_compiled_hotswap

            prepare_model_for_compiled_hotswap(
                nn.ModuleList(setup.targets.values()), target_rank=setup.lora_rank, check_compiled="ignore"
            )
        before = _graph_count()
        for module in setup.targets.values():
            module.compile(dynamic=bool(setup.config.axes))
        for module in setup.auxiliary.values():
            for weight in module.parameters():
                weight.data = weight.data.contiguous(
                    memory_format=_CHANNELS_LAST.get(weight.ndim, torch.contiguous_format)
                )
            module.compile(dynamic=False)
        setup.step()
        if _graph_count() == before:
            raise BuildError("torch.compile compiled nothing.")

    def warm_up(self, setup: Setup, request: Callable[[], object]) -> None:
        """A VAE with a cache is compiled layer by layer, and a later request may still bring new graphs."""
        before = None
        with torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit):
            while before != _graph_count():
                before = _graph_count()
                request()


def _graph_count() -> int:
    """The only evidence of what `torch.compile` has done."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


@dataclass
class Spaces(Eager):
    flags: dict[str, Any]

    def build(self, setup: Setup) -> None:
        import spaces

        groups = self._groups(setup)
        (setup.folder / _GROUPS).write_text(json.dumps([list(group.paths) for group in groups]))
        for index, group in enumerate(groups):
            module = next(iter(group.first.values())).module
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, first_call(module, setup.step))
            call = Call.bind(inspect.signature(module.forward), args, kwargs)
            shapes: Any = torch.export.ShapesCollection()
            refs = [
                each.ref
                for each in dynamic_dims([call], setup.config.axes_of(next(iter(group.paths))), unread=())
            ]
            for path, tensor in call.tensors.items():
                shapes[tensor] = {dim: torch.export.Dim.AUTO for name, dim in refs if name == path}
            with torch.no_grad():
                exported = torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
                spaces.aoti_compile_and_save(setup.folder / str(index), exported, self.flags)

    def attach(self, setup: Setup) -> None:
        import spaces

        for index, paths in enumerate(json.loads((setup.folder / _GROUPS).read_text())):
            blocks = nn.ModuleList(setup.targets[path] for path in paths)
            spaces.aoti_load_from_package_dir(blocks, setup.folder / str(index))
            if not all("forward" in vars(block) for block in blocks):
                raise BuildError("`spaces` patched nothing.")

    def _groups(self, setup: Setup) -> list[CallGroup]:
        """Those of the timed step. Its loader knows one graph for each block."""
        with lora_removed(*setup.targets.values()):  # peft's layers hold their own names, which differ
            return list(capture(setup.targets, [setup.step]).groups.values())


class Aotpress(Eager):
    def build(self, setup: Setup) -> None:
        if setup.source is None:
            environment, config = detect(), setup.config
            (folder := setup.folder / config.name / environment.variant).mkdir(parents=True)
            build_key, cache = config.build_key(), GraphCache.cold()
            build(setup.workload, config, build_key, environment, folder, cache, setup.log).write(folder)

    def attach(self, setup: Setup) -> None:
        # Strict, so that what is timed did run compiled.
        load(setup.workload.model, setup.source or setup.folder, name=setup.config.name, strict=True)
        if (plan := plan_of(setup.workload.model)) and (misfit := plan.misfit()):
            raise BuildError(f"{setup.config.name} would skip no work: {misfit}")

    def warm_up(self, setup: Setup, request: Callable[[], object]) -> None:
        """`strict` does not cover auxiliary modules, so their calls are counted."""
        found = report(setup.workload.model)
        known = len(found.reasons)  # a component that the request never calls may have some
        request()
        if found.reasons[known:] or setup.auxiliary.keys() & found.unserved:
            raise BuildError(found.reasons[-1])


class Fallback(Eager):
    """What a patched block does with a call that no graph serves."""

    def attach(self, setup: Setup) -> None:
        shared = Report()
        for path, module in setup.targets.items():
            Guard(module, path, [], shared, strict=False).install()


CONTENDERS = {
    "eager": Eager(),
    "torch.compile": TorchCompile(),
    "spaces": Spaces({}),
    "spaces-popular": Spaces(POPULAR_FLAGS),
    "aotpress": Aotpress(),
    "fallback": Fallback(),
}
_SHARED_PRECISIONS = [each for each in PRECISIONS if each != "tuned"]
NAMES = [
    *CONTENDERS,
    *(f"{name}-{each}" for each in _SHARED_PRECISIONS for name in CONTENDERS),
    "aotpress-tuned",
]
DEFAULT = ("eager", "torch.compile", "spaces", "aotpress")


def config_for(name: str, config: Config) -> Config:
    """`config` in the precision that a contender's name ends in, as a build of that name would read it."""
    if name == "eager":
        return config.model_copy(update={"quantize": {}, "attention": FULL, "tuning": Search()})
    if (precision := split_name(name)[1]) in (None, *lineage(config.precision)):
        return config
    file = config.file.with_stem(f"{config.file.stem}-{precision}")
    found = read_config(file)
    found = found.model_copy(update={"random": merged(found.random, config.random)})
    return found.randomised() if config.is_randomised else found
