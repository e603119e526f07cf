"""`manifest.json`: what a package holds, what it was built for, and how it was verified."""

from __future__ import annotations

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError, computed_field

from ..environment import Environment
from ..errors import BuildError, DamagedError, NewerFormatError
from ..precision.plan import PrecisionPlan
from . import versions
from .graph import Check, CompiledGraph, Graph, require_known, speedup
from .record import Name, Record
from .tuning import Tuning

FILE = "manifest.json"
MAX_BYTES = 1_000_000
MARKER = ".fingerprint"
"""Ends the name of an empty file. With these, a store's listing alone tells which packages fit a module."""
STOCK = "stock"
"""In a build's folder: what goes to the top of the repo, and not into the package."""

_FIRST_PASSES = (
    *("complex_rotary", "rotary_flip", "fused_norm_rotary", "remove_dropout", "gelu_epilogue"),
    *("dequantize_int8", "split_concat_matmul", "fp8_matmul", "fused_fp8_quantization", "matmul_into_concat"),
)
"""A package whose manifest names no passes was built with these."""

_NOISE = 0.03
"""The noise in a speed-up that was timed for less than a second."""
_LITTLE = 0.5

Weights = Literal["real", "random"]
StockLoader = Literal["aoti_blocks_load", "aoti_load"]


class Samples(Record):
    """Two files under `samples/`, made from one seed. Eager's is of the unquantised model."""

    eager: Name
    aoti: Name
    psnr: float | None
    """In decibels. None if they are identical."""
    ssim: float | None = None


class Stock(Record):
    """The same graphs once more, for the loaders of `spaces`."""

    loader: StockLoader
    components: tuple[str, ...]
    """The parts of the pipeline that the loader is called on."""
    files: tuple[str, ...]
    """Paths in the repo."""
    checks: tuple[Check, ...]


class BuildKey(Record):
    """What was asked for. It is known before any weights load, and decides whether to build."""

    name: Name
    config_hash: str
    weights: Weights
    max_autotune: bool
    libraries: dict[str, str]
    """Versions of the libraries that define the model."""
    stock_format: bool = False
    operations: str | None = None
    """For a model in memory, a digest of the operations that its targets make."""


class Package(PrecisionPlan):
    """All that a loader has to know: a plan and its graphs. The gate loads one before there is a manifest."""

    name: Name
    environment: Environment
    graphs: tuple[CompiledGraph, ...]
    failures: tuple[str, ...] = ()
    """Why some blocks did not compile. They run eager."""
    splits: tuple[str, ...] = ()
    """Why some targets are compiled in parts, and why some of those parts are not compiled."""
    tuning: Tuning | None = None
    """For the precision `tuned`. Such a package is loaded only by its name."""

    @property
    def title(self) -> str:
        """Its name and its precision."""
        return f"{self.name} ({self.label or 'exact'}{self.caveat})"

    @property
    def caveat(self) -> str:
        return ", untuned" if self.tuning and not self.tuning.is_tuned else ""

    @property
    def folder(self) -> str:
        return f"{self.name}/{self.environment.variant}"

    @property
    def binaries(self) -> dict[str, str]:
        return {file: each for graph in self.graphs for file, each in graph.binaries.items()}

    @property
    def stock_variant(self) -> str:
        return f"{self.name}.{self.environment.variant}"


class VerifiedPackage(Package):
    graphs: tuple[Graph, ...]
    inductor_options: dict[str, Any]
    passes: dict[str, int] = dict.fromkeys(_FIRST_PASSES, 1)
    """The version of each pass that was switched on."""
    stock: Stock | None = None
    coverage: float | None = None
    """The share of a step's time in eager that is spent in the calls which the graphs serve."""
    reused_graphs: int = 0
    """How many graphs came from the cache, or from an earlier GPU call of the same build."""
    peak_gb: float | None = None
    """The most GPU memory that the tensors of its build took."""

    @property
    def maxdiff(self) -> float:
        return max((check.maxdiff for graph in self.graphs for check in graph.checks), default=0.0)

    @property
    def speedup(self) -> float | None:
        """The speed-up of the targets, without the auxiliary modules."""
        return speedup([graph for graph in self.graphs if not graph.auxiliary])

    @property
    def request_speedup(self) -> float | None:
        """That of a whole request, with what a tuned plan skips. Only a search measures it."""
        return self.tuning.chosen.speedup if self.tuning and self.tuning.chosen else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def slower_than_eager(self) -> bool:
        return (self.speedup or 1) < 1 - _NOISE

    @computed_field  # type: ignore[prop-decorator]
    @property
    def covers_little(self) -> bool:
        return self.coverage is not None and self.coverage < _LITTLE


