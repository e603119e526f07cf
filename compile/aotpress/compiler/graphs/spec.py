"""All that decides a graph's code, and the key that the graph is cached under."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...config import Axis, Config
from ...core.calls.call import Call
from ...core.calls.layouts import Layout
from ...core.modules.code import code_digest
from ...core.modules.structure import Structure
from ...environment import Environment, library_versions
from ...format.manifest import digest, sha256
from ...format.signature import Signature
from ...precision.attention.base import AttentionBackend
from ..capture.calls import CallGroup, CapturedCall
from ..capture.summary import TraceSummary
from ..inductor.generate import MAX_AUTOTUNE, inductor_options
from ..passes import Passes, require_known, switched_on
from ..shapes.dynamic import DimRef, accepts, dynamic_dims
from ..shapes.per_sample import BatchAxis

_LAYERS = ("compiler", "core", "format", "kernels", "lora", "precision", "tracing")
"""Those of aotpress that a graph's code or its record depends on."""


@dataclass(frozen=True)
class Settings:
    """What all the graphs of a package are compiled with."""

    environment: Environment
    passes: Passes
    options: dict[str, Any]
    """Inductor's."""
    max_autotune: bool
    backend: AttentionBackend | None
    torch_state: str
    """What the program and its variables have set in torch, before any compile."""

    @classmethod
    def of(cls, config: Config, environment: Environment, max_autotune: bool) -> Settings:
        require_known(config.passes)
        passes = switched_on(config.passes)
        backend = config.plan.backend if "quantized_attention" in passes else None
        options = inductor_options(environment, config)
        return cls(environment, passes, options, max_autotune, backend, torch_state())

    @property
    def untuned_options(self) -> dict[str, Any]:
        """With max_autotune, the tuned graph has to beat one with these."""
        tuning = MAX_AUTOTUNE if self.max_autotune else ()
        return {name: each for name, each in self.options.items() if name not in tuning}


@dataclass(frozen=True)
class GraphSpec:
    """A graph for the `unserved` ones among the records, and for as many of the others as come with them."""

    settings: Settings
    group: CallGroup
    records: Sequence[CapturedCall]
    unserved: Sequence[CapturedCall]
    axes: Mapping[str, Axis]
    is_auxiliary: bool
    is_splittable: bool
    """Whether its module is left to its blocks, unless this graph serves all its sizes."""
    has_lora: bool

    @property
    def module(self) -> nn.Module:
        return self.records[0].module

    @property
    def backend(self) -> AttentionBackend | None:
        return None if self.is_auxiliary else self.settings.backend

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.module)

    @cached_property
    def summary(self) -> TraceSummary:
        return TraceSummary.of(self.module, self.unserved[0].call, self.settings.environment.device)

    @property
    def has_autograd(self) -> bool:
        return self.summary.trace.options.autograd

    @property
    def takes_lora(self) -> bool:
        has_layers = bool(self.summary.layers) and not isinstance(self.module, nn.Linear)
        return self.has_lora and has_layers and not self.has_autograd

    @cached_property
    def batch(self) -> BatchAxis | None:
        return BatchAxis.of(self.records, self.axes)

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties, which another process has to find for itself."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def served(self, signature: Signature) -> list[CapturedCall]:
        return [each for each in self.unserved if accepts(signature, each.call)]

    def calls(self, records: Sequence[CapturedCall]) -> list[Call]:
        """As the native code gets them."""
        return [self.batch.first_sample(each.call) if self.batch else each.call for each in records]

    @cached_property
    def key(self) -> str:
        """Whoever takes a graph by it still has to see that it makes the module's operations."""
        settings, unread = self.settings, self.group.unread
        plugins = [*settings.passes.values(), *[type(self.backend)] * bool(self.backend)]
        dims = dynamic_dims(self.calls(self.records), self.axes, unread)
        free = {each.ref for each in dims if each.declared or each.follows}
        calls = [
            [_outline(each, free) for each in self.calls(some)] for some in (self.records, self.unserved)
        ]
        parts = {
            "tools": [_tools(), settings.environment.model_dump(), code_digest(plugins, ())],
            "settings": [*settings.passes, settings.options, settings.max_autotune, settings.torch_state],
            "module": [self.structure.digest, self.structure.code],
            "calls": calls,
            "sizes": [[each.ref, each.follows] if each.follows else repr(each) for each in dims],
            "limits": [
                repr(self.batch),
                {name: each.max_product for name, each in self.axes.items() if each.max_product},
            ],
            "role": [sorted(unread), self.is_auxiliary, self.is_splittable, self.has_lora],
        }
        return digest(parts)[:32]

    @property
    def identity(self) -> tuple[str, str]:
        """With the operations, which the module's globals and libraries decide too."""
        return self.key, repr(self.summary.sharing_key())


def torch_state() -> str:
    # Each compile writes to the metadata.
    inductor = torch._inductor.config.save_config_portable() | {"aot_inductor.metadata": None}
    return repr([sorted(inductor.items()), torch.are_deterministic_algorithms_enabled()])


def _outline(call: Call, free: Collection[DimRef]) -> list[object]:
    """Along declared axes a graph serves any size. Its kernels are tuned for about this many elements."""
    tensors = {
        path: [meta.dtype, meta.device, Layout.of(call.tensors[path])]
        + [None if (path, dim) in free else size for dim, size in enumerate(meta.shape)]
        for path, meta in call.tensor_meta().items()
    }
    magnitude = round(math.log2(max(sum(map(torch.numel, call.inputs())), 1)))
    return [call.constants, tensors, magnitude, call.positional, call.size_arguments]


@cache
def _tools() -> list[object]:
    """By its files and not by its version, since a checkout changes between releases."""
    files = (file for layer in _LAYERS for file in (Path(__file__).parents[2] / layer).rglob("*.py"))
    return [sorted(map(sha256, files)), library_versions(["torch", "triton", "peft"])]
