"""Processes that export and compile graphs side by side. Export and Inductor each keep one core busy."""

from __future__ import annotations

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...errors import BuildError, summary
from ...machine import end_processes

_SCRIPT = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)  # the build ends it
sys.path[:] = sys.argv[3:]
os.nice(5)  # the build's own process has to keep the GPU busy
from {module} import serve
serve(int(sys.argv[1]), sys.argv[2])
"""


class CompilePool:
    """A task waits until a process is free for it, and can be cancelled until then.

    `multiprocessing` is of no use here: ZeroGPU's worker is a daemon, and a fork breaks CUDA.
    """

    def __init__(self, size: int, threads: int, lock_file: Path, setup: Callable[[], object]) -> None:
        """Each process calls `setup` once, and may compile that many Triton kernels at a time."""
        self._tasks: queue.SimpleQueue[tuple[bytes, Future[Any]] | None] = queue.SimpleQueue()
        self._size = size
        self._start_one = partial(self._start, threads, lock_file, setup)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._submitted = 0

    def __len__(self) -> int:
        return self._size

    def start(self, count: int) -> None:
        """Until it has that many processes, or its size. They take seconds to import torch."""
        while len(self._processes) < min(count, self._size):
            self._processes.append(self._start_one())

    def submit(self, task: bytes) -> Future[Any]:
        """`task` is what `placeholders.dumps` makes of a function that takes the GPU's lock."""
        self.start(self._submitted)  # the build's own process can take the first
        self._submitted += 1
        self._tasks.put((task, future := Future[Any]()))
        return future

    def close(self) -> None:
        for process in self._processes:
            self._tasks.put(None)
            end_processes(process.pid)
        while self._processes:  # each takes a moment to give up its CUDA context
            self._processes.pop().wait()

    def _start(self, threads: int, lock_file: Path, setup: Callable[[], object]) -> subprocess.Popen[bytes]:
        ours, theirs = Pipe()
        script = _SCRIPT.format(module=__name__)
        command = [sys.executable, "-c", script, str(theirs.fileno()), str(lock_file), *sys.path]
        variables = {"TORCHINDUCTOR_COMPILE_THREADS": str(threads)} | os.environ | {"SPACES_ZERO_GPU": ""}
        with theirs:
            process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=2, env=variables
            )
        threading.Thread(target=self._feed, args=(ours, setup), daemon=True).start()
        return process

    def _feed(self, process: Connection, setup: Callable[[], object]) -> None:
        future = Future[Any]()
        try:
            process.send(setup)
            process.recv()
            for task, future in iter(self._tasks.get, None):
                if future.set_running_or_notify_cancel():
                    process.send_bytes(task)
                    result = process.recv()
                    (future.set_exception if isinstance(result, BuildError) else future.set_result)(result)
        except Exception:  # noqa: BLE001  The build waits for an outcome, whatever happens.
            if not future.done():
                future.set_exception(BuildError("its process has ended"))
        finally:
            process.close()


def serve(descriptor: int, lock_file: str) -> None:
    from ...core.collector import freeze_once, without_collections
    from ...events import drop_library_noise
    from ..inductor.autotuning import GpuLock
    from ..placeholders import loads

    drop_library_noise()
    os.set_inheritable(descriptor, False)
    parent, gpu = Connection(descriptor), GpuLock(Path(lock_file))
    with suppress(EOFError, ConnectionError):  # the build is over
        parent.recv()()
        freeze_once()
        parent.send("ready")
        while task := parent.recv_bytes():
            with without_collections():  # Inductor's garbage takes seconds, which the build need not wait for
                try:
                    result = loads(task)(gpu)
                except Exception as error:  # noqa: BLE001  The build tries for itself, and gets the real error.
                    result = BuildError(summary(error))
                parent.send(result)
