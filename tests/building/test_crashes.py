"""A build that dies takes no other with it, and says why."""

import json
import shutil

import pytest
import torch

import aotpress
import toys
from aotpress.compiler.export.module import ExportedModule
from processes import cli

ONE_KIND = """
extends = "tiny-flux"
targets = ["transformer.norm_out"]
axes = {}
lora = false
inductor = { aot_inductor.precompile_headers = false }
"""


COMPILER = """#!/bin/sh
case "$*" in *.wrapper.cpp*)
    mkdir {folder}/first 2>/dev/null && kill -KILL $PPID && exit
    mkdir {folder}/second 2>/dev/null && echo 'internal compiler error' >&2 && exit 4;;
esac
exec {real} "$@"
"""


def test_a_killed_build_and_a_crashed_compiler_each_fail_one_config(tmp_path):
    (compiler := tmp_path / "g++").write_text(COMPILER.format(folder=tmp_path, real=shutil.which("g++")))
    compiler.chmod(0o755)
    files = [tmp_path / f"{name}.toml" for name in ("killed", "crashed", "fine")]
    for file in files:
        file.write_text(ONE_KIND)
    process = cli("build", *files, "--to", tmp_path / "store", "--json", CXX=compiler)
    killed, crashed, fine = json.loads(process.stdout)
    assert (process.returncode, fine["status"]) == (1, "published")
    assert "was killed, as happens when memory runs out" in killed["error"]
    assert "status 4: internal compiler error" in crashed["error"]
    assert all(each["error"] in process.stderr for each in (killed, crashed))
    assert [path.name for path in (tmp_path / "store").glob("*/")] == ["fine"]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError(
            'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":1154, please report'
        ),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_running_out_of_memory_says_what_to_do(tmp_path, monkeypatch, error):
    def exhaust(*_):
        raise error

    monkeypatch.setattr(ExportedModule, "compile", exhaust)
    with pytest.raises(aotpress.BuildError, match=r"Out of memory\. Ask for a larger GPU"):
        aotpress.publish(model := toys.stack(), toys.examples(model), name="toy", to=tmp_path)
