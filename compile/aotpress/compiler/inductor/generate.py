"""From an exported program to a `.pt2` file."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import cpp_builder, cpu_vec_isa
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen import triton as triton_codegen
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.codegen.cpp_wrapper_gpu import CppWrapperGpu
from torch._inductor.package.package import package_aoti
from torch._inductor.virtualized import V
from torch.utils import cpp_extension

from ...config import Config, suggestion
from ...environment import Environment, cuda_home, scratch_prefix
from ...errors import BuildError, ConfigError
from . import compatibility
from .choices import ReductionChoices

MAX_AUTOTUNE = {"max_autotune": True, "coordinate_descent_tuning": True}
_HUGE_GRAPH = 3000
"""Nodes. The C++ that launches this many is not optimised, to keep its build short."""


def inductor_options(environment: Environment, config: Config) -> dict[str, Any]:
    known = torch._inductor.list_options()
    for name in config.inductor.keys() - known:
        raise ConfigError(f"Inductor has no option `{name}`. {suggestion(name, known, list_all=False)}")
    options: dict[str, Any] = {
        # Stating the answer keeps Inductor from compiling and running test programs to find it, which
        # takes up to a minute. A CUDA graph has no use for vector instructions.
        "cpp.vec_isa_ok": environment.architecture == "avx2",
        # Otherwise the builder's thread count is baked in.
        "cpp.dynamic_threads": True,
    }
    if environment.cuda:
        # Precompiling would hold up the GPU. Without it, all the C++ builds in the background.
        options["aot_inductor.precompile_headers"] = False
    for scheme in config.plan.schemes:
        options |= scheme.inductor_options
    options |= config.inductor
    options.pop("triton.cudagraphs", None)  # often copied along, and ignored by AOTInductor
    return {name: value for name, value in options.items() if name in known}


def start_workers(environment: Environment) -> None:
    """Until its worker processes are up, which takes seconds, Inductor compiles one kernel after another."""
    if environment.cuda:
        AsyncCompile().use_process_pool()


def generate(
    exported: torch.export.ExportedProgram, file: Path, environment: Environment, options: Mapping[str, Any]
) -> Future[None]:
    """Generates and tunes the kernels, which needs the GPU. The future builds the C++ and writes `file`."""
    scratch, commands = Path(tempfile.mkdtemp(prefix=scratch_prefix(os.getpid()))), _DeferredCommands()
    options = {**options, "aot_inductor.package": True, "aot_inductor.output_path": str(scratch)}
    is_huge = len(exported.graph.nodes) > _HUGE_GRAPH
    choices = ReductionChoices(keeps_wide_rows=not is_huge)  # which has been measured on blocks only
    if is_huge:
        options = {"aot_inductor.compile_wrapper_opt_level": "O0", **options}
    try:
        with (
            _portable(environment),
            descriptors_in_cpp(),
            _without_comments(),
            V.set_choices_handler(choices),
            commands.postponed(),
        ):
            files: Any = torch._inductor.aot_compile(
                exported.module(), *exported.example_inputs, options=options
            )
    except BaseException:
        shutil.rmtree(scratch)
        raise

    def finish() -> None:
        try:
            commands.run(scratch)
            package_aoti(str(file), files)
        finally:
            shutil.rmtree(scratch)

    pool = ThreadPoolExecutor(1)
    future = pool.submit(finish)
    pool.shutdown(wait=False)
    return future


class _DeferredCommands:
    """Inductor's calls of the C++ compiler, kept for later. Any that this does not recognise run at once."""

    def __init__(self) -> None:
        self._compiles: list[str] = []
        self._link: list[str] = []
        self._objects: dict[Path, bytes] = {}

    @contextmanager
    def postponed(self) -> Iterator[None]:
        build = cpp_builder.CppBuilder.build

        def postpone(builder: cpp_builder.CppBuilder) -> None:
            command, target = builder.get_command_line(), Path(builder.get_target_file_path())
            if target.name.endswith((".wrapper.o", ".kernel.o")):
                self._compiles.append(command)
                target.touch()
            elif self._compiles and target.suffix == ".so":
                # glibc 2.41 refuses an executable stack.
                self._link.append(f"{command} {compatibility.LINK_ARGUMENTS} -Wl,-z,noexecstack")
                # Inductor deletes the linker's inputs as soon as it believes that it has linked.
                self._objects |= {
                    Path(word): Path(word).read_bytes()
                    for word in shlex.split(command)
                    if word.endswith(".o")
                }
            else:
                build(builder)

        with mock.patch.object(cpp_builder.CppBuilder, "build", postpone):
            yield

    def run(self, folder: Path) -> None:
        for path, content in self._objects.items():
            path.write_bytes(content)
        (folder / compatibility.FILE).write_text(compatibility.SOURCE)
        with ThreadPoolExecutor() as pool:
            for commands in (self._compiles, self._link):
                list(pool.map(lambda command: _run(command, folder), commands))


