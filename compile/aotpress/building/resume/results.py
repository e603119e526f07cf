"""The results of a build's earlier GPU calls, other than graphs: eager's samples, and verified packages.

They stay on this disk, since a video's sample is large, and a later call can make them again.
"""

from __future__ import annotations

import shutil
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import AwareDatetime

from ...core.modules.components import components
from ...environment import Environment
from ...format.manifest import VerifiedPackage, digest, sha256
from ...format.record import Record
from ...serving.lossy.identity import weights_digest
from ...sources.samples import Sample
from ...version import __version__
from ..request import BuildRequest
from .folder import folder_of, remove_abandoned

_OWNER, _PACKAGE = "owner.json", "package.json"


def with_peak(package: VerifiedPackage) -> VerifiedPackage:
    """With this call's peak of GPU memory, unless that of the call which ran the gate was higher."""
    peak = max(package.peak_gb or 0, round(torch.cuda.max_memory_allocated() / 1e9, 1))
    return package.model_copy(update={"peak_gb": peak or None})


class Owner(Record):
    """The build that made some results."""

    subject: str
    """A digest of all that they depend on."""
    created: AwareDatetime

    @classmethod
    def of(cls, request: BuildRequest, environment: Environment, model: Any) -> Owner:
        """`model` is as it was loaded."""
        build = request.build_key.model_dump(), environment.variant, request.source.commit, __version__
        subject = digest([*build, weights_digest(model, components(model))])
        return cls(subject=subject, created=datetime.now(timezone.utc))

    def may_use(self, earlier: Owner, since: datetime | None) -> bool:
        """A forced build takes nothing from before `since`."""
        return earlier.subject == self.subject and not (since and earlier.created < since)


class Results:
    def __init__(self, request: BuildRequest, owner: Owner) -> None:
        """What another build has left in the folder is removed."""
        self.folder = folder_of(request.build_key)
        remove_abandoned()
        with suppress(OSError, ValueError):
            earlier = Owner.model_validate_json((self.folder / _OWNER).read_bytes())
            if owner.may_use(earlier, request.cache.since):
                return
        self.remove()
        self.folder.mkdir(parents=True)
        (self.folder / _OWNER).write_text(owner.model_dump_json(), encoding="utf-8")

    def has_sample(self, seed: int) -> bool:
        return self._sample_file(seed).exists()

    def sample(self, seed: int) -> Sample:
        with np.load(self._sample_file(seed)) as stored:
            return Sample(list(map(Image.fromarray, stored["frames"])), int(stored["fps"]))

    def keep_sample(self, seed: int, sample: Sample) -> None:
        np.savez(draft := self.folder / "draft.npz", frames=np.stack(sample.frames), fps=sample.fps)  # type: ignore[arg-type]
        draft.replace(self._sample_file(seed))

    def package(self, name: str) -> VerifiedPackage | None:
        """None unless its binaries, in the subfolder `name`, are those that passed the gate."""
        with suppress(OSError, ValueError):
            found = VerifiedPackage.model_validate_json((self.folder / name / _PACKAGE).read_bytes())
            if all(sha256(self.folder / name / file) == each for file, each in found.binaries.items()):
                return found.model_copy(update={"reused_graphs": len(found.graphs)})
        return None

    def keep_package(self, name: str, package: VerifiedPackage) -> None:
        """Its files are in the subfolder `name` already."""
        (self.folder / name / _PACKAGE).write_text(with_peak(package).model_dump_json(), encoding="utf-8")

    def copy_package(self, name: str, destination: Path) -> None:
        ignored = shutil.ignore_patterns(_PACKAGE)
        shutil.copytree(self.folder / name, destination, ignore=ignored, dirs_exist_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _sample_file(self, seed: int) -> Path:
        return self.folder / f"eager-{seed}.npz"
