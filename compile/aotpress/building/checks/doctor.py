"""What a build needs of this machine, checked before any of it is missed."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from ...environment import Environment, cuda_home, has_cuda_headers, library_versions
from ...errors import SetupError, StoreError
from ...hub.requests import TOKEN_CURE
from ...store import Store

_SCRATCH_BYTES = 2e9
_SPACE_TOKEN_CURE = "In the Space's settings, set the secret HF_TOKEN to a token that may write to the repo."


@dataclass(frozen=True)
class Finding:
    topic: str
    detail: str
    cure: str | None = None
    """None when all is well."""


def check_machine(environment: Environment) -> list[Finding]:
    findings = [Finding("target", f"{environment.variant} ({environment.hardware})"), _compiler(), _disk()]
    torchao = library_versions(["torchao"]).get("torchao", "0")
    if Version(environment.torch).release < (2, 10) and Version(torchao) >= Version("0.18"):
        detail = f"On torch {environment.torch}, this torchao keeps diffusers from importing"
        findings.append(Finding("torchao", detail, "Uninstall torchao, or use torch 2.10 or newer."))
    return [*findings, _cuda_headers(environment), _python_headers()] if environment.cuda else findings


def check_store(store: Store) -> Finding:
    is_space = bool(os.environ.get("SPACE_ID"))
    if is_space and store.url is None and not Path(str(store)).is_relative_to("/data"):
        cure = f"Set the variable AOTI_DATASET_REPO to owner/name. {_SPACE_TOKEN_CURE}"
        return Finding("destination", f"A restart of this Space erases the folder {store}", cure)
    try:
        store.check_writable()
    except StoreError as error:
        cure = str(error).replace(TOKEN_CURE, _SPACE_TOKEN_CURE) if is_space else str(error)
        return Finding("destination", f"{store} cannot be written to", cure)
    return Finding("destination", f"{store} can be written to")


def require_machine(environment: Environment) -> None:
    for finding in check_machine(environment):
        if finding.cure:
            raise SetupError(f"{finding.detail}. {finding.cure}")


def _compiler() -> Finding:
    compiler = os.environ.get("CXX") or "g++"  # where Inductor looks
    try:
        version = subprocess.run(
            [compiler, "--version"], capture_output=True, text=True, check=True, timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        cure = "Install one (`apt install g++`), or set CXX to its path."
        return Finding("compiler", f"There is no working C++ compiler named {compiler}", cure)
    return Finding("compiler", version.stdout.partition("\n")[0])


def _cuda_headers(environment: Environment) -> Finding:
    if has_cuda_headers(home := cuda_home(environment)):
        return Finding("CUDA headers", str(home))
    cure = "Install the CUDA toolkit or use a CUDA devel image, and point CUDA_HOME at it."
    return Finding("CUDA headers", f"There are no CUDA headers in {home}", cure)


def _python_headers() -> Finding:
    if Path(sysconfig.get_path("include"), "Python.h").is_file():
        return Finding("Python headers", "found")
    return Finding(
        "Python headers", "Triton needs Python.h, which is missing", "Install it (`apt install python3-dev`)."
    )


def _disk() -> Finding:
    free = shutil.disk_usage(tempfile.gettempdir()).free
    detail = f"{free / 1e9:.1f} GB is free for the compiler's files"
    return Finding(
        "disk", detail, "Free 2 GB, or point TMPDIR at a larger disk." if free < _SCRATCH_BYTES else None
    )
