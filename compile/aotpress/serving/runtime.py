"""Runs the native code in a `.pt2` file."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

from ..core.locks import process_lock
from ..environment import Environment, detect
from ..errors import DamagedError, GuardError, SetupError, StoreError, summary
from ..format import symbols
from .unpacked import removed_after_exit

CompiledFunction = Callable[[list[Tensor]], list[Tensor]]

# By process too: a ZeroGPU worker is a fork, and cannot use what its parent opened.
_functions: dict[tuple[int, str, torch.device], CompiledFunction] = {}
_opening = process_lock()


class Binary:
    """A `.pt2` file. It is opened at the first call, when the GPU is real."""

    def __init__(self, fetch: Callable[[], Path], sha256: str, environment: Environment) -> None:
        self._fetch = fetch
        self._sha256 = sha256
        self._content = b""  # about 1 MB, and safe from later changes to the store
        self.environment = environment

    def read(self) -> None:
        """Fetches the file and checks it, unless that is done."""
        if self._content:
            return
        content = (path := self._fetch()).read_bytes()
        if hashlib.sha256(content).hexdigest() != self._sha256:
            raise DamagedError(
                f"{path.name} does not have the SHA-256 that its manifest records. Build the package again."
            )
        if reason := symbols.shortfall(symbols.needed_by(content)):
            raise SetupError(f"{path.name} does not load here: {reason}")
        self._content = content

    def function(self, device: torch.device) -> CompiledFunction:
        try:
            self.read()
        except (StoreError, SetupError, OSError) as error:
            raise GuardError(str(error)) from error
        key = (os.getpid(), self._sha256, device)
        with _opening:
            if key not in _functions:
                built, found = self.environment.variant, detect(str(device)).variant
                if built != found:
                    raise GuardError(
                        f"the package is for {built}, and this is {found}", f"Build it for {found}."
                    )
                _functions[key] = self._open(device)
        return _functions[key]

    def _open(self, device: torch.device) -> CompiledFunction:
        try:
            with tempfile.NamedTemporaryFile(suffix=".pt2") as file, removed_after_exit():
                file.write(self._content)
                file.flush()
                # Not `aoti_load_package`: it compiles and runs programs to probe the CPU, which needs a
                # compiler and up to a minute. Single-threaded, because the other mode waits for the GPU to
                # finish one block before it launches the next.
                index = -1 if device.index is None else device.index
                loader = torch._C._aoti.AOTIModelPackageLoader(file.name, "model", True, 1, index)
        except (RuntimeError, OSError) as error:
            raise GuardError(
                f"the package cannot be opened here ({summary(error)}). It is unpacked in the temporary "
                "folder, which needs room"
            ) from error
        lock, thread = threading.Lock(), threading.local()

        def run(inputs: list[Tensor]) -> list[Tensor]:
            if device.type == "cuda" and not vars(thread):
                # Kernels are launched through the driver, which a new thread has no context for until
                # something calls the CUDA runtime.
                thread.ready = (
                    torch.cuda.is_current_stream_capturing() or torch.cuda.current_stream(device).query()
                )
            try:
                with lock:
                    return loader.boxed_run(inputs)
            except RuntimeError as error:  # a graph changes none of its inputs, so eager can still run
                raise GuardError(f"the graph failed ({summary(error)})") from error

        return run


def unregistered(operations: Iterable[str]) -> GuardError | None:
    """Why a graph that calls these custom operations cannot run in this process, if it cannot."""
    for name in operations:
        namespace, _, operation = name.partition("::")
        if not hasattr(getattr(torch.ops, namespace), operation):
            return GuardError(
                f"its graph calls the custom operation `{name}`, which is not registered",
                "Import the code that registers it, and set the model up as in the build.",
            )
    return None


def active_interceptor() -> str | None:
    """What is intercepting eager's operations right now, and would miss those inside a graph."""
    # torch has no public way to ask any of these.
    modules = torch.nn.modules.module
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return "a global forward hook is registered"
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode is active"
    if torch._C._len_torch_function_stack() and not all(
        isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack()
    ):
        return "a TorchFunctionMode is active"
    if replaced := _replaced_kernel(len(torch.library._impls)):
        return f"a kernel that the program has registered for `{replaced}` is active"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return "torch.jit is tracing"
    return None


@lru_cache(maxsize=1)
def _replaced_kernel(_count_of_registrations: int) -> str | None:
    """An ATen operation whose kernel is not torch's own any more. Inductor would not call the new one."""
    for key in list(torch.library._impls):
        namespace, name, backend = key.split("/")
        if namespace == "aten" and re.match(r"(Autograd)?(CPU|CUDA)|Composite", backend):
            dump = torch._C._dispatch_dump(f"aten::{name}")
            places = re.findall(rf"(?m)^{backend}(?:\[alias\])?: registered at (.+):\d+ ::", dump)
            if not (places and Path(places[0]).is_relative_to(Path(torch.__file__).parent)):
                return f"aten::{name}"
    return None
