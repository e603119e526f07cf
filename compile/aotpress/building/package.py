"""From a model in memory to a verified package in a folder. Only this needs the GPU, and it never uploads."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..compiler.capture.calls import Capture, capture
from ..compiler.capture.targets import find, find_auxiliary, lora_targets, targets_of
from ..compiler.graphs.compiler import Compiler
from ..compiler.graphs.generator import Generator
from ..compiler.graphs.pool_size import PoolSize
from ..compiler.graphs.progress import ProgressTracker
from ..compiler.graphs.spec import Settings
from ..compiler.quantize import quantized
from ..compiler.shapes.dynamic import declared_dims, declared_integers
from ..compiler.stock_format import StockFormat
from ..compiler.verify.coverage import coverage
from ..compiler.verify.gate import Verifier
from ..config import Config, suggestion
from ..core.collector import frozen
from ..core.modules.components import named_modules
from ..environment import Environment
from ..errors import BuildError, ConfigError
from ..events import Log
from ..format.graph import Graph, speedup
from ..format.manifest import BuildKey, Manifest, Package, VerifiedPackage, abridged
from ..lora.layers import lora_removed
from ..precision.attention import FULL
from ..serving.load.loader import unpatched
from ..sources.base import Workload
from ..store.graphs import GraphCache
from ..version import __version__
from .parts import compile_in_parts

_SLOW_IMPORTS = (
    "diffusers.models.modeling_utils",
    "diffusers.loaders.peft",
    "transformers.modeling_utils",
)


def build(
    workload: Workload,
    config: Config,
    build_key: BuildKey,
    environment: Environment,
    folder: Path,
    cache: GraphCache,
    log: Log,
) -> Manifest:
    """Capture, compile and verify. The model is left as it was."""
    with (
        open_compiler(config, build_key, environment, folder, cache, ProgressTracker(), log) as compiler,
        compiling(workload, config, build_key, compiler, log, restore=True) as compilation,
    ):
        package = compilation.finish()
    return make_manifest(package, config, build_key)


@contextmanager
def open_compiler(
    config: Config,
    build_key: BuildKey,
    environment: Environment,
    folder: Path,
    cache: GraphCache,
    progress: ProgressTracker,
    log: Log,
    weights: float = 0,
) -> Iterator[Compiler]:
    """`weights` are the bytes of a model that is still to be loaded."""
    config.plan.require_support(environment)
    settings, size = (
        Settings.of(config, environment, build_key.max_autotune),
        PoolSize.here(environment, weights),
    )
    libraries = [name for name in _SLOW_IMPORTS if name in sys.modules]
    with (
        closing(Generator(environment, size, libraries, log)) as generator,
        closing(Compiler(folder, settings, generator, cache, progress, log)) as compiler,
    ):
        yield compiler


@contextmanager
def compiling(
    workload: Workload,
    config: Config,
    build_key: BuildKey,
    compiler: Compiler,
    log: Log,
    *,
    restore: bool,
    early: Capture | None = None,
) -> Iterator[Compilation]:
    """Inside, the GPU is free and the C++ compiler is running, until the compilation's `finish`.

    With `restore`, a model that the config quantises gets its own weights back at the end. `early` is what
    `submit_early` has captured.
    """
    settings, environment = compiler.settings, compiler.settings.environment
    model, targets = workload.model, targets_of(workload.model, config)
    lora = lora_targets(model, targets, config.lora, log)
    stock = StockFormat(model, workload.examples, settings.passes, settings.options, config.gate, log)
    check = stock.require_supported if build_key.stock_format else lambda _: None
    with (
        unpatched(model),
        lora_removed(*targets.values()),
        quantized(model, config, restore) as layers,
        frozen(),
    ):
        with log.stage("capture"):
            check(traced := capture_calls(workload, config, seed=1))
        traced, parts, splits = compile_in_parts(compiler, workload, config, traced, lora, check, log)
        compiler.generator.close_pool()
        with log.stage("capture fresh inputs"):
            fresh = _fresh_capture(workload, traced, compiler.paths, parts, early)
        package = Package(
            name=build_key.name,
            environment=environment,
            quantization=layers.rules,
            attention=config.attention,
            graphs=(),
            splits=splits,
        )
        verifier = Verifier(package, compiler.folder, traced, fresh, config.gate, layers.originals, log)
        yield Compilation(
            workload, config, compiler, verifier, stock if build_key.stock_format else None, log
        )


@dataclass(frozen=True)
class Compilation:
    """A package whose graphs are exported, and whose kernels are generated."""

    workload: Workload
    config: Config
    compiler: Compiler
    verifier: Verifier
    stock: StockFormat | None
    log: Log

    def finish(self) -> VerifiedPackage:
        """Wait for the C++ compiler, and put each graph through the gate."""
        compiler, verifier, log = self.compiler, self.verifier, self.log
        verified = []
        for graph in compiler.finish():
            with compiler.verifying(graph):
                verified.append(verifier.verify(graph))
        verified.sort(key=lambda graph: compiler.names.index(graph.name))
        _require_outputs(self.config, verified)
        with log.stage("time the graphs"):
            graphs = self._without_slower_auxiliary(list(map(verifier.measure, verified)))
            share = self._coverage([graph for graph in graphs if not graph.auxiliary])
        compiler.offer(graphs)
        found = {
            "attention": self.config.attention if any(each.quantized_attention for each in graphs) else FULL,
            "graphs": graphs,
            "failures": tuple(dict.fromkeys(compiler.failures)),
            "inductor_options": compiler.settings.options,
            "passes": {name: each.version for name, each in compiler.settings.passes.items()},
            "coverage": share,
            "reused_graphs": compiler.reused,
        }
        package = VerifiedPackage.model_validate(dict(verifier.package) | found)
        if self.stock:
            package = package.model_copy(
                update={"stock": self.stock.make(package, verifier.folder, verifier.traced)}
            )
        covered = f", in {share:.0%} of a step's time" if share is not None else ""
        log.info(f"verified: maxdiff {package.maxdiff:.2e}, speed-up {package.speedup:.2f}x{covered}")
        self._warn_of_dropped_attention(package)
        if package.covers_little:
            log.warning("this package covers less than half of a step, so the model gains little from it")
        if package.slower_than_eager:
            log.warning(f"this package is slower than eager on {package.environment.hardware}")
        return package

    def _warn_of_dropped_attention(self, package: VerifiedPackage) -> None:
        if backend := self.compiler.settings.backend:
            without = (each for each in package.graphs if not (each.auxiliary or each.quantized_attention))
            for graph in (each for each in without if each.attention or package.attention == FULL):
                self.log.warning(f"{graph.name} runs without the {backend.label} that the config asks for")

    def _without_slower_auxiliary(self, graphs: Sequence[Graph]) -> tuple[Graph, ...]:
        """A module keeps all its graphs or none, since its calls follow on each other."""
        slower = set[str]()
        for modules in dict.fromkeys(graph.modules for graph in graphs if graph.auxiliary):
            own = [graph for graph in graphs if graph.modules == modules]
            is_kept = (gain := speedup(own) or 0) > 1
            self.log.info(f"{modules[0]} is {'kept' if is_kept else 'left to eager'}, at {gain:.2f}x")
            for graph in () if is_kept else own:
                slower.add(graph.name)
                for file in (*graph.binaries, graph.structure_file):
                    (self.verifier.folder / file).unlink()
        return tuple(graph for graph in graphs if graph.name not in slower)

    def _coverage(self, graphs: Sequence[Graph]) -> float | None:
        workload = self.workload
        modules, targets = named_modules(workload.model), targets_of(workload.model, self.config)
        return coverage(modules, targets, graphs, workload.examples(1)[0], workload.may_be_interrupted)


def _fresh_capture(
    workload: Workload, traced: Capture, paths: Set[str], parts: Collection[str], early: Capture | None
) -> Capture:
    missing = paths - early.paths if early else paths
    if early and not missing:
        return early
    modules = {path: each for path, each in named_modules(workload.model).items() if path in missing}
    like = traced.of(missing) if workload.may_be_interrupted else None
    fresh = capture(modules, workload.examples(2), like, parts)
    if early:
        fresh.absorb(early)
    return fresh


def capture_calls(workload: Workload, config: Config, seed: int) -> Capture:
    """The calls that the examples make to the config's targets."""
    targets = targets_of(workload.model, config) | find_auxiliary(workload.model, config)
    found = capture(targets, workload.examples(seed))
    if not found.groups and not found.unsupported:
        raise BuildError(
            "The examples never call a target. Check `targets`, and that each example runs the model."
        )
    for name, axis in config.axes.items():
        if axis.targets:
            find(axis.targets, named_modules(workload.model), f"The `targets` of the axis `{name}`")
        calls = [
            record.call.with_size_arguments(declared_integers(record.call, config.axes))
            for record in found.records
            if name in config.axes_of(record.path)
        ]
        if calls and not axis.optional and not any(declared_dims(call, axis) for call in calls):
            tensors = ", ".join(dict.fromkeys(path for call in calls for path in call.tensors))
            raise ConfigError(f"The axis `{name}` is in no call: {axis.dims[0]} is not a dim of {tensors}.")
    return found


def make_manifest(
    package: VerifiedPackage, config: Config, build_key: BuildKey, **of_the_run: Any
) -> Manifest:
    """The one place where a build's manifest is made. Nothing changes it afterwards."""
    return Manifest(
        **dict(build_key) | dict(package),
        aotpress=__version__,
        created=datetime.now(timezone.utc).replace(microsecond=0),
        config=abridged(config.settings()),
        model=config.model,
        **of_the_run,
    )


def _require_outputs(config: Config, graphs: Sequence[Graph]) -> None:
    """A bound on an output that does not exist would hold for ever."""
    checks = [check for graph in graphs for check in graph.checks]
    for output in config.gate.maxdiff:
        if not any(config.gate.names(output, check) for check in checks):
            outputs = {check.output.removeprefix("output.") for check in checks}
            raise ConfigError(
                f"`gate.maxdiff` names no output with `{output}`. {suggestion(output, outputs)}"
            )