class Manifest(VerifiedPackage, BuildKey):
    format: int = versions.PACKAGE.current
    aotpress: str
    created: datetime
    config: dict[str, Any]
    model: str | None
    model_commit: str | None = None
    samples: Samples | None = None
    gpu_seconds: float | None = None
    """How long the build held the GPU."""
    gpu_size: str | None = None
    """The size of ZeroGPU that it held. None elsewhere."""
    command: str | None = None
    """Builds it again, when run in its folder."""

    def staleness(self, wanted: BuildKey) -> str | None:
        """Why this package does not satisfy `wanted`, or None if it does."""
        if self.config_hash != wanted.config_hash:
            return f"the config{' or its `setup`' * ('setup' in self.config)} has changed"
        if self.operations and wanted.operations not in (None, self.operations):
            return "the model computes something else now"
        for library, version in wanted.libraries.items():
            if self.libraries.get(library) != version:
                return f"built with {library} {self.libraries.get(library)}, and {version} is installed"
        if wanted.weights == "real" and self.weights == "random":
            return "verified on random weights only"
        if wanted.max_autotune and not self.max_autotune:
            return "built without max_autotune"
        if wanted.stock_format and not self.stock_format:
            return "built without the stock format"
        if self.failures:
            return "some blocks did not compile"
        return None

    def write(self, folder: Path) -> None:
        content = f"{self.model_dump_json(indent=1)}\n".encode()
        if len(content) > MAX_BYTES:
            raise BuildError(
                f"With its {len(self.graphs)} graphs, the manifest is larger than the 1 MB that a loader "
                "reads. Nothing was published. Split the targets or the examples between two configs."
            )
        for old in folder.glob(f"*{MARKER}"):
            old.unlink()
        for graph in self.graphs:
            for name in (marker(graph.fingerprint), marker(graph.unquantized_fingerprint)):
                (folder / name).touch()
            if graph.operations:
                (folder / weight_marker(graph.module_class, graph.largest_weight)).touch()
        (folder / FILE).write_bytes(content)

    @classmethod
    def read_complete(cls, folder: Path) -> Manifest:
        """The manifest of a finished build, if every file that a loader needs is beside it."""
        built = cls.read(folder / FILE)
        for name, expected in built.binaries.items():
            if not (file := folder / name).is_file() or sha256(file) != expected:
                raise DamagedError(f"{name} of {built.folder} is lost or damaged. Build it again.")
        return built

    @classmethod
    def read(cls, path: Path) -> Manifest:
        label = "/".join(path.parts[-3:])
        try:
            require_small(label, path.stat().st_size)
            data = json.loads(path.read_bytes())
            if isinstance(data, dict):
                for graph in (data := versions.PACKAGE.upgraded(data)).get("graphs", ()):
                    require_known(graph)
                    if graph.get("quantized_attention"):  # 0.1.0 had one backend, and did not name it
                        data.setdefault("attention", "8bit")
            return cls.model_validate(data)
        except versions.FutureFormatError as error:
            raise NewerFormatError(f"{label} {error}") from None
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = str(error)
        raise DamagedError(f"{label} is damaged ({problem}). Build the package again.")


def require_small(label: str, size: int) -> None:
    if size > MAX_BYTES:
        raise DamagedError(f"{label} is larger than 1 MB, so it is not a manifest. Build the package again.")


def abridged(settings: dict[str, Any]) -> dict[str, Any]:
    """A config's settings, without the examples if those are long. The package's config files have them."""
    if len(json.dumps(settings, indent=1)) <= MAX_BYTES // 10:
        return settings
    return {key: value for key, value in settings.items() if key != "examples"}


def marker(fingerprint: str) -> str:
    return f"{fingerprint[:16]}{MARKER}"


def weight_marker(module_class: str, weight: str | None) -> str:
    return marker(digest([module_class, weight]))


def sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
