"""What native code depends on: the torch build and the hardware."""

from __future__ import annotations

import os
import platform
import re
import shutil
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from .errors import SetupError


class Environment(BaseModel):
    model_config = ConfigDict(frozen=True)

    torch: str
    cuda: str | None
    """None for a CPU package, whichever build of torch made it."""
    architecture: str
    """A GPU's compute capability (`sm90`) or a CPU's instruction set (`avx2`)."""
    hardware: str

    @property
    def device(self) -> str:
        return "cuda" if self.cuda else "cpu"

    @property
    def capability(self) -> int:
        """Like 90 for sm90, and 0 for a CPU."""
        return int(self.architecture[2:]) if self.cuda else 0

    @property
    def has_bfloat16(self) -> bool:
        return not self.cuda or self.capability >= 80

    @property
    def variant(self) -> str:
        backend = f"cu{self.cuda.replace('.', '')}" if self.cuda else "cpu"
        return f"torch{self.torch}-{backend}-{self.architecture}"


_ZEROGPU_TOOLKITS = Path("/cuda-image/usr/local")
_worker_environments: list[Environment] = []


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "t", "true", "yes", "on")


def on_zerogpu() -> bool:
    return is_set("SPACES_ZERO_GPU")


def detect(device: str | None = None) -> Environment:
    """The environment of `device` in this process; by default the GPU's, if there is one."""
    import torch

    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    version = torch.__version__.partition("+")[0]
    if target.type == "cuda":
        major, minor = torch.cuda.get_device_capability(target.index)
        name = torch.cuda.get_device_name(target.index)
        return Environment(
            torch=version, cuda=torch.version.cuda, architecture=f"sm{major}{minor}", hardware=name
        )
    if target.type != "cpu":
        raise SetupError(
            f"aotpress compiles for CUDA and CPU, not for {target.type}. Move the model to one of them."
        )

    # CPU packages stop at AVX2, so that one package serves every recent x86 machine. Matmuls and
    # convolutions call into torch, which still uses all that the CPU has.
    capability = torch.backends.cpu.get_cpu_capability().lower().replace(" ", "")
    machine = platform.machine().lower()
    architecture = "avx2" if capability in ("avx2", "avx512") else f"{machine}_{capability}"
    return Environment(torch=version, cuda=None, architecture=architecture, hardware=f"{machine} CPU")


def expected() -> Environment:
    """What a GPU call will probably find. On ZeroGPU the main process only claims an architecture."""
    claim = worker_environment() or detect()
    override = os.environ.get("AOTPRESS_ARCHITECTURE")
    if not override or not claim.cuda:
        return claim
    if not re.fullmatch(r"sm\d+", override):
        raise SetupError(f"AOTPRESS_ARCHITECTURE is {override!r}. Write it like sm120, or unset it.")
    return claim.model_copy(update={"architecture": override})


def set_worker_environment(found: Environment) -> None:
    """Correct `expected` with what a GPU worker really ran on."""
    _worker_environments[:] = [found]


def worker_environment() -> Environment | None:
    return _worker_environments[-1] if _worker_environments else None


def cuda_home(environment: Environment) -> Path:
    """Where torch looks for the CUDA toolkit, unless only ZeroGPU's mount of it has the headers."""
    named, nvcc = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"), shutil.which("nvcc")
    usual = Path(named) if named else Path(nvcc).parents[1] if nvcc else Path("/usr/local/cuda")
    mounted = [*_ZEROGPU_TOOLKITS.glob(f"cuda-{environment.cuda}"), *sorted(_ZEROGPU_TOOLKITS.glob("cuda*"))]
    return next(filter(has_cuda_headers, (usual, *mounted)), usual)


def has_cuda_headers(home: Path) -> bool:
    return any(
        next(home.glob(f"{folder}/cuda_runtime.h"), None) for folder in ("include", "targets/*/include")
    )


def library_versions(names: Iterable[str]) -> dict[str, str]:
    """Versions of those libraries that are installed, without importing them."""
    versions = {}
    for name in names:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "aotpress"
    return Path(os.environ.get("AOTPRESS_CACHE") or default).expanduser()


def scratch_prefix(process: int | str) -> str:
    """The prefix of a build's temporary folders. Whoever kills that process can find them by it."""
    return f"aotpress-build-{process}-"


def split_list(text: str | None) -> list[str]:
    """A list as people type it: with commas, spaces or line breaks between."""
    return list(dict.fromkeys(re.findall(r"[^\s,;\"'\[\]]+", text or "")))
