"""The folders of the source are its layers, and `make test` refuses an import against them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from processes import TESTS, environment

PACKAGE = TESTS.parent / "compile" / "aotpress"


@pytest.mark.parametrize(
    ("file", "code", "complaint"),
    [
        ("serving/extra.py", "from ..core import calls", None),
        (
            "serving/extra.py",
            "from ..compiler import export",
            "serving is not allowed to import aotpress.compiler",
        ),
        (
            "core/extra.py",
            "def late():\n    from ..store import hub",
            "core is not allowed to import aotpress.store",
        ),
        ("extra.py", "", "are not listed as layers"),
    ],
)
def test_the_layers_are_checked(tmp_path, file, code, complaint):
    shutil.copytree(PACKAGE, tmp_path / "aotpress", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "aotpress" / file).write_text(code)
    linter = Path(sys.executable).with_name("lint-imports")
    command = [linter, "--no-cache", "--config", TESTS.parent / "pyproject.toml"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(COLUMNS=200), capture_output=True, text=True)
    assert done.returncode == bool(complaint), done.stdout
    assert (complaint or "1 kept") in done.stdout
