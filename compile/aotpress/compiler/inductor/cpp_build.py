"""Inductor's calls of the C++ compiler, kept for later. They need no GPU, and may run in another process."""

from __future__ import annotations

import re
import shlex
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from torch._inductor import cpp_builder
from torch._inductor.package.package import package_aoti

from ...errors import BuildError
from . import compatibility


class CppBuild:
    def __init__(self, folder: Path) -> None:
        self.files: Any = []
        """What Inductor has written for the package."""
        self._folder = folder
        self._compiles: list[str] = []
        self._link: list[str] = []
        self._objects: dict[Path, bytes] = {}

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """A call that this does not recognise runs at once."""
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

    def run(self) -> Path:
        """Returns the `.pt2` file."""
        for path, content in self._objects.items():
            path.write_bytes(content)
        (self._folder / compatibility.FILE).write_text(compatibility.SOURCE)
        with ThreadPoolExecutor() as pool:
            for commands in (self._compiles, self._link):
                list(pool.map(lambda command: _run(command, self._folder), commands))
        package_aoti(str(file := self._folder / "package.pt2"), self.files)
        return file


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
