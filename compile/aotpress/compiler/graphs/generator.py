"""Makes the files of a graph: in a process of the pool where it can, and else in this one."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from ...core.timing import milliseconds
from ...environment import Environment, scratch_prefix
from ...errors import BuildError, is_out_of_memory, summary
from ...events import Log, redact
from ...format import symbols
from ...format.graph import CompiledGraph, ExportedGraph
from ...format.manifest import sha256
from ...serving.guard.candidate import Candidate
from ...serving.guard.guard import bare_guard
from ...serving.runtime import Binary
from ..attention import AttentionChooser, Choice
from ..inductor.autotuning import GpuLock
from ..inductor.generate import start_workers
from ..placeholders import dumps
from .forms import Form, FormKind, FormTask
from .pool import CompilePool
from .pool_size import PoolSize
from .spec import GraphSpec

_MIN_SPEED_RATIO = 0.995
"""Less than half a percent is noise."""


@dataclass(frozen=True)
class LoraForm:
    built: Future[Path] | None = None
    matches: dict[str, int] = field(default_factory=dict)
    failure: str | None = None
    """It costs the LoRAs alone."""
    is_out_of_memory: bool = False


@dataclass(frozen=True)
class GeneratedGraph:
    """Its kernels are generated, and its C++ may still be building."""

    graph: ExportedGraph
    built: Future[Path]
    lora: LoraForm
    autotuned: bool = False

    def written_to(self, folder: Path) -> CompiledGraph:
        futures = list(filter(None, (self.built, self.lora.built)))
        wait(futures)
        built, names = [each.result() for each in futures], (self.graph.file, self.graph.lora_file)
        file, *lora = (shutil.copyfile(each, folder / name) for each, name in zip(built, names, strict=False))
        return CompiledGraph(
            **dict(self.graph),
            sha256=sha256(file),
            lora_sha256=next(map(sha256, lora), None),
            needs=symbols.needed_by(b"".join(each.read_bytes() for each in built)),
            autotuned=self.autotuned,
        )


class _Submitted(NamedTuple):
    form: Future[Form]
    built: Future[Path]


class Generator:
    """While it is open, this process holds the lock `gpu` unless it compiles, traces or waits."""

    def __init__(
        self,
        environment: Environment,
        size: PoolSize,
        libraries: Iterable[str],
        log: Log,
    ) -> None:
        """The pool's processes import `libraries` while they wait for their first task."""
        with ExitStack() as stack:
            self._scratch = Path(stack.enter_context(TemporaryDirectory(prefix=scratch_prefix(os.getpid()))))
            self._threads = stack.enter_context(ThreadPoolExecutor(256))
            self.gpu = GpuLock(lock_file := self._scratch / "gpu.lock")
            setup = partial(_set_up, environment, tuple(libraries))
            self.pool = CompilePool(size.processes, size.threads, lock_file, setup)
            self._submitted: dict[tuple[object, FormKind], _Submitted] = {}
            stack.enter_context(self.gpu)
            stack.callback(self.close_pool)
            self.close = stack.pop_all().close
        start_workers(environment)
        self._chooser = AttentionChooser(environment, log)
        self._attention: dict[str, Choice] = {}
        self._log = log

    def close_pool(self) -> None:
        """The gate needs the GPU's memory, and the timings an idle machine."""
        for each in self._submitted.values():
            each.form.cancel()
        self.pool.close()

    def submit(self, spec: GraphSpec) -> None:
        """Has the pool start on a graph that `generate` will probably be asked for."""
        kinds: list[FormKind] = ["plain", "lora"]
        for kind in kinds[: 1 + spec.takes_lora]:
            if (spec.identity, kind) not in self._submitted:
                form = self.pool.submit(dumps(partial(self._task(spec, kind).run_elsewhere, spec.identity)))
                self._submitted[spec.identity, kind] = _Submitted(form, self._threads.submit(_built, form))

    @property
    def has_tasks(self) -> bool:
        return bool(self._submitted)

    def has_started(self, spec: GraphSpec) -> bool:
        submitted = self._submitted.get((spec.identity, "plain"))
        return bool(submitted and (submitted.form.running() or submitted.form.done()))

    def next_of(self, specs: Sequence[GraphSpec]) -> int:
        """The index of one that the pool has finished, or else 0. If it has begun that, it waits for any."""
        forms = {
            self._submitted[spec.identity, "plain"].form: index
            for index, spec in enumerate(specs)
            if self.has_started(spec)
        }
        if 0 in forms.values() and len(forms) > 1 and not any(map(Future.done, forms)):
            with self._log.stage("wait for the next graph"), self.gpu.released():
                wait(forms, return_when=FIRST_COMPLETED)
        return next((index for form, index in forms.items() if form.done()), 0)

    def generate(self, spec: GraphSpec, name: str) -> GeneratedGraph:
        """Does all that needs the GPU."""
        form, built = self._form(spec, "plain", name)
        assert form.graph
        counts = ", ".join(f"{each} {count}" for each, count in form.matches.items())
        self._log.check(f"{name}: matches by pass: {counts}" if counts else f"{name}: no pass is applied")
        lora = self._lora_form(spec, form, name) if spec.takes_lora else LoraForm()
        # The pool may have started on it when only one of its modules was known.
        own = {"name": name, "modules": tuple(spec.group.paths), "lora_matches": lora.matches}
        graph = form.graph.model_copy(update=own)
        generated = GeneratedGraph(graph, built, lora)
        if spec.settings.max_autotune:
            tuned_form, tuned = self._form(spec, "max_autotune", f"{name} with max_autotune")
            with self._log.stage(f"wait for the C++ of {name}"):
                files = tuned.result(), built.result()
            if _serves_all(tuned_form, form) and _is_faster(spec, graph, *files, self._log):
                return replace(generated, built=tuned, autotuned=True)
        return generated

    def _task(self, spec: GraphSpec, kind: FormKind) -> FormTask:
        if spec.key not in self._attention:
            (call,) = spec.calls([spec.unserved[0].restored()])
            self._attention[spec.key] = self._chooser.fastest(
                spec.module, call, spec.has_autograd, spec.backend
            )
        return FormTask(spec, kind, self._attention[spec.key], self._scratch)

    def _form(self, spec: GraphSpec, kind: FormKind, label: str) -> tuple[Form, Future[Path]]:
        submitted = self._submitted.pop((spec.identity, kind), None)
        if submitted and not submitted.form.cancel():
            try:
                with self._log.stage(f"compile {label}"), self.gpu.released():
                    form = submitted.form.result()
            except BuildError as error:
                self._log.info(f"{label} is compiled again, by the build's own process: {error}")
            else:
                self._log.info(f"{label}, beside other graphs: {form.timings}")
                return form, submitted.built
        task = self._task(spec, kind)
        with self._log.stage(f"compile {label}"), self.gpu.released():
            form = task.run(self.gpu)
        self._log.check(f"{label}: {form.timings}")
        return form, self._threads.submit(form.build.run)

    def _lora_form(self, spec: GraphSpec, plain: Form, name: str) -> LoraForm:
        try:
            form, built = self._form(spec, "lora", f"{name} for LoRAs")
            if not _serves_all(form, plain):
                raise BuildError(f"it holds for fewer sizes ({', '.join(form.signature.conditions)})")
        except Exception as error:  # noqa: BLE001  Export and Inductor raise anything.
            self._log.failure(error, f"{name} will run eager with a LoRA")
            return LoraForm(failure=redact(summary(error)), is_out_of_memory=is_out_of_memory(error))
        return LoraForm(built, form.matches)


def _set_up(environment: Environment, libraries: Iterable[str]) -> None:
    start_workers(environment)
    for name in libraries:
        import_module(name)


def _built(form: Future[Form]) -> Path:
    return form.result().build.run()


def _serves_all(form: Form, plain: Form) -> bool:
    ours, theirs = form.signature, plain.signature
    return ours.tensors == theirs.tensors and set(ours.conditions) <= set(theirs.conditions)


def _is_faster(spec: GraphSpec, graph: ExportedGraph, tuned: Path, plain: Path, log: Log) -> bool:
    if not (served := spec.served(graph.signature)):
        return False
    record = served[0].restored()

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
