"""From an exported program to its kernels and its C++."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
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
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
from torch._inductor.virtualized import V
from torch.utils import cpp_extension

from ...config import Config, suggestion
from ...environment import Environment, cuda_home
from ...errors import ConfigError
from .choices import ReductionChoices
from .cpp_build import CppBuild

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
        # Inductor would set this midway, and then build each launcher again, one after the other.
        os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(0)
        AsyncCompile().use_process_pool()


def generate(
    exported: torch.export.ExportedProgram, folder: Path, environment: Environment, options: Mapping[str, Any]
) -> CppBuild:
    """Generates and tunes the kernels, which needs the GPU. Its files go into a new folder in `folder`."""
    scratch = Path(tempfile.mkdtemp(dir=folder))
    options = {**options, "aot_inductor.package": True, "aot_inductor.output_path": str(scratch)}
    is_huge = len(exported.graph.nodes) > _HUGE_GRAPH
    choices = ReductionChoices(keeps_wide_rows=not is_huge)  # which has been measured on blocks only
    if is_huge:
        options = {"aot_inductor.compile_wrapper_opt_level": "O0", **options}
    with (
        _portable(environment),
        descriptors_in_cpp(),
        _without_comments(),
        _without_advice(),
        V.set_choices_handler(choices),
        (build := CppBuild(scratch)).postponed(),
    ):
        build.files = torch._inductor.aot_compile(
            exported.module(), *exported.example_inputs, options=options
        )
    return build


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
def _without_advice() -> Iterator[None]:
    """Warnings about torch's own code or about speed, on which a maintainer cannot act."""
    with warnings.catch_warnings():
        for text in ("LeafSpec", "TensorFloat32", "Online softmax", "generation for complex operators"):
            warnings.filterwarnings("ignore", f"(?s).*{text}")
        yield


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
        stack.enter_context(mock.patch.object(cpp_builder, "_get_optimization_cflags", flags))
        if environment.cuda:  # torch looks once, when it is imported
            stack.enter_context(mock.patch.object(cpp_extension, "CUDA_HOME", str(cuda_home(environment))))
        stack.enter_context(
            mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", lambda: [cpu_vec_isa.VecAVX2()] * avx2)
        )
        yield
