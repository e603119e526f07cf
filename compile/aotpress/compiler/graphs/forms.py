"""Exports one form of a graph and generates its kernels. This may run in a process of the pool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Literal

import torch

from ...core.calls.call import Call, describe_tensor
from ...core.stack import in_one_chunk
from ...errors import BuildError
from ...format.graph import ExportedGraph, graph_stem
from ...format.signature import Signature
from ...tracing.weights import Weights
from ..attention import Choice, preferring
from ..capture.summary import recorded_operations, untied
from ..export.axes import exported_with_axes
from ..export.module import ExportedModule
from ..inductor.autotuning import GpuLock, autotuning_under
from ..inductor.cpp_build import CppBuild
from ..inductor.generate import MAX_AUTOTUNE
from ..passes.base import PassContext
from ..shapes.dynamic import accepts, narrowed, probed_sizes, with_products
from .spec import GraphSpec, torch_state

_KEEP_SIZES_DYNAMIC = "Keep sizes away from NumPy, `int` and `range`, or name its blocks as `targets`."

FormKind = Literal["plain", "lora", "max_autotune"]


@dataclass(frozen=True)
class Form:
    """Its kernels are generated, and its C++ is still to be built."""

    signature: Signature
    """For one sample, and before any narrowing."""
    matches: dict[str, int]
    graph: ExportedGraph | None
    """The graph's record, which the plain form makes."""
    build: CppBuild
    timings: str


@dataclass(frozen=True)
class FormTask:
    spec: GraphSpec
    kind: FormKind
    attention: Choice
    folder: Path
    """For its files."""

    @in_one_chunk
    def run(self, gpu: GpuLock) -> Form:
        spec, settings = self.spec, self.spec.settings
        every, unread = spec.calls(spec.records), spec.group.unread
        context = PassContext(
            settings.environment,
            has_lora=self.kind == "lora",
            quantized_attention=self.attention.replaced,
            backend=spec.backend,
            sparse_attention=self.attention.sparse,
        )
        export = partial(ExportedModule, spec.module, passes=settings.passes, context=context, unread=unread)
        options = settings.options | MAX_AUTOTUNE if self.kind == "max_autotune" else settings.untuned_options
        start, waited, held = perf_counter(), gpu.waited, gpu.held
        with untied(spec.module), preferring(self.attention.sdpa), autotuning_under(gpu):
            traced = exported_with_axes(
                export, every, spec.calls(spec.unserved), spec.axes, unread, spec.has_autograd
            )
            if spec.is_splittable and not all(map(partial(accepts, traced.signature()), every)):
                raise BuildError("its code fixes the sizes that it is traced at", _KEEP_SIZES_DYNAMIC)
            exported = perf_counter()
            build = traced.compile(self.folder, options)
            graph = _record(spec, traced, self.attention) if self.kind == "plain" else None
        inductor = perf_counter() - exported - (gpu.waited - waited)
        timings = f"export {exported - start:.1f} s, Inductor {inductor:.1f} s"
        if gpu.held > held:
            timings += f", of which {gpu.held - held:.1f} s on the GPU"
        return Form(traced.signature(), traced.matches, graph, build, timings)

    def run_elsewhere(self, identity: tuple[str, str], gpu: GpuLock) -> Form:
        """On a copy, in a process that lacks whatever the program has changed in torch or in a library."""
        settings = replace(self.spec.settings, torch_state=torch_state())
        if replace(self.spec, settings=settings).identity != identity:
            raise BuildError("the program has changed its code or the settings of torch")
        gpu.priority = "auxiliary" if self.spec.is_auxiliary else "target"
        return self.run(gpu)


def _record(spec: GraphSpec, traced: ExportedModule, attention: Choice) -> ExportedGraph:
    environment, calls = spec.settings.environment, [each.call for each in spec.records]
    signature = spec.batch.added_to(traced.signature()) if spec.batch else traced.signature()
    served = spec.served(signature)
    if served and not all(accepts(signature, each) for each in calls):  # other graphs have the rest
        signature = narrowed(signature, signature.sizes(served[0].call.tensor_meta()))
    signature = with_products(signature, spec.axes)
    sizes = _traced_sizes(signature, traced.call, calls)
    operations = recorded_operations(
        spec.module, traced.call, environment.device, signature, traced.weights, traced.scalar_inputs, sizes
    )
    weights = Weights(traced.weights)
    on_host = (path for path, tensor in weights.tensors.items() if tensor.is_cpu)
    largest = max(traced.weights.values(), key=torch.numel, default=None)
    return ExportedGraph(
        name=graph_stem(spec.group.module_class),
        modules=tuple(spec.group.paths),
        module_class=spec.group.module_class,
        fingerprint=spec.structure.digest,
        unquantized_fingerprint=spec.structure.unquantized_digest,
        host_weights=tuple(on_host) if environment.cuda else (),
        channels_last=traced.channels_last,
        auxiliary=spec.is_auxiliary,
        code=spec.group.code,
        signature=signature,
        output=traced.output,
        operations=tuple(operations),
        weights=tuple(traced.weights),
        weight_layout=weights.layout,
        largest_weight=None if largest is None else describe_tensor(largest),
        checks_values=traced.checks_values,
        attention=attention.sdpa,
        quantized_attention=attention.replaced,
        sparse_attention=attention.sparse,
        requires=("sparse_attention",) * bool(attention.sparse),
        matches=traced.matches,
        custom_operations=traced.custom_operations,
        factor_count=len(traced.scalar_inputs),
    )


def _traced_sizes(signature: Signature, exported: Call, calls: Sequence[Call]) -> list[dict[str, int]]:
    """Where the operations are recorded. `load` traces at the first, and a batch of 2 holds for any batch."""
    served = [each for each in calls if accepts(signature, each)]
    sizes = [signature.sizes(each.tensor_meta()) for each in (exported, *served)]
    if batch := signature.per_sample:
        sizes[0][batch] = max(signature.axes[batch][0], 2)
    return [*sizes, *filter(signature.covers, (each for each, _ in probed_sizes(signature)))]
