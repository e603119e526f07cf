"""A build that dies takes no other with it, and says why."""

import json
import shutil

import pytest
import torch

import aotpress
import toys
from aotpress.compiler import graphs
from processes import cli

ONE_KIND = "extends = 'tiny-flux'\ntargets = ['transformer.norm_out']\naxes = {}"


def compiler(folder, action):
    """A g++ that does `action` the first time that it is given a graph's code."""
    script = folder / "g++"
    script.write_text(
        f"""#!/bin/sh
        case "$*" in *.wrapper.cpp*) mkdir {folder}/once 2>/dev/null && {{ {action}; }};; esac
        exec {shutil.which("g++")} "$@"
        """
    )
    script.chmod(0o755)
    return script


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("kill -KILL $PPID", "was killed, as happens when memory runs out"),
        (
            "echo 'internal compiler error: Segmentation fault' >&2; exit 4",
            "status 4: internal compiler error",
        ),
    ],
    ids=["the build is killed", "the compiler crashes"],
)
def test_a_crash_fails_that_config_alone(tmp_path, action, cause):
    for name in ("first", "second"):
        (tmp_path / f"{name}.toml").write_text(ONE_KIND)
    files = (tmp_path / "first.toml", tmp_path / "second.toml")
    process = cli("build", *files, "--to", tmp_path / "store", "--json", CXX=compiler(tmp_path, action))
    first, second = json.loads(process.stdout)
    assert (process.returncode, first["status"], second["status"]) == (1, "failed", "published")
    assert cause in first["error"]
    assert cause in process.stderr
    assert [path.name for path in (tmp_path / "store").glob("*/")] == ["second"]


def test_running_out_of_memory_names_the_cure(tmp_path, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(graphs.Program, "compile", exhaust)
    with pytest.raises(aotpress.BuildError, match=r"Out of memory\. Ask for a larger GPU"):
        aotpress.publish(model := toys.stack(), toys.examples(model), name="toy", to=tmp_path)