def _run(command: str, folder: Path) -> None:
    done = subprocess.run(shlex.split(command), cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        said = next((line for line in lines if "error" in line), lines[-1] if lines else "no message")
        is_in_the_code = re.search(r"\.(cpp|h):\d+:\d+: error", said)
        cure = (
            "Inductor wrote code that does not compile. Choose `targets` further inside."
            if is_in_the_code
            else "Check the free memory and disk, and run `aotpress doctor`."
        )
        raise BuildError(f"the C++ compiler ended with status {done.returncode}: {said[-300:]}", cure)


def descriptors_in_cpp() -> AbstractContextManager[Any]:
    """Inductor writes a tensor descriptor's sizes as Python, and in C++ `//` starts a comment."""
    write = CppWrapperGpu.generate_tma_descriptor

    def written_in_cpp(wrapper: CppWrapperGpu, descriptor: Any) -> None:
        with mock.patch.object(sympy.Expr, "__format__", lambda size, _: cexpr(size)):
            write(wrapper, descriptor)

    return mock.patch.object(CppWrapperGpu, "generate_tma_descriptor", written_in_cpp)


def without_input_checks() -> AbstractContextManager[Any]:
    """They take 60 lines of C++ for each weight, and run only for debugging. The guard has its own."""
    write = CppWrapperCpu.generate_input_output_runtime_checks

    def written_for_no_input(wrapper: CppWrapperCpu) -> None:
        with mock.patch.object(V.graph, "graph_inputs", {}):
            write(wrapper)

    return mock.patch.object(CppWrapperCpu, "generate_input_output_runtime_checks", written_for_no_input)


def _without_comments() -> AbstractContextManager[Any]:
    """Above each Triton kernel Inductor prints its nodes, with all their symbolic sizes, which is slow."""
    return mock.patch.object(triton_codegen, "get_kernel_metadata", lambda *_: ("", ""))


@contextmanager
def _portable(environment: Environment) -> Iterator[None]:
    """Inductor builds for the very CPU that it runs on, and has no option to do otherwise."""
    native_flags = cpp_builder._get_optimization_cflags
    avx2 = environment.architecture == "avx2"

    def generic(compiling: Any) -> list[str]:
        return [flag for flag in compiling if flag != "march=native"] + ["march=x86-64-v3"] * avx2

    def flags(*args: Any, **kwargs: Any) -> Any:
        found = native_flags(*args, **kwargs)  # newer torch gives the linker's flags too
        return (generic(found[0]), found[1]) if isinstance(found, tuple) else generic(found)

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*LeafSpec")  # torch warns about its own code
        stack.enter_context(mock.patch.object(cpp_builder, "_get_optimization_cflags", flags))
        if environment.cuda:  # torch looks once, when it is imported
            stack.enter_context(mock.patch.object(cpp_extension, "CUDA_HOME", str(cuda_home(environment))))
        stack.enter_context(
            mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", lambda: [cpu_vec_isa.VecAVX2()] * avx2)
        )
        yield
