"""Triton's compiler for a GPU that is not there."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import Autotuner
from triton.runtime.jit import mangle_type


def assert_fits(function, types, options, capability, shared_kb, spilled_bytes=0):
    """That a kernel compiles within the shared memory and without spills. `options` has its constants too."""
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    constants = {name: value for name, value in options.items() if name in signature}
    launch = {name: value for name, value in options.items() if name not in signature}
    aligned = {
        (index,): [["tt.divisibility", 16]] for index, each in enumerate(signature.values()) if "*" in each
    }
    source = ASTSource(function, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), launch)
    with tempfile.NamedTemporaryFile(buffering=0) as cubin:
        cubin.write(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    assert int(re.search(r"STACK:(\d+)", usage)[1]) <= spilled_bytes, usage
    assert compiled.metadata.shared <= shared_kb * 1024


@contextmanager
def assert_launches_fit(module, capability, shared_kb):
    """That each kernel which `module` launches meanwhile fits, in each setting of its autotuner."""
    with mock.patch.object(module, "wrap_triton") as wrap_triton:
        yield
    wrap_triton.assert_called()
    launches = wrap_triton.return_value.__getitem__.return_value.call_args_list
    for wrapped, (values, options) in zip(wrap_triton.call_args_list, launches, strict=True):
        (kernel,), settings = wrapped.args, [{}]
        if isinstance(kernel, Autotuner):
            kernel, settings = kernel.fn, [each.all_kwargs() for each in kernel.configs]
        types = dict(zip(kernel.arg_names, map(mangle_type, values), strict=False))
        absent = {name: None for name, value in zip(kernel.arg_names, values, strict=False) if value is None}
        tensors = [id(value) for value in values if isinstance(value, Tensor)]
        assert len(set(tensors)) == len(tensors), "Inductor may write a tensor once for each argument"
        for setting in settings:
            assert_fits(kernel, types, options | absent | setting, capability, shared_kb)
