"""Running aotpress as a user does: in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in variables.items()}}


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=1200)


def cli(*arguments, **variables):
    return python("-m", "aotpress", *arguments, **variables)


def printed_json(process):
    assert process.returncode == 0, process.stderr[-4000:]
    return json.loads(process.stdout)
