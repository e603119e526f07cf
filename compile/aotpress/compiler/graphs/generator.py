"""Exports and compiles one graph, with its form for LoRAs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from ...core.calls.call import Call, describe_tensor
from ...core.timing import milliseconds
from ...errors import BuildError, is_out_of_memory, summary
from ...events import Log, redact
from ...format import symbols
from ...format.graph import CompiledGraph, ExportedGraph, lora_file
from ...format.manifest import sha256
from ...format.signature import Signature
from ...serving.guard.candidate import Candidate
from ...serving.guard.guard import bare_guard
from ...serving.runtime import Binary
from ...tracing.weights import Weights
from ..attention import AttentionChooser, Choice, preferring
from ..capture.summary import recorded_operations, untied
from ..export.axes import exported_with_axes
from ..export.module import ExportedModule
from ..inductor.generate import MAX_AUTOTUNE
from ..passes.base import PassContext
from ..shapes.dynamic import accepts, corners, narrowed
from .spec import GraphSpec

_KEEP_SIZES_DYNAMIC = "Keep sizes away from NumPy, `int` and `range`, or name its blocks as `targets`."
_MIN_SPEED_RATIO = 0.995
"""Less than half a percent is noise."""


@dataclass(frozen=True)
class LoraForm:
    built: Future[None] | None = None
    matches: dict[str, int] = field(default_factory=dict)
    failure: str | None = None
    """It costs the LoRAs alone."""
    is_out_of_memory: bool = False


@dataclass(frozen=True)
class GeneratedGraph:
    """Its kernels are generated, and its C++ may still be building."""

    graph: ExportedGraph
    folder: Path
    built: Future[None]
    lora: LoraForm
    autotuned: bool = False

    def compiled(self) -> CompiledGraph:
        futures = list(filter(None, (self.built, self.lora.built)))
        wait(futures)
        for each in futures:
            each.result()
        file, *lora = [self.folder / each for each in (self.graph.file, self.graph.lora_file)][: len(futures)]
        return CompiledGraph(
            **dict(self.graph),
            sha256=sha256(file),
            lora_sha256=next(map(sha256, lora), None),
            needs=symbols.needed_by(b"".join(each.read_bytes() for each in (file, *lora))),
            autotuned=self.autotuned,
        )


def generate(spec: GraphSpec, name: str, folder: Path, chooser: AttentionChooser, log: Log) -> GeneratedGraph:
    """Does all that needs the GPU. The files in `folder` start with `name`."""
    settings, unread, autograd = spec.settings, spec.group.unread, spec.summary.trace.options.autograd
    every, waiting = spec.calls(spec.records), spec.calls(spec.unserved)
    attention = chooser.fastest(spec.module, waiting[0], autograd, spec.backend)
    context = PassContext(settings.environment, quantized_attention=attention.replaced, backend=spec.backend)
    export = partial(ExportedModule, spec.module, passes=settings.passes, context=context, unread=unread)
    tuned_file, tuned, lora = folder / f"{name}.tuned.pt2", None, LoraForm()
    with untied(spec.module), preferring(attention.sdpa):
        with log.stage(f"export {name}"):
            traced = exported_with_axes(export, every, waiting, spec.axes, unread, autograd)
        if spec.is_splittable and not all(map(partial(accepts, traced.signature()), every)):
            raise BuildError("its code fixes the sizes that it is traced at", _KEEP_SIZES_DYNAMIC)
        counts = ", ".join(f"{each} {count}" for each, count in traced.matches.items())
        log.info(f"{name}: matches by pass: {counts}" if counts else f"{name}: no pass is applied")
        with log.stage(f"compile {name}"):
            built = traced.compile(folder / f"{name}.pt2", settings.untuned_options)
        if settings.max_autotune:
            with log.stage(f"compile {name} with max_autotune"):
                tuned = traced.compile(tuned_file, settings.options | MAX_AUTOTUNE)
        if spec.has_lora and traced.has_layers and not autograd:
            lora = _lora_form(spec, traced, name, folder, log)
        generated = GeneratedGraph(_record(spec, traced, name, attention, lora), folder, built, lora)
    if tuned is None:
        return generated

    with log.stage(f"wait for the C++ of {name}"):
        tuned.result()
        generated.compiled()
    if is_faster := _is_faster(spec, generated.graph, tuned_file, file := folder / generated.graph.file, log):
        tuned_file.replace(file)
    tuned_file.unlink(missing_ok=True)
    return replace(generated, autotuned=is_faster)


def _lora_form(spec: GraphSpec, plain: ExportedModule, name: str, folder: Path, log: Log) -> LoraForm:
    signature = plain.signature()
    try:
        with log.stage(f"export and compile {name} for LoRAs"):
            traced = plain.with_lora()
            built = traced.compile(file := folder / lora_file(name), spec.settings.untuned_options)
        narrower = traced.signature()
        if narrower.tensors != signature.tensors or set(narrower.conditions) - set(signature.conditions):
            built.exception()
            file.unlink(missing_ok=True)
            raise BuildError(f"it holds for fewer sizes ({', '.join(narrower.conditions)})")
    except Exception as error:  # noqa: BLE001  Export and Inductor raise anything.
        log.failure(error, f"{name} will run eager with a LoRA")
        return LoraForm(failure=redact(summary(error)), is_out_of_memory=is_out_of_memory(error))
    return LoraForm(built, traced.matches)


def _record(
    spec: GraphSpec, traced: ExportedModule, name: str, attention: Choice, lora: LoraForm
) -> ExportedGraph:
    environment, calls = spec.settings.environment, [each.call for each in spec.records]
    signature = spec.batch.added_to(traced.signature()) if spec.batch else traced.signature()
    served = [each.call for each in spec.unserved if accepts(signature, each.call)]
    if served and not all(accepts(signature, each) for each in calls):  # other graphs have the rest
        signature = narrowed(signature, signature.sizes(served[0].tensor_meta()))
    sizes = _traced_sizes(signature, traced.call, calls)
    operations = recorded_operations(
        spec.module, traced.call, environment.device, signature, traced.weights, traced.scalar_inputs, sizes
    )
    weights = Weights(traced.weights)
    on_host = (path for path, tensor in weights.tensors.items() if tensor.is_cpu)
    largest = max(traced.weights.values(), key=torch.numel, default=None)
    return ExportedGraph(
        name=name,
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
        matches=traced.matches,
        lora_matches=lora.matches,
        custom_operations=traced.custom_operations,
        factor_count=len(traced.scalar_inputs),
    )


def _traced_sizes(signature: Signature, exported: Call, calls: Sequence[Call]) -> list[dict[str, int]]:
    """Where the operations are recorded. `load` traces at the first, and a batch of 2 holds for any batch."""
    served = [each for each in calls if accepts(signature, each)]
    sizes = [signature.sizes(each.tensor_meta()) for each in (exported, *served)]
    if batch := signature.per_sample:
        sizes[0][batch] = max(signature.axes[batch][0], 2)
    return [*sizes, *filter(signature.covers, (each for each, _ in corners(signature.axes)))]


def _is_faster(spec: GraphSpec, graph: ExportedGraph, tuned: Path, plain: Path, log: Log) -> bool:
    record = next((each for each in spec.unserved if accepts(graph.signature, each.call)), None)
    if record is None:
        return False

    def run(file: Path) -> Callable[[], object]:
        binary = Binary(lambda: file, sha256(file), spec.settings.environment)
        forward = bare_guard(record.module, Candidate(graph, binary))
        return torch.no_grad()(partial(record.call.run, forward))

    runs = {"tuned": run(tuned), "plain": run(plain)}
    after, before = milliseconds(runs, seconds_per_turn=0.3, turns=5).values()
    faster = after < before * _MIN_SPEED_RATIO
    verdict = "kept" if faster else "dropped"
    log.info(f"{graph.name}: max_autotune is {verdict}, with {after:.2f} ms against {before:.2f} ms")
    return faster
