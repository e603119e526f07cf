"""Inductor times its kernels on the GPU. The processes of a build take turns at that."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, Literal
from unittest import mock

import torch
from filelock import FileLock
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.benchmarking import benchmarker

Priority = Literal["build", "target", "auxiliary"]
_POLL_SECONDS: dict[Priority, float] = {"build": 0.001, "target": 0.02, "auxiliary": 0.3}
"""Whoever asks more often nearly always gets the next turn. The build checks the targets' graphs first."""
_BRIEF = {"benchmark_iters": 25, "max_benchmark_duration": 5}
"""Runs and milliseconds, a quarter and a fifth of Inductor's. The shortest run counts, and comes early."""


class GpuLock:
    """Whoever holds it has the GPU's time and its free memory to itself. It is reentrant."""

    def __init__(self, file: Path) -> None:
        self._lock = FileLock(file, thread_local=False)
        self.priority: Priority = "build"
        self.waited = self.held = 0.0
        """In seconds."""

    def __enter__(self) -> None:
        start = perf_counter()
        self._lock.acquire(poll_interval=_POLL_SECONDS[self.priority])
        if self._lock.lock_counter == 1:
            self._since = perf_counter()
            self.waited += self._since - start

    def __exit__(self, *_: object) -> None:
        try:
            if self._lock.lock_counter == 1 and torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
                self.held += perf_counter() - self._since
        finally:
            self._lock.release()

    @contextmanager
    def released(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


@contextmanager
def autotuning_under(lock: GpuLock) -> Iterator[None]:
    """The autotuning block first waits for Triton, and takes the lock only then."""
    run_block, wait = PythonWrapperCodegen.generate_and_run_autotune_block, AsyncCompile.wait
    benchmark = benchmarker.benchmark_gpu

    def locked_block(wrapper: PythonWrapperCodegen) -> None:
        def wait_and_lock(compiler: AsyncCompile, scope: dict[str, Any]) -> None:
            with ThreadPoolExecutor() as pool:
                pool.map(_build_launchers, list(scope.values()))
            wait(compiler, scope)
            if torch.cuda.is_initialized():
                stack.enter_context(lock)

        with ExitStack() as stack, mock.patch.object(AsyncCompile, "wait", wait_and_lock):
            run_block(wrapper)

    def locked_benchmark(*args: Any, **kwargs: Any) -> Any:
        is_searching = config.max_autotune or config.coordinate_descent_tuning  # for small differences
        with lock:
            return benchmark(*args, **kwargs if is_searching else _BRIEF | kwargs)

    with (
        mock.patch.object(PythonWrapperCodegen, "generate_and_run_autotune_block", locked_block),
        mock.patch.object(benchmarker, "benchmark_gpu", locked_benchmark),
    ):
        yield


def _build_launchers(kernel: Any) -> None:
    """Into Triton's cache. Inductor would run the C compiler for one after the other.

    Nobody looks at what this raises: Inductor builds what is missing, and reports a kernel that has failed.
    """
    if task := getattr(kernel, "future", None):
        from triton.runtime import driver

        first = task.result()[0].compile_results[0].kernel
        driver.active.launcher_cls(first.src, first.metadata)
