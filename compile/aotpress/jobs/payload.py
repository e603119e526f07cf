"""What a Job runs: this very source, which it fetches from the destination repo."""

from __future__ import annotations

import hashlib
import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..building.rebuild import build_arguments
from ..config import portable_files
from ..environment import library_versions
from ..store.base import JOBS
from .matrix import TORCH, Job

LIBRARIES = (
    *("accelerate", "diffusers", "filelock", "ftfy", "huggingface_hub", "imageio", "imageio-ffmpeg"),
    *("packaging", "peft", "Pillow", "psutil", "pydantic", "rich", "scikit-image", "tomli-w"),
    *("PyYAML", "transformers", "typer"),
)
"""A Job gets the versions that are installed here, so that its package counts as up to date here."""

# The image has a compiler and CUDA's headers, but no Python. uv brings one.
_SHELL = (
    "command -v uv >/dev/null || "
    "{ apt-get update -qq && apt-get install -y -qq python3-pip && pip install -q uv; } >/dev/null && "
    'exec uv run --no-project "$@"'
)
_LAUNCHER = """\
import hashlib, io, os, pathlib, sys, tempfile, zipfile
from huggingface_hub import hf_hub_download
kind, repo, path, *arguments = sys.argv[1:]
content = pathlib.Path(hf_hub_download(repo, path, repo_type=kind)).read_bytes()
if hashlib.sha256(content).hexdigest() not in path:
    sys.exit(f"error: {path} is not what was submitted. Delete it from the repo, and submit again.")
os.chdir(tempfile.mkdtemp())
zipfile.ZipFile(io.BytesIO(content)).extractall()
os.execv(sys.executable, [sys.executable, "-m", "aotpress", *arguments])
"""


@dataclass(frozen=True)
class Payload:
    content: bytes
    """A zip file: the package `aotpress`, and a folder for each config."""

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> Payload:
        package = Path(__file__).parents[1]
        files = {f"aotpress/{path.relative_to(package)}": path.read_bytes() for path in package.rglob("*.py")}
        for job in jobs:
            files |= {f"{_folder(job)}/{name}": data for name, data in portable_files(job.config).items()}
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name in sorted(files):  # without dates, so that the same files make the same name
                archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
        return cls(buffer.getvalue())

    @property
    def path(self) -> str:
        return f"{JOBS}/{hashlib.sha256(self.content).hexdigest()}.zip"

    def command(self, job: Job, destination: str, flags: Sequence[str]) -> list[str]:
        names = [
            *LIBRARIES,
            *["spaces"] * job.build_key.stock_format,
        ]
        own = {canonicalize_name(Requirement(each).name) for each in job.config.requirements}
        names = [name for name in names if canonicalize_name(name) not in own]
        versions = library_versions(names) | {"torch": job.torch, "torchvision": TORCH[job.torch].torchvision}
        needs = [
            f"--with={name}=={versions[name].partition('+')[0]}" if name in versions else f"--with={name}"
            for name in ("torch", "torchvision", *names)
        ]
        needs += (f"--with={each}" for each in job.config.requirements)
        repo = destination.removeprefix("models/")
        source = ["dataset" if repo == destination else "model", repo, self.path]
        build = [*build_arguments(job.config, job.build_key, _folder(job)), "--to", destination, *flags]
        return ["bash", "-c", _SHELL, "aotpress", *needs, "python", "-c", _LAUNCHER, *source, *build]


def _folder(job: Job) -> str:
    return f"configs/{job.config.name}"
