"""From a model in memory to a verified package in a folder. Only this needs the GPU, and it never uploads."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path

from ..compiler.capture.calls import Capture, capture
from ..compiler.capture.targets import find, find_auxiliary, lora_targets, targets_of
from ..compiler.graphs import Compiler
from ..compiler.inductor.generate import start_workers
from ..compiler.quantize import Precision, quantized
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
from ..format.manifest import BuildKey, Manifest, Package, Samples, VerifiedPackage, abridged
from ..lora.layers import lora_removed
from ..precision.apply import require_support
from ..serving.load.loader import unpatched
from ..sources.base import Workload
from ..version import __version__
from .parts import compile_in_parts


def build(
    workload: Workload, config: Config, build_key: BuildKey, environment: Environment, folder: Path, log: Log
) -> Manifest:
    """Capture, compile and verify. The model is left as it was."""
    with compiling(workload, config, build_key, environment, folder, log, restore=True) as compilation:
        package = compilation.finish()
    return make_manifest(package, config, build_key)


@contextmanager
def compiling(
    workload: Workload,
    config: Config,
    build_key: BuildKey,
    environment: Environment,
    folder: Path,
    log: Log,
    *,
    restore: bool,
) -> Iterator[Compilation]:
    """Inside, the GPU is free and the C++ compiler is running, until the compilation's `finish`.

    With `restore`, a model that the config quantises gets its own weights back at the end.
    """
    require_support(config.quantize, environment)
    start_workers(environment)
    model, targets = workload.model, targets_of(workload.model, config)
    lora = lora_targets(model, targets, config.lora, log)
    with (
        unpatched(model),
        lora_removed(*targets.values()),
        quantized(model, config, restore) as precision,
        frozen(),
    ):
        yield Compilation(workload, config, build_key, environment, precision, lora, folder, log)


class Compilation:
    """Making one captures the calls, exports the graphs and generates their kernels."""

    def __init__(
        self,
        workload: Workload,
        config: Config,
        build_key: BuildKey,
        environment: Environment,
        precision: Precision,
        lora: Collection[str],
        folder: Path,
        log: Log,
    ) -> None:
        self._workload = workload
        self._config = config
        self._build_key = build_key
        self._environment = environment
        self._precision = precision
        self._folder = folder
        self._log = log

        if build_key.stock_format and config.auxiliary:
            log.info("the stock format has no place for `auxiliary` modules, so they are left out")
            config = config.model_copy(update={"auxiliary": ()})
        compiler = self._compiler = Compiler(folder, environment, config, build_key.max_autotune, lora, log)
        with log.stage("capture"):
            traced = capture_calls(workload, config, seed=1)
        self._stock = StockFormat(
            workload.model, workload.examples, compiler.passes, compiler.options, config.gate, log
        )
        check = self._stock.require_supported if build_key.stock_format else lambda _: None
        check(traced)
        descent = compile_in_parts(compiler, workload, config, traced, check, log)
        self._traced, self._splits = descent.traced, descent.splits
        compiler.require_any()
        with log.stage("capture fresh inputs"):
            served = {
                path: each for path, each in named_modules(workload.model).items() if path in compiler.paths
            }
            like = self._traced if workload.may_be_interrupted else None
            self._fresh = capture(served, workload.examples(2), like, descent.parts)

    def finish(self) -> VerifiedPackage:
        """Wait for the C++ compiler, and put each graph through the gate."""
        compiler, gate, log = self._compiler, self._config.gate, self._log
        empty = Package(name=self._build_key.name, environment=self._environment, graphs=())
        verifier = Verifier(
            empty, self._folder, self._traced, self._fresh, gate, self._precision.originals, log
        )
        verified = list(map(verifier.verify, compiler.finish()))
        _require_outputs(self._config, verified)
        with log.stage("time the graphs"):
            graphs = self._without_slower_auxiliary(list(map(verifier.measure, verified)))
            share = self._coverage([graph for graph in graphs if not graph.auxiliary])

        compiled = Package(
            name=empty.name,
            environment=empty.environment,
            quantization=self._precision.rules,
            graphs=graphs,
            failures=tuple(dict.fromkeys(compiler.failures)),
            splits=self._splits,
        )
        package = VerifiedPackage(
            name=compiled.name,
            environment=compiled.environment,
            quantization=compiled.quantization,
            graphs=graphs,
            failures=compiled.failures,
            inductor_options=compiler.options,
            passes={name: each.version for name, each in compiler.passes.items()},
            stock=self._stock.make(compiled, self._folder, self._traced)
            if self._build_key.stock_format
            else None,
            splits=compiled.splits,
            coverage=share,
        )
        covered = f", in {share:.0%} of a step's time" if share is not None else ""
        log.info(f"verified: maxdiff {package.maxdiff:.2e}, speed-up {package.speedup:.2f}x{covered}")
        if package.covers_little:
            log.warning("this package covers less than half of a step, so the model gains little from it")
        if package.slower_than_eager:
            log.warning(f"this package is slower than eager on {self._environment.hardware}")
        return package

    def _without_slower_auxiliary(self, graphs: Sequence[Graph]) -> tuple[Graph, ...]:
        """A module keeps all its graphs or none, since its calls follow on each other."""
        slower = set[str]()
        for modules in dict.fromkeys(graph.modules for graph in graphs if graph.auxiliary):
            own = [graph for graph in graphs if graph.modules == modules]
            is_kept = (gain := speedup(own) or 0) > 1
            self._log.info(f"{modules[0]} is {'kept' if is_kept else 'left to eager'}, at {gain:.2f}x")
            for graph in () if is_kept else own:
                slower.add(graph.name)
                for file in (*graph.binaries, graph.structure_file):
                    (self._folder / file).unlink()
        return tuple(graph for graph in graphs if graph.name not in slower)

    def _coverage(self, graphs: Sequence[Graph]) -> float | None:
        workload = self._workload
        modules, targets = named_modules(workload.model), targets_of(workload.model, self._config)
        return coverage(modules, targets, graphs, workload.examples(1)[0], workload.may_be_interrupted)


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
    package: VerifiedPackage,
    config: Config,
    build_key: BuildKey,
    *,
    model_commit: str | None = None,
    samples: Samples | None = None,
    gpu_seconds: float | None = None,
    gpu_size: str | None = None,
    command: str | None = None,
) -> Manifest:
    """The one place where a build's manifest is made. Nothing changes it afterwards."""
    return Manifest(
        **dict(build_key) | dict(package),
        aotpress=__version__,
        created=datetime.now(timezone.utc).replace(microsecond=0),
        config=abridged(config.settings()),
        model=config.model,
        model_commit=model_commit,
        samples=samples,
        gpu_seconds=gpu_seconds,
        gpu_size=gpu_size,
        command=command,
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
