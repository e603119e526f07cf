"""The symbol versions that native code takes from glibc and libstdc++, and those that a machine has."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

OLDEST_SPACE = ("GLIBC_2.36", "GLIBCXX_3.4.30", "CXXABI_1.3.13")
"""What the image of a Space on Python 3.10 has. That for 3.12 is newer."""

_VERSION = re.compile(rb"\0((?:GLIBC|GLIBCXX|CXXABI)_\d+(?:\.\d+)+)(?=\0)")
_LIBRARY = re.compile(r"/\S*/lib(?:c|stdc\+\+)[.-][\d.]*so[\d.]*$", re.MULTILINE)


def needed_by(package: bytes) -> tuple[str, ...]:
    """The newest of each family. A `.pt2` file holds its library uncompressed, string table and all."""
    names = sorted({name.decode() for name in _VERSION.findall(package)}, key=_parsed)
    return tuple({_parsed(name)[0]: name for name in names}.values())


def beyond(needs: Iterable[str], present: Iterable[str]) -> list[str]:
    """Those needs that are newer than what is present of their family."""
    newest = dict(sorted(map(_parsed, present)))
    return [name for name in needs if (parsed := _parsed(name))[1] > newest.get(parsed[0], parsed[1])]


def shortfall(needs: Iterable[str]) -> str | None:
    """Why code with these needs does not load in this process, or None if it does."""
    if not (missing := beyond(needs, _present())):
        return None
    return (
        f"it needs {' and '.join(missing)}, and this machine's system libraries are older. Build it again on "
        'this machine or as a Job, or give the Space a newer image with `python_version: "3.12"`.'
    )


@cache
def _present() -> tuple[str, ...]:
    """The symbol versions of the libraries that are loaded, which need not be the system's."""
    import torch  # noqa: F401  It brings libstdc++.

    files = set(_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace")))
    return tuple(name for file in files for name in needed_by(Path(file).read_bytes()))


def _parsed(name: str) -> tuple[str, tuple[int, ...]]:
    family, _, version = name.partition("_")
    return family, tuple(map(int, re.findall(r"\d+", version)))
