"""Running aotpress as a user does: in a process of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
SMALL_WAN = SUPPORT / "tiny-wan.toml"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# On a Space, Gradio listens on all interfaces for requests to reload.
_NO_RELOADING = """
import os
if os.environ.get("SYSTEM") == "spaces":
    import gradio.http_server
    gradio.http_server.watchfn_spaces = lambda reloader: None
"""


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in variables.items()}}


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=1200)


def cli(*arguments, **variables):
    return python("-m", "aotpress", *arguments, **variables)


def printed_json(process):
    assert process.returncode == 0, process.stderr[-4000:]
    return json.loads(process.stdout)


def eventually(look, seconds=300):
    """The first answer of `look` that is true."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


@contextmanager
def app(folder, preamble="", script=TESTS.parent / "app.py", **variables):
    """An app, running in `folder`. The process has the page's address as `url`."""
    code = f"{preamble}\n{_NO_RELOADING}\nimport runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    variables = environment(PYTHONUNBUFFERED=1, GRADIO_ANALYTICS_ENABLED=False, **variables)
    with (output := folder / "stdout").open("w") as stdout:
        process = subprocess.Popen([sys.executable, "-c", code], cwd=folder, env=variables, stdout=stdout)

    def address():
        assert process.poll() is None, "the app has ended"
        return re.search(r"http://127\S+", output.read_text())

    try:
        process.url = eventually(address).group()
        yield process
    finally:
        with suppress(psutil.Error):  # `spaces` keeps a worker warm
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()
